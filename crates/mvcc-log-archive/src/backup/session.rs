//! Moves what a live database shows into its archive.

mod saving;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_cdc::{CdcError, ErrorKind, Notice};
use mvcc_log_history::archive::{Index, LogStart, Time};
use mvcc_log_history::{
    Base, ChangedPages, HistoryOptions, Looker, Opening, PageNews, Tail, Tailed, Warning,
};

use super::attach::{Attached, Attachment};
use super::outbox::{Chores, Outbox};
use super::{BackupEvent, BackupOptions};
use crate::ArchiveError;
use crate::recorder::{BasePolicy, Link, Recorder};

/// While commits keep coming, they are saved this often.
const SAVE_INTERVAL: Duration = Duration::from_millis(400);
/// How often a failing disk is tried again once the recorder had to be dropped.
const RESUME_INTERVAL: Duration = Duration::from_secs(1);
/// Trouble that goes on is reported this often.
const TROUBLE_INTERVAL: Duration = Duration::from_secs(30);

/// A new database goes through several states before it is one. After this long, its path or its mode may be wrong.
pub(super) const SET_UP_TIME: Duration = Duration::from_secs(3);

/// Who looks at the database's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Watching {
    /// A thread, woken by file events, since a checkpoint waits for nobody.
    InThread,
    /// The session, whenever it is asked to.
    OnRequest,
    /// The session, and any thread that has its [`Looker`].
    ByLooker,
}

/// Hears of a session's events.
pub(super) trait Report: FnMut(BackupEvent) {}

impl<R: FnMut(BackupEvent)> Report for R {}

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

pub(super) struct Session<R> {
    pub(super) database: PathBuf,
    pub(super) options: BackupOptions,
    reading: HistoryOptions,
    pub(super) watching: Watching,
    /// The application is ours, and may still be creating the database.
    has_command: bool,
    report: R,
    /// What was read since this was last taken.
    pub(super) intake: Option<Intake>,
    pub(super) outbox: Outbox,
    index: Arc<Index>,
    /// Absent after an error that may have left it half way through something.
    recorder: Option<Recorder>,
    tail: Option<Tail>,
    /// The log, the database and its WAL, once the database has been opened.
    pub(super) files: Vec<PathBuf>,
    /// What the next base's checkpoints have changed.
    changes: Changes,
    /// The length of the pages that the last checkpoint changed.
    changed_len: u64,
    /// Pages have changed since the last save.
    pub(super) has_unsaved_pages: bool,
    /// Why the last tail ended, if that was a gap.
    gap: Option<CdcError>,
    /// A moment by which the recorder had every commit.
    confirmed_at: Time,
    saved_at: Option<Instant>,
    troubled_at: Option<Instant>,
    /// When the wait for the database began, until that has been reported.
    waiting_since: Option<Instant>,
    pub(super) breaks: u64,
    /// The log has a bad frame before sound ones.
    pub(super) damage: Option<CdcError>,
}

enum Changes {
    None,
    Known(Vec<ChangedPages>),
    Lost,
}

impl<R: Report> Session<R> {
    pub(super) fn open(
        (database, archive): (&Path, &Path),
        options: &BackupOptions,
        chores: &Chores,
        watching: Watching,
        mut report: R,
    ) -> Result<Self, ArchiveError> {
        let reading = HistoryOptions {
            reader: options.reader.clone(),
            stop: options.stop.clone(),
            ..HistoryOptions::default()
        };
        let outbox = Outbox::open(database, archive, options, chores)?;
        let index = outbox.archive.refresh()?;
        if let Some(damage) = &index.damage_at_end {
            report(BackupEvent::Trouble(outbox.archive.explain(damage).into()));
        }
        let mut session = Self {
            database: database.to_owned(),
            options: options.clone(),
            reading,
            watching,
            has_command: watching != Watching::InThread,
            report,
            intake: None,
            outbox,
            index,
            recorder: None,
            tail: None,
            files: Vec::new(),
            changes: Changes::None,
            changed_len: 0,
            has_unsaved_pages: false,
            gap: None,
            confirmed_at: Time(0),
            saved_at: None,
            troubled_at: None,
            waiting_since: Some(Instant::now()),
            breaks: 0,
            damage: None,
        };
        session.resume()?;
        Ok(session)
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

    pub(super) fn looker(&self) -> Option<Looker> {
        self.tail.as_ref().map(Tail::looker)
    }

    pub(super) fn tell(&mut self, event: BackupEvent) {
        (self.report)(event);
    }

    /// Reports what is tried again, but not each time.
    pub(super) fn tell_trouble(&mut self, error: ArchiveError) {
        if self.troubled_at.is_none_or(|at| at.elapsed() > TROUBLE_INTERVAL) {
            self.troubled_at = Some(Instant::now());
            self.tell(BackupEvent::Trouble(error));
        }
    }

    pub(super) fn tell_no_database(&mut self, error: ArchiveError) {
        if self.waiting_since.take_if(|since| since.elapsed() > SET_UP_TIME).is_some() {
            self.tell(BackupEvent::NoDatabase(error));
        }
    }

    /// Hands all that the files show to the recorder, after waiting up to `wait` for something.
    pub(super) fn catch_up(&mut self, mut wait: Duration) -> Result<(), ArchiveError> {
        if self.recorder.is_none() {
            if self.saved_at.is_some_and(|at| at.elapsed() < RESUME_INTERVAL)
                || !self.outbox.is_drained()?
            {
                return Err(ArchiveError::io(self.outbox.local.location())(std::io::Error::other(
                    "it failed a moment ago",
                )));
            }
            self.saved_at = Some(Instant::now());
            self.resume()?;
        }
        let started = Instant::now();
        loop {
            let Some(tail) = &mut self.tail else {
                self.attach()?;
                continue;
            };
            let caught_up_at = tail.caught_up_at();
            match tail.next(std::mem::take(&mut wait)) {
                Ok(Some(tailed)) => self.recording(|session| session.record(tailed))?,
                Ok(None) => {
                    // A thread may have passed on more since it was asked, and that is not here yet.
                    let caught_up_at = if self.watching == Watching::OnRequest {
                        tail.caught_up_at()
                    } else {
                        caught_up_at
                    };
                    self.confirmed_at = caught_up_at.map_or(self.confirmed_at, Time::before);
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
            // A writer that never pauses must not keep its own commits from being saved.
            if self.watching != Watching::OnRequest && started.elapsed() > SAVE_INTERVAL {
                return Ok(());
            }
        }
    }

    /// The same, up to all that was committed before this call.
    pub(super) fn catch_up_fully(&mut self) -> Result<(), ArchiveError> {
        let (asked_at, breaks) = (Time::before(std::time::SystemTime::now()), self.breaks);
        self.catch_up(Duration::ZERO)?;
        // After a break the pages have those commits.
        while self.confirmed_at < asked_at && self.breaks < breaks + 2 && Time::now() >= asked_at {
            self.tail.iter().for_each(Tail::look);
            self.catch_up(Duration::ZERO)?;
        }
        Ok(())
    }

    /// The engine is held right before it starts a WAL, and the session has caught up.
    pub(super) fn expect_wal(&mut self) {
        self.tail.iter_mut().for_each(Tail::look_before_new_wal);
    }

    pub(super) fn watch_in_thread(&mut self) -> Result<(), ArchiveError> {
        self.watching = Watching::InThread;
        if let Some(warning) =
            self.tail.as_mut().map(|tail| tail.watch(self.options.poll)).transpose()?.flatten()
        {
            self.tell(BackupEvent::Source(Notice::of(warning)));
        }
        Ok(())
    }

    /// After an error of its own the recorder may be half way through, and is read again from what was saved.
    fn recording<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, ArchiveError>,
    ) -> Result<T, ArchiveError> {
        work(self).inspect_err(|error| {
            if !matches!(error, ArchiveError::Source(_)) {
                (self.recorder, self.tail, self.saved_at) = (None, None, Some(Instant::now()));
            }
        })
    }

    fn attach(&mut self) -> Result<(), ArchiveError> {
        let opening = Opening::take(&self.database, &self.reading)?;
        // The engine writes such a file more than once without its WAL, which would be a break.
        if self.has_command && opening.is_being_set_up() {
            return Err(CdcError::unsupported(
                &self.database,
                "the application has not finished putting it in MVCC mode",
                "wait for that",
            )
            .into());
        }
        let is_first = std::mem::replace(&mut self.files, opening.files()).is_empty();
        let warning = opening.warning().filter(|warning| {
            is_first && (self.watching == Watching::InThread || *warning != Warning::LogMissing)
        });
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
        let mut tail = match attached {
            Attached::Seamlessly(tail) => tail,
            Attached::AfterBreak(tail) => {
                let cause = self.gap.as_ref().map_or(
                    "the database changed while no backup was following it".into(),
                    CdcError::cause,
                );
                self.note_break(cause);
                tail
            }
            Attached::Disturbed => return Ok(()),
        };
        let polling =
            if self.watching == Watching::InThread { tail.watch(self.options.poll)? } else { None };
        (self.tail, self.gap, self.changes) = (Some(tail), None, Changes::None);
        for warning in
            warning.into_iter().chain(polling.filter(|_| is_first && self.options.follow))
        {
            self.tell(BackupEvent::Source(Notice::of(warning)));
        }
        Ok(())
    }

    fn note_break(&mut self, cause: String) {
        self.breaks += 1;
        self.tell(BackupEvent::Break { cause });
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
            (Tailed::Damage(error), _) if self.options.follow => {
                self.tell(BackupEvent::Trouble(error.into()))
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
            Link::Redefined => self.tell(BackupEvent::Redefined),
            Link::Broken => self.note_break(
                "a checkpoint ran beside commits, or left another schema than the log led to"
                    .into(),
            ),
        }
        Ok(())
    }
}
