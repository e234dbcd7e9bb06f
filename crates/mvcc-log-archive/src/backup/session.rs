//! Moves what a live database shows into its archive.

mod saving;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_history::archive::{Index, LogStart, Time};
use mvcc_log_history::{
    Base, ChangedPages, ErrorKind, HistoryError, HistoryOptions, Opening, PageNews, Tail, Tailed,
    Warning,
};

use super::attach::{Attached, Attachment};
use super::outbox::{Destination, Outbox, Wake};
use super::{BackupEvent, BackupMode, BackupOptions, SAVE_INTERVAL};
use crate::ArchiveError;
use crate::recorder::{BasePolicy, Link, Recorder};

/// How often a failing disk is tried again once the recorder had to be dropped.
const RESUME_INTERVAL: Duration = Duration::from_secs(1);

/// Frames that were read: their length, and when the first and the last were seen.
#[derive(Clone, Copy)]
pub(super) struct Intake {
    pub(super) bytes: u64,
    pub(super) first_at: SystemTime,
    pub(super) last_at: SystemTime,
}

impl Intake {
    pub(super) fn after(self, earlier: Option<Self>) -> Self {
        earlier.map_or(self, |earlier| Self {
            bytes: earlier.bytes + self.bytes,
            last_at: self.last_at,
            ..earlier
        })
    }
}

/// A backup from the claim of its archive on.
pub(super) struct Session {
    pub(super) database: PathBuf,
    pub(super) options: BackupOptions,
    reading: HistoryOptions,
    /// The time of this turn.
    now: Instant,
    pub(super) events: Vec<BackupEvent>,
    /// What was read since this was last taken.
    pub(super) intake: Option<Intake>,
    pub(super) outbox: Outbox,
    /// The archive as it was at the claim.
    index: Arc<Index>,
    /// Absent after an error that may have left it half way through something.
    recorder: Option<Recorder>,
    tail: Option<Tail>,
    pub(super) has_seen_database: bool,
    /// What the next base's checkpoints have changed.
    changes: Changes,
    /// The length of the pages that the last checkpoint changed.
    changed_len: u64,
    /// Pages have changed since the last save.
    has_unsaved_pages: bool,
    /// Why the last tail ended, if that was a gap.
    gap: Option<HistoryError>,
    /// A moment by which the recorder had every commit.
    confirmed_at: Time,
    saved_at: Option<Instant>,
    /// When it last recorded or saved something.
    pub(super) active_at: Option<Instant>,
    pub(super) breaks: u64,
    /// The log has a bad frame before sound ones.
    pub(super) damage: Option<HistoryError>,
}

enum Changes {
    None,
    Known(Vec<ChangedPages>),
    Lost,
}

impl Session {
    pub(super) fn open(
        database: &Path,
        to: &Destination,
        options: &BackupOptions,
        now: Instant,
    ) -> Result<Self, ArchiveError> {
        let outbox = Outbox::open(database, to, options, now)?;
        let index = outbox.archive.refresh()?;
        outbox.archive.set_written(index.last_segment);
        let damage = index.damage_at_end.iter().map(|damage| outbox.archive.explain(damage));
        let mut session = Self {
            database: database.to_owned(),
            options: options.clone(),
            reading: HistoryOptions { reader: options.reader.clone(), ..Default::default() },
            now,
            events: damage.map(|error| BackupEvent::Trouble(error.into())).collect(),
            intake: None,
            outbox,
            index,
            recorder: None,
            tail: None,
            has_seen_database: false,
            changes: Changes::None,
            changed_len: 0,
            has_unsaved_pages: false,
            gap: None,
            confirmed_at: Time(0),
            saved_at: None,
            active_at: None,
            breaks: 0,
            damage: None,
        };
        if options.mode == BackupMode::Once {
            session.reading.stop = options.stop.clone();
        }
        session.resume()?;
        Ok(session)
    }

    /// Sets its clock for a turn.
    pub(super) fn at(&mut self, now: Instant) -> &mut Self {
        self.now = now;
        self
    }

    fn resume(&mut self) -> Result<(), ArchiveError> {
        let policy = BasePolicy {
            percent: self.options.archive.rebase_percent,
            age: self.options.retain.map(|retain| retain / 2),
        };
        let key = self.options.reader.key.clone();
        let recorder =
            Recorder::resume(&self.outbox.archive, self.outbox.local.clone(), key, policy)?;
        self.recorder = Some(recorder.staged_in(self.outbox.staging.clone()));
        (self.tail, self.gap, self.confirmed_at) = (None, None, Time(0));
        Ok(())
    }

    pub(super) fn is_attached(&self) -> bool {
        self.tail.is_some()
    }

    /// Hands what the files show to the recorder. A writer that never pauses must not keep its own commits from being
    /// saved, so this may leave some.
    pub(super) fn catch_up(&mut self) -> Result<(), ArchiveError> {
        self.catch_up_within(SAVE_INTERVAL)
    }

    /// Hands the recorder all that was committed before this call.
    pub(super) fn catch_up_fully(&mut self) -> Result<(), ArchiveError> {
        let (asked_at, breaks) = (Time::before(SystemTime::now()), self.breaks);
        self.catch_up()?;
        // After a break the pages have those commits.
        while self.confirmed_at < asked_at && self.breaks < breaks + 2 && Time::now() >= asked_at {
            self.catch_up()?;
        }
        Ok(())
    }

    fn catch_up_within(&mut self, limit: Duration) -> Result<(), ArchiveError> {
        if self.recorder.is_none() {
            if self.saved_at.is_some_and(|at| self.now < at + RESUME_INTERVAL)
                || !self.outbox.is_drained()?
            {
                let cause = std::io::Error::other("it failed a moment ago");
                return Err(ArchiveError::io(self.outbox.local.location())(cause));
            }
            self.saved_at = Some(self.now);
            self.outbox.archive.refresh()?;
            self.resume()?;
        }
        let started = Instant::now();
        loop {
            let Some(tail) = &mut self.tail else {
                self.attach()?;
                continue;
            };
            match tail.take() {
                Ok(Some(tailed)) => self.recording(|session| session.record(tailed))?,
                Ok(None) => {
                    self.confirmed_at = tail.complete_at().map_or(self.confirmed_at, Time::before);
                    return Ok(());
                }
                Err(error) if matches!(error.kind(), ErrorKind::Gap | ErrorKind::Diverged) => {
                    (self.tail, self.gap) = (None, Some(error))
                }
                Err(error) => {
                    self.tail = None;
                    return Err(error.into());
                }
            }
            if self.tail.is_some() && started.elapsed() > limit {
                return Ok(());
            }
        }
    }

    /// After an error of its own the recorder may be half way through, and is read again from what was saved.
    fn recording<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, ArchiveError>,
    ) -> Result<T, ArchiveError> {
        self.active_at = Some(self.now);
        work(self).inspect_err(|error| {
            if !matches!(error, ArchiveError::Source(_)) {
                (self.recorder, self.tail, self.saved_at) = (None, None, Some(self.now));
            }
        })
    }

    fn attach(&mut self) -> Result<(), ArchiveError> {
        let opening = Opening::take(&self.database, &self.reading)?;
        // The engine writes such a file more than once without its WAL, which would be a break.
        let awaits_database = self.options.mode == BackupMode::AwaitAndFollow;
        if awaits_database && opening.is_being_set_up() {
            return Err(HistoryError::unsupported(
                &self.database,
                "the application has not finished putting it in MVCC mode",
                "wait for that",
            )
            .into());
        }
        let is_first = !std::mem::replace(&mut self.has_seen_database, true);
        let warning = (opening.warning())
            .filter(|warning| is_first && !(awaits_database && *warning == Warning::LogMissing));
        let attached = self.recording(|session| {
            let Some(recorder) = &mut session.recorder else { return Ok(Attached::Disturbed) };
            if session.confirmed_at > Time(0) {
                recorder.note(std::mem::take(&mut session.confirmed_at), None, None)?;
            }
            let (database, archive, index) =
                (&*session.database, session.outbox.archive.path(), &*session.index);
            Attachment {
                database,
                archive,
                index,
                is_after_gap: session.gap.is_some(),
                adopts: session.options.adopt,
            }
            .attach(opening, recorder)
        })?;
        let tail = match attached {
            Attached::Seamlessly(tail) => tail,
            Attached::AfterBreak(tail) => {
                let cause = self.gap.as_ref().map_or(
                    "the database changed while no backup was following it".into(),
                    HistoryError::cause,
                );
                self.note_break(cause);
                tail
            }
            Attached::Disturbed => return Ok(()),
        };
        self.outbox.wake(Wake::Lookout(Arc::downgrade(tail.reader())));
        (self.tail, self.gap, self.changes) = (Some(tail), None, Changes::None);
        self.events.extend(warning.map(BackupEvent::Source));
        Ok(())
    }

    fn note_break(&mut self, cause: String) {
        self.breaks += 1;
        self.events.push(BackupEvent::Break { cause });
    }

    fn record(&mut self, tailed: Tailed) -> Result<(), ArchiveError> {
        self.has_unsaved_pages |= matches!(tailed, Tailed::Pages(_));
        if let Tailed::Pages(PageNews::Changed(pages)) = &tailed {
            self.changed_len = (pages.numbers.len() * pages.page_size) as u64;
        }
        match (tailed, &mut self.changes) {
            (Tailed::Frames(run), _) => {
                let (bytes, at) = (run.end.offset - run.start.offset, run.seen_at);
                self.intake = Some(Intake { bytes, first_at: at, last_at: at }.after(self.intake));
                return self
                    .recorder
                    .as_mut()
                    .map_or(Ok(()), |recorder| recorder.add_frames(&run, &[]));
            }
            (Tailed::Pages(PageNews::Changed(pages)), Changes::None) => {
                self.changes = Changes::Known(vec![pages])
            }
            (Tailed::Pages(PageNews::Changed(pages)), Changes::Known(earlier)) => {
                earlier.push(pages)
            }
            (Tailed::Pages(_), _) => self.changes = Changes::Lost,
            (Tailed::Base(base), _) => return self.begin(&base),
            (Tailed::Damage(error), _) if self.options.mode != BackupMode::Once => {
                self.events.push(BackupEvent::Trouble(error.into()))
            }
            (Tailed::Damage(error), _) => self.damage = Some(error),
        }
        Ok(())
    }

    fn begin(&mut self, base: &Base) -> Result<(), ArchiveError> {
        let (Some(recorder), Some(tail)) = (&mut self.recorder, &self.tail) else { return Ok(()) };
        let (has_log, has_own_frames) = recorder
            .tip()
            .map_or((false, false), |tip| (tip.frames_end().is_some(), tip.has_own_frames));
        let (cut, uncut) =
            (LogStart::Empty(None), if has_log { LogStart::Uncut } else { LogStart::Empty(None) });
        // A base comes with pages when a checkpoint commits, and again without when it cuts the log.
        let link = match std::mem::replace(&mut self.changes, Changes::None) {
            Changes::None if !has_own_frames => {
                return recorder.note(self.confirmed_at, tail.stamp(), Some(cut));
            }
            Changes::None => recorder.begin(base, true, cut, Some(&[]))?,
            Changes::Known(changes) => recorder.begin(base, true, uncut, Some(&changes))?,
            Changes::Lost => recorder.begin(base, true, uncut, None)?,
        };
        recorder.note(Time(0), tail.stamp(), None)?;
        match link {
            Link::Whole => {}
            Link::Redefined => self.events.push(BackupEvent::Redefined),
            Link::Broken => self.note_break(
                "a checkpoint ran beside commits, or left another schema than the log led to"
                    .into(),
            ),
        }
        Ok(())
    }
}
