//! What a writer leaves beside the segments: who it is, and that it lives.

use std::sync::Arc;
use std::time::Duration;

use mvcc_log_history::HistoryError;
pub(crate) use mvcc_log_history::archive::note::{decode, encode};
use mvcc_log_history::archive::{FORMAT, Time, newer_format};
use mvcc_log_store::{Listed, Store};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The longest lease that a writer may ask for, and so the longest that a note can make anyone wait.
pub const LONGEST_LEASE: Duration = Duration::from_secs(3600);
/// In a folder, the file whose lock is the lease. It holds a [`Signature`].
pub(crate) const LOCK_FILE: &str = "writer.lock";
const CLAIM_PREFIX: &str = "lease-";
const MAX_HOLDER_LEN: usize = 400;

/// One turn at holding an archive. The one with the highest number counts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) format: u32,
    pub(super) id: u64,
    pub(super) holder: String,
    /// Stands for one staging folder on one running machine. Whoever has that folder's lock knows the holder is gone.
    pub(super) seat: u64,
    pub(super) millis: u64,
    /// The archive's prefix. A copy of the archive elsewhere is not held.
    pub(super) prefix: String,
    /// The prefix under which the holder's pulse is, and its id.
    pub(super) pulse: (String, u64),
    pub(super) is_released: bool,
}

/// What a pulse says each time.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Beat {
    pub(super) count: u64,
    pub(super) time: Time,
    pub(super) millis: u64,
    /// The [`end_token`] of each archive that had every commit of its database at that time.
    pub(super) complete: Vec<u64>,
    /// The claims that were given up while the store was away.
    pub(super) given_up: Vec<u64>,
}

/// What the lock file of a folder says.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub(crate) holder: String,
    pub(crate) beat: Option<Beat>,
}

/// The claims among a store's objects.
pub(super) struct Claims {
    pub(super) numbers: Vec<u64>,
    /// `None` if there is none, or it cannot be understood.
    pub(super) latest: Option<Claim>,
}

/// Stands for the last segment of an archive.
pub(crate) fn end_token(writer: u64, segment: u64) -> u64 {
    writer.wrapping_add(segment)
}

pub(super) fn claim_name(number: u64) -> String {
    format!("{CLAIM_PREFIX}{number:012}")
}

pub(super) fn pulse_name(id: u64) -> String {
    format!("pulse-{id:016x}")
}

/// This process, as others are told of it.
pub(crate) fn own_name() -> String {
    #[cfg(unix)]
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    #[cfg(not(unix))]
    let host = std::env::var("COMPUTERNAME").unwrap_or_default();
    format!("process {} on {host}", std::process::id())
}

/// A holder's name, fit for a message.
pub(crate) fn printable(holder: &str) -> String {
    holder.chars().filter(|letter| !letter.is_control()).take(MAX_HOLDER_LEN).collect()
}

/// A remote store's bucket, as a URL, and its prefix.
pub(super) fn bucket_and_prefix(store: &dyn Store) -> (String, String) {
    let url = store.location().to_string_lossy();
    let end = url.match_indices('/').nth(2).map_or(url.len(), |(at, _)| at);
    (url[..end].into(), url[end..].into())
}

pub(super) fn length_of(millis: u64) -> Duration {
    Duration::from_millis(millis).min(LONGEST_LEASE)
}

/// In ascending order.
pub(super) fn claim_numbers(store: &dyn Store) -> Result<Vec<u64>, HistoryError> {
    let number = |object: &Listed| {
        let number = object.name.strip_prefix(CLAIM_PREFIX)?.parse().ok()?;
        (object.name == claim_name(number) && number < u64::MAX - 1).then_some(number)
    };
    let objects = store.list_after(CLAIM_PREFIX).map_err(HistoryError::io(store.location()))?;
    let mut numbers: Vec<_> = objects.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// A note and its age, unless it is missing or cannot be understood.
pub(super) fn read<T: DeserializeOwned>(
    store: &dyn Store,
    name: &str,
) -> Result<Option<(T, Duration)>, HistoryError> {
    let note = store.read_short(name).map_err(HistoryError::io(&store.location().join(name)))?;
    Ok(note.and_then(|note| Some((decode(&note.bytes)?, note.age))))
}

impl Claims {
    pub(super) fn read(store: &dyn Store) -> Result<Self, HistoryError> {
        let numbers = claim_numbers(store)?;
        let Some(name) = numbers.last().copied().map(claim_name) else {
            return Ok(Self { numbers, latest: None });
        };
        let latest =
            read::<serde_json::Value>(store, &name)?.map(|(fields, _)| fields).unwrap_or_default();
        match latest["format"].as_u64().filter(|&format| format > FORMAT.into()) {
            Some(format) => Err(newer_format(&store.location().join(&name), format as u32)),
            None => Ok(Self { numbers, latest: serde_json::from_value(latest).ok() }),
        }
    }
}

impl Claim {
    /// The store that has the holder's pulse. `store` is where this claim was found.
    pub(super) fn home_of_pulse(
        &self,
        store: &Arc<dyn Store>,
    ) -> Result<Arc<dyn Store>, HistoryError> {
        if self.pulse.0 == self.prefix {
            return Ok(store.clone());
        }
        let location = bucket_and_prefix(&**store).0 + &self.pulse.0;
        store.neighbour(&location).map_err(HistoryError::io(store.location()))
    }

    /// The holder's latest beat, and its age.
    pub(super) fn beat(
        &self,
        store: &Arc<dyn Store>,
    ) -> Result<Option<(Beat, Duration)>, HistoryError> {
        read(&*self.home_of_pulse(store)?, &pulse_name(self.pulse.1))
    }
}
