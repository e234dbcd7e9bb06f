//! Looks for damage in the objects that a restore of the newest state needs.

use std::io::ErrorKind::PermissionDenied;
use std::path::Path;
use std::time::{Duration, Instant};

use mvcc_log_history::archive::{Archive, Index, Numbers, damaged, is_missing, place_guard};
use mvcc_log_history::{ErrorKind, HistoryError};
use mvcc_log_store::{Location, Store};

use crate::merge::is_about;
use crate::random;

/// The empty object by which `verify` asks a backup to read everything back.
const SUSPECT: &str = "suspect";
/// One step reads back so many bytes, and so many objects of a remote store.
const STEP_LEN: u64 = 4 << 20;
const REMOTE_STEP_OBJECTS: usize = 2;
const FOLDER_STEP_OBJECTS: usize = 256;
/// A pass over the archive begins no more often than this.
const PASS_INTERVAL: Duration = Duration::from_secs(7 * 86_400);

/// Damage, and the last segment of the archive as it was looked at.
pub(super) type Found = Option<(u64, HistoryError)>;

/// Tells the archive's backup that damage was found, so that it reads back all that it needs, and takes a new base if it
/// must. Returns whether that could be noted, which takes the right to write there.
pub fn report_damage(archive: &Path) -> bool {
    let Ok(location) = Location::parse(archive) else { return false };
    let store = location.open_with_patience(location.mode_of_segments(), Duration::ZERO);
    store.is_ok_and(|store| store.replace(SUSPECT, &Vec::new()).is_ok())
}

pub(super) struct Audit {
    /// A handle with no cache, so that each read reaches the store.
    archive: Archive,
    pass: Option<Pass>,
    /// Set if a request to read everything could not be removed, so that it does not count again and again.
    ignores_suspicion: bool,
}

struct Pass {
    began_at: Instant,
    /// The bytes that are still to be read.
    left: u64,
    /// The segment to go on in, and the record there.
    next: (Numbers, usize),
}

impl Audit {
    pub(super) fn new(archive: Archive) -> Self {
        Self { archive, pass: None, ignores_suspicion: false }
    }

    /// Finds the damage that a listing shows, and replaces a lost guard. The listing was taken after segment `delivered` was stored.
    pub(super) fn review(&self, index: &Index, delivered: u64) -> Result<Found, HistoryError> {
        if let Some(id) = index.id().filter(|_| delivered > 0 && !index.has_guard()) {
            place_guard(self.store(), id).map_err(HistoryError::io(self.archive.path()))?;
        }
        let last = Numbers::single(delivered).name();
        let lost = (index.last_segment < delivered)
            .then(|| damaged(&self.archive.path().join(last), "it is missing"));
        let damage = index.damage_to_newest().map(|damage| self.archive.explain(damage));
        Ok(lost.or(damage).map(|damage| (delivered.max(index.last_segment), damage)))
    }

    pub(super) fn list(&self, delivered: u64) -> Result<Found, HistoryError> {
        self.review(&*self.archive.refresh()?, delivered)
    }

    /// Damage that merging has met, if a restore would meet it too.
    pub(super) fn needed_damage(&self, met: &[HistoryError]) -> Result<Found, HistoryError> {
        let index = self.archive.index()?;
        let is_needed = |error: &&HistoryError| {
            !is_missing(error)
                && index.needed_segments().iter().any(|segment| is_about(error, segment))
        };
        Ok(met.iter().find(is_needed).map(|damage| (index.last_segment, damage.repeated())))
    }

    /// Reads the segment that an error is about again. Returns why the store still refuses it, as one in cold storage.
    pub(super) fn confirm_refusal(&self, error: &HistoryError) -> Option<HistoryError> {
        let name =
            error.path().file_name()?.to_str().filter(|name| Numbers::parse(name).is_some())?;
        let read = self.store().open(name).and_then(|object| object.read_only_at(&mut [0], 0));
        read.err().filter(|it| it.kind() == PermissionDenied).map(HistoryError::io(error.path()))
    }

    /// Reads a little more back, or everything if that was asked for. `go_on` can end that early.
    pub(super) fn read_back(
        &mut self,
        now: Instant,
        delivered: u64,
        go_on: impl Fn() -> bool,
    ) -> Result<Found, HistoryError> {
        let (path, store) = (self.archive.path().to_owned(), self.archive.store().clone());
        let is_suspect =
            !self.ignores_suspicion && store.has(SUSPECT).map_err(HistoryError::io(&path))?;
        if !is_suspect {
            return self.step(now, delivered);
        }
        let mut found = self.list(delivered)?;
        self.pass = None;
        let has_segments =
            |archive: &Archive| archive.index().map(|it| !it.needed_segments().is_empty());
        while found.is_none()
            && has_segments(&self.archive)?
            && self.pass.as_ref().is_none_or(|pass| pass.left > 0)
        {
            if !go_on() {
                return Ok(None);
            }
            found = self.step(now, delivered)?;
        }
        // After a kill, the next run has to find the damage again.
        if found.is_none() {
            self.ignores_suspicion =
                store.delete(&[SUSPECT.into()]).is_err_and(|it| it.kind() == PermissionDenied);
        }
        Ok(found)
    }

    fn step(&mut self, now: Instant, delivered: u64) -> Result<Found, HistoryError> {
        self.pass.take_if(|pass| pass.left == 0 && now >= pass.began_at + PASS_INTERVAL);
        if self.pass.as_ref().is_some_and(|pass| pass.left == 0) {
            return Ok(None);
        }
        // What was stored since the last listing waits for the next one.
        let index = self.archive.index()?;
        if index.needed_segments().is_empty() {
            return Ok(None);
        }
        let outcome = self.read_some(&index, now);
        self.archive.rest();
        match outcome {
            Ok(()) => Ok(None),
            Err(damage) if damage.kind() == ErrorKind::Corrupt && !is_missing(&damage) => {
                self.pass = None;
                Ok(Some((index.last_segment, damage)))
            }
            // It may have been merged or pruned, or be cut short, all of which a listing shows.
            Err(error) => match self.list(delivered)? {
                None if !is_missing(&error) => Err(error),
                found => Ok(found),
            },
        }
    }

    /// The index has to need some segments.
    fn read_some(&mut self, index: &Index, now: Instant) -> Result<(), HistoryError> {
        let needed = index.needed_segments();
        // Each run starts somewhere else, so that short runs cover everything in time.
        let start = &needed[random() as usize % needed.len()];
        let pass = self.pass.get_or_insert_with(|| Pass {
            began_at: now,
            left: needed.iter().map(|segment| segment.object.len).sum(),
            next: (start.numbers(), 0),
        });
        let mut budget = STEP_LEN;
        let objects =
            if self.archive.is_remote() { REMOTE_STEP_OBJECTS } else { FOLDER_STEP_OBJECTS };
        let first = needed.partition_point(|segment| segment.numbers().last < pass.next.0.first);
        for known in needed.iter().cycle().skip(first).take(objects) {
            if pass.left == 0 {
                break;
            }
            if pass.next.0 != known.numbers() {
                pass.next = (known.numbers(), 0);
            }
            let segment = self.archive.read_segment(&known.object)?;
            for record in segment.contents.records.iter().skip(pass.next.1) {
                if budget == 0 {
                    return Ok(());
                }
                budget = budget.saturating_sub(self.archive.check_record(&segment, record)?);
                pass.next.1 += 1;
            }
            pass.left = pass.left.saturating_sub(known.object.len);
            pass.next = (Numbers { first: known.numbers().last + 1, last: 0 }, 0);
        }
        Ok(())
    }

    fn store(&self) -> &dyn Store {
        &**self.archive.store()
    }
}
