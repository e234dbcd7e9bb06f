//! The sign of life behind a process's leases. One object in each bucket is written anew for all of them, so an idle
//! database in a fleet costs next to nothing.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{fmt, io};

use mvcc_log_history::{FileStamp, Next, lock};
use mvcc_log_store::Store;

use super::notes::{Beat, bucket_and_prefix, encode, pulse_name};
use crate::claim::ClaimedFolder;
use crate::clock::{Clock, Reading};
use crate::{ArchiveError, random};

/// A holder trusts its lease for this share of its length, which allows for clocks that run at other speeds.
const TRUSTED_SHARE: f64 = 0.95;
/// With no beat for these shares of its length, a standby's command is told to end, and is killed.
const FENCE_SHARES: [f64; 2] = [0.8, 0.9];
/// After a store has failed to answer one backup, the others do not wait for it for this long.
const OUTAGE_MEMORY: Duration = Duration::from_secs(10);

/// The pulses that the backups of one process share. Give it a [`turn`](Self::turn) when it asks for one.
#[derive(Default)]
pub struct Pulses {
    own: Mutex<Vec<Weak<Pulse>>>,
    /// What was last heard of each pulse of another process.
    pub(super) heard: Mutex<HashMap<u64, LastBeat>>,
    /// When each bucket last failed to answer, and how.
    outages: Mutex<HashMap<String, (Instant, String)>>,
}

#[derive(Clone, Copy)]
pub(super) struct LastBeat {
    pub(super) count: Option<u64>,
    /// Since when the count has stayed the same.
    pub(super) since: Instant,
    pub(super) was_alive: bool,
}

/// What one backup shows its pulse.
pub(crate) struct Witness {
    pub(crate) completeness: Mutex<Option<Completeness>>,
    /// Has the backup look at its lease.
    pub(crate) wake: Box<dyn Fn() + Send + Sync>,
}

/// An archive has every commit for as long as these files stay as they were.
pub(crate) struct Completeness {
    pub(crate) token: u64,
    pub(crate) files: [(PathBuf, Option<FileStamp>); 2],
    pub(crate) at: Reading,
}

pub(crate) struct Pulse {
    pub(super) id: u64,
    pub(super) home: Home,
    /// Whether a command has to end before it can be taken for dead.
    pub(super) fences: AtomicBool,
    length: Duration,
    clock: Clock,
    state: Mutex<State>,
    /// Held while a beat is stored.
    beating: Mutex<()>,
}

pub(super) enum Home {
    Store(Arc<dyn Store>),
    Folder(Weak<ClaimedFolder>),
}

#[derive(Default)]
struct State {
    witnesses: Vec<Weak<Witness>>,
    given_up: Vec<u64>,
    count: u64,
    /// When the latest beat that arrived was begun.
    began: Option<Reading>,
    due: Option<Instant>,
    /// Counts the times that it went silent for long enough to be taken for dead.
    life: u64,
}

impl Pulses {
    /// Stores the beats that are due.
    pub fn turn(&self) -> Next {
        let mut own = lock(&self.own);
        own.retain(|pulse| pulse.strong_count() > 0);
        let pulses = own.clone();
        drop(own);
        let waits = pulses.iter().filter_map(Weak::upgrade).filter_map(|pulse| pulse.turn());
        waits.min().map_or(Next::WhenWoken, Next::In)
    }

    /// How long it is until a command under a standby's lease has to be told to end, and until it has to be gone, unless
    /// a beat arrives. `None` if there is no such lease.
    pub fn time_to_fence(&self) -> Option<[Duration; 2]> {
        let pulses = Vec::from_iter(lock(&self.own).iter().filter_map(Weak::upgrade));
        let left = |pulse: &Arc<Pulse>| {
            let silence = pulse.clock.read().at_most_since(lock(&pulse.state).began?);
            Some(FENCE_SHARES.map(|share| pulse.length.mul_f64(share).saturating_sub(silence)))
        };
        let fencing = pulses.iter().filter(|pulse| pulse.fences.load(Relaxed)).filter_map(left);
        fencing.reduce(|one, other| [one[0].min(other[0]), one[1].min(other[1])])
    }

    /// The pulse for leases of this length in the bucket of `store`, where it is kept if it is new.
    pub(super) fn in_bucket(
        &self,
        store: &Arc<dyn Store>,
        length: Duration,
        clock: &Clock,
    ) -> Arc<Pulse> {
        let (mut own, bucket) = (lock(&self.own), bucket_and_prefix(&**store).0);
        let known = own.iter().filter_map(Weak::upgrade).find(|pulse| {
            pulse.length == length
                && matches!(&pulse.home, Home::Store(home) if bucket_and_prefix(&**home).0 == bucket)
        });
        known
            .unwrap_or_else(|| Pulse::register(&mut own, Home::Store(store.clone()), length, clock))
    }

    /// A pulse in a folder's lock file. The lock is the lease there, so this only tells readers what is complete.
    pub(crate) fn in_folder(
        &self,
        folder: &Arc<ClaimedFolder>,
        length: Duration,
        clock: &Clock,
    ) -> Arc<Pulse> {
        Pulse::register(&mut lock(&self.own), Home::Folder(Arc::downgrade(folder)), length, clock)
    }

    /// Runs `request` unless the bucket of `store` has just failed to answer.
    pub(crate) fn unless_down<T>(
        &self,
        store: &dyn Store,
        now: Instant,
        request: impl FnOnce() -> Result<T, ArchiveError>,
    ) -> Result<T, ArchiveError> {
        let (bucket, began) = (bucket_and_prefix(store).0, Instant::now());
        if let Some((at, cause)) = lock(&self.outages).get(&bucket)
            && now < *at + OUTAGE_MEMORY
        {
            let cause = io::Error::new(io::ErrorKind::TimedOut, &**cause);
            return Err(ArchiveError::io(store.location())(cause));
        }
        request().inspect_err(|error| {
            if let Some(cause) = error.outage() {
                lock(&self.outages).insert(bucket, (now + began.elapsed(), cause));
            }
        })
    }
}

impl fmt::Debug for Pulses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pulses").finish_non_exhaustive()
    }
}

impl Pulse {
    fn register(
        all: &mut Vec<Weak<Self>>,
        home: Home,
        length: Duration,
        clock: &Clock,
    ) -> Arc<Self> {
        let (state, beating, fences) = Default::default();
        let clock = clock.clone();
        let pulse = Arc::new(Self { id: random(), home, fences, length, clock, state, beating });
        all.push(Arc::downgrade(&pulse));
        pulse
    }

    /// Speaks for `witness` from now on, after a beat if it has gone silent. Returns its present [life](Self::life).
    pub(crate) fn join(&self, witness: &Arc<Witness>) -> Result<u64, ArchiveError> {
        let (_beating, witness) = (lock(&self.beating), Arc::downgrade(witness));
        let mut state = lock(&self.state);
        state.witnesses.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&witness));
        state.witnesses.push(witness);
        drop(state);
        if self.life().is_none() {
            self.beat()?;
        }
        Ok(lock(&self.state).life)
    }

    /// A lease holds for as long as this stays what it was at the claim. `None` while it is silent.
    pub(super) fn life(&self) -> Option<u64> {
        let state = lock(&self.state);
        self.is_trusted(state.began).then_some(state.life)
    }

    /// Lets others know that a claim is over, although that could not be stored beside it.
    pub(super) fn give_up(&self, claim: u64) {
        lock(&self.state).given_up.push(claim);
    }

    fn is_trusted(&self, began: Option<Reading>) -> bool {
        began.is_some_and(|at| {
            self.clock.read().at_most_since(at) < self.length.mul_f64(TRUSTED_SHARE)
        })
    }

    /// How long it is to the next beat. One that is nearly due comes early, so that many come together.
    fn turn(&self) -> Option<Duration> {
        let left = || Some(lock(&self.state).due?.saturating_duration_since(self.clock.instant()));
        if left()? <= self.length / 16 {
            let _beating = lock(&self.beating);
            if let Err(error) = self.beat() {
                tracing::debug!(%error, "a lease was not renewed");
            }
        }
        left()
    }

    fn beat(&self) -> Result<(), ArchiveError> {
        let (began, mut state) = (self.clock.read(), lock(&self.state));
        state.count += 1;
        let witnesses: Vec<_> = state.witnesses.iter().filter_map(Weak::upgrade).collect();
        let (count, given_up, is_first) =
            (state.count, state.given_up.clone(), state.began.is_none());
        drop(state);
        let complete = witnesses.iter().filter_map(|witness| witness.token_at(began)).collect();
        let millis = self.length.as_millis() as u64;
        let beat = Beat { count, time: began.time, millis, complete, given_up };
        let outcome = match &self.home {
            Home::Folder(folder) => {
                folder.upgrade().map_or(Ok(()), |folder| folder.sign(Some(beat)))
            }
            Home::Store(store) if is_first => probe(&**store, &pulse_name(self.id), &encode(&beat)),
            Home::Store(store) => store
                .replace(&pulse_name(self.id), &encode(&beat))
                .map_err(ArchiveError::io(store.location())),
        };
        let mut state = lock(&self.state);
        let has_lapsed = !is_first && !self.is_trusted(state.began);
        match outcome {
            Ok(()) => {
                (state.began, state.due) = (Some(began), Some(began.instant + self.length / 2));
                state.life += u64::from(has_lapsed);
            }
            Err(_) => state.due = state.due.map(|_| self.clock.instant() + self.length / 8),
        }
        drop(state);
        if has_lapsed {
            witnesses.iter().for_each(|witness| (witness.wake)());
        }
        outcome
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        if let (Home::Store(store), Some(_)) = (&self.home, self.life()) {
            // If the object cannot be removed, its silence shows as well that the holder is gone.
            let _ = store.delete(&[pulse_name(self.id)]);
        }
    }
}

impl Witness {
    /// A witness with nothing to show, for a lease that no backup writes under.
    pub(crate) fn blank() -> Arc<Self> {
        Arc::new(Self { completeness: Mutex::default(), wake: Box::new(|| {}) })
    }

    fn token_at(&self, now: Reading) -> Option<u64> {
        let completeness = lock(&self.completeness);
        let Completeness { token, files, at } = completeness.as_ref()?;
        let is_unchanged =
            files.iter().all(|(path, then)| FileStamp::of(path).is_ok_and(|now| now == *then));
        (is_unchanged && !now.has_jumped_since(*at)).then_some(*token)
    }
}

/// Stores a new object, and finds out whether the store refuses to create it a second time.
fn probe(store: &dyn Store, name: &str, bytes: &Vec<u8>) -> Result<(), ArchiveError> {
    let failed = ArchiveError::io(store.location());
    for _ in 0..2 {
        if !store.create_if_free(name, bytes).map_err(&failed)? {
            return store.replace(name, bytes).map_err(&failed);
        }
    }
    let _ = store.delete(&[name.into()]);
    Err(ArchiveError::refused(
        store.location(),
        "the server ignores the condition If-None-Match, so two backups could overwrite each other",
        "use a store that has conditional writes, or a folder",
    ))
}
