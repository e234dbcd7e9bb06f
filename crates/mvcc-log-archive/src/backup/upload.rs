//! Moves staged segments to a remote store, under its lease.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvcc_log_history::archive::{Archive, Index, Label, Numbers, place_guard};
use mvcc_log_history::{HistoryError, Next};

use super::chores::{Wake, Waker};
use super::{BackupOptions, SAVE_INTERVAL};
use crate::ArchiveError;
use crate::lease::Lease;
use crate::recorder::store_once;
use crate::staging::Staging;

/// The number of an archive's last segment, and its writer; 0 if that is not known.
type End = (u64, u64);

pub(super) struct Uploader {
    staging: Arc<Staging>,
    archive: Archive,
    pub(super) lease: Arc<Lease>,
    wake: Waker,
    /// How long the newest segment waits for more commits. It is zero for a short interval, which the saves keep already.
    interval: Duration,
    last_began_at: Option<Instant>,
    /// Whether the archive was found to end where this machine goes on, since the lease was last taken.
    is_confirmed: bool,
    /// Where it ended when this run found it, until a segment is sent.
    found_end: Option<End>,
    has_guard: bool,
}

impl Uploader {
    pub(super) fn new(
        staging: Arc<Staging>,
        archive: Archive,
        lease: Lease,
        wake: Waker,
        options: &BackupOptions,
    ) -> Self {
        let interval = Some(options.interval).filter(|&interval| interval > SAVE_INTERVAL);
        Self {
            staging,
            archive,
            lease: Arc::new(lease),
            wake,
            interval: interval.unwrap_or_default(),
            last_began_at: None,
            is_confirmed: false,
            found_end: None,
            has_guard: false,
        }
    }

    /// See [`Outbox::connect`](super::outbox::Outbox::connect).
    pub(super) fn connect(
        &mut self,
        now: Instant,
        unsent: impl FnOnce(ArchiveError),
    ) -> Result<(), ArchiveError> {
        let fits = self.take_lease().or_else(|error| match error {
            ArchiveError::Taken { .. } => self.staging.forget_sent().and(Err(error)),
            error => Err(error),
        })?;
        let has_staged = !self.staging.segments()?.is_empty();
        if !fits {
            self.staging.forget_sent()?;
        }
        self.is_confirmed = true;
        if has_staged && fits {
            self.turn(now, true, drop)?;
            self.archive.refresh()?;
        } else if has_staged {
            let reason = format!(
                "another backup has written to it since this machine did, so the changes that were not sent no longer fit. They are kept in {}",
                self.staging.set_aside()?.display()
            );
            let remedy = "the database has them too, unless it was replaced";
            unsent(ArchiveError::refused(self.archive.path(), reason, remedy));
        }
        self.found_end = Some(end_of(&*self.archive.index()?));
        Ok(())
    }

    /// `delivered` hears of each segment once the archive has it.
    pub(super) fn turn(
        &mut self,
        now: Instant,
        is_hurried: bool,
        delivered: impl Fn(u64),
    ) -> Result<Next, ArchiveError> {
        let started = Instant::now();
        self.require_lease()?;
        let staged = self.staging.segments()?;
        let left =
            self.last_began_at.and_then(|at| (at + self.interval).checked_duration_since(now));
        // Of several segments, all but the last are full, so waiting would save no request.
        if let (Some(left), 1, false) = (left, staged.len(), is_hurried) {
            return Ok(Next::In(left));
        }
        for numbers in staged.iter().filter_map(|segment| Numbers::parse(&segment.name)) {
            let began_at = now + started.elapsed();
            self.send(numbers)?;
            // After a pause, the name may have been free only because a successor had merged its own segment away.
            self.require_lease()?;
            delivered(numbers.last);
            self.staging.note_sent(&numbers.name())?;
            (self.last_began_at, self.found_end) = (Some(began_at), None);
            (self.wake)(Wake::Recorder);
        }
        Ok(Next::WhenWoken)
    }

    fn send(&mut self, numbers: Numbers) -> Result<(), ArchiveError> {
        let (name, store) = (numbers.name(), &**self.archive.store());
        let path = self.staging.folder().location().join(&name);
        let bytes = self.staging.take(numbers).map_err(HistoryError::io(&path))?;
        if !self.has_guard
            && let Some(label) = self.staging.label_of(&name)
        {
            place_guard(store, label.archive).map_err(ArchiveError::io(store.location()))?;
            self.has_guard = true;
        }
        self.require_lease()?;
        let store = &**self.archive.store();
        let Err(error) = store_once(store, &name, &bytes) else { return Ok(()) };
        let ArchiveError::Taken { .. } = error else { return Err(error) };
        // An upload whose answer was lost may have been damaged since. Its label still shows whose it is.
        let failed = ArchiveError::io(store.location());
        match Label::of(&*store.open(&name).map_err(&failed)?) {
            own @ Some(_) if own == Label::of(&bytes) => {
                store.replace(&name, &bytes).map_err(failed)
            }
            _ => Err(self.lost()),
        }
    }

    fn require_lease(&mut self) -> Result<(), ArchiveError> {
        if self.is_confirmed && self.lease.is_held() {
            return Ok(());
        }
        self.is_confirmed = false;
        let fits = match self.take_lease() {
            Err(ArchiveError::Taken { .. }) => false,
            // A successor's segments settle it sooner than its pulse does.
            Err(ArchiveError::Leased { .. }) if !self.fits(&*self.archive.refresh()?, true)? => {
                false
            }
            outcome => outcome?,
        };
        self.is_confirmed = fits;
        if fits { Ok(()) } else { Err(self.lost()) }
    }

    /// Returns whether the archive ends where this machine goes on.
    fn take_lease(&mut self) -> Result<bool, ArchiveError> {
        let was_own = self.lease.take()?;
        (self.wake)(Wake::Pulse);
        let index = self.archive.refresh()?;
        self.has_guard = index.has_guard();
        self.fits(&index, was_own)
    }

    /// `was_own` says that no other machine has had the lease since this one.
    fn fits(&self, index: &Index, was_own: bool) -> Result<bool, ArchiveError> {
        let (last, writer) = end_of(index);
        let staged = self.staging.segments()?;
        let (own_last, own_writer) = match staged.first().map(|it| self.staging.label_of(&it.name))
        {
            Some(None) => return Ok(false),
            // Its upload got through, and the answer did not.
            Some(Some(first)) if (first.numbers.last, first.writer) == (last, writer) => {
                return Ok(true);
            }
            Some(Some(first)) => (first.numbers.first.saturating_sub(1), first.follows),
            None => {
                let sent = self.staging.last_label()?.map(|sent| (sent.numbers.last, sent.writer));
                self.found_end.or(sent).unwrap_or_default()
            }
        };
        Ok(match last.cmp(&own_last) {
            Ordering::Equal if own_writer != 0 && writer != 0 => own_writer == writer,
            Ordering::Equal => true,
            // Objects were lost, which the next check mends.
            Ordering::Less => was_own,
            Ordering::Greater => false,
        })
    }

    fn lost(&self) -> ArchiveError {
        // If this fails, a start during an outage finds out only later that the archive is another's.
        let _ = self.staging.forget_sent();
        let reason = format!(
            "another backup has taken this archive over{}, so this one stores nothing more. What it had not sent is in {}, and in its database",
            self.lease.rival().map(|holder| format!(" ({holder})")).unwrap_or_default(),
            self.staging.folder().location().display()
        );
        ArchiveError::Taken { path: self.archive.path().to_owned(), reason }
    }
}

fn end_of(index: &Index) -> End {
    (index.last_segment, index.last_label().map_or(0, |last| last.writer))
}
