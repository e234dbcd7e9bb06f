//! Moves what a live database shows into its archive.

mod faults;
mod opening;
mod saving;
mod wal_mode;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_history::archive::{Index, LogStart, Time};
use mvcc_log_history::wal_mode::is_in_wal_mode;
use mvcc_log_history::{
    Base, ChangedPages, ErrorKind, HistoryError, HistoryOptions, Opening, PageNews, Remedy, Tail,
    Tailed, Warning, lock,
};

use self::faults::Faults;
pub(super) use self::opening::Caller;
use self::wal_mode::WalMode;
use super::attach::{Attached, Attachment, require_use_of_key};
use super::chores::Wake;
use super::outbox::Outbox;
use super::{BackupEvent, BackupMode, BackupOptions, CHECK_AT_REST, SAVE_INTERVAL};
use crate::ArchiveError;
use crate::clock::Reading;
use crate::recorder::{Link, Recorder, Tip};

/// A database that was missing this recently counts as watched from its first commit.
const JUST_CREATED: Duration = Duration::from_secs(2);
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
    /// The clocks as the latest look began.
    clocks: Reading,
    pub(super) events: Vec<BackupEvent>,
    /// What was read since this was last taken.
    pub(super) intake: Option<Intake>,
    pub(super) outbox: Outbox,
    /// The archive as it was at the claim.
    index: Arc<Index>,
    /// Absent after an error that may have left it half way through something.
    recorder: Option<Recorder>,
    tail: Option<Tail>,
    log_path: Option<PathBuf>,
    /// When the database was last found not to be there yet.
    pub(super) absent_at: Option<Instant>,
    pub(super) has_seen_database: bool,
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
    /// The checkpoints and gaps that were met while following.
    pub(super) checkpoints: u64,
    /// The runs of frames that were written while it watched.
    pub(super) watched_runs: u64,
    pub(super) faults: Faults,
    wal_mode: WalMode,
    pub(super) is_ending: bool,
}

/// The pages that checkpoints have changed since the last generation began.
enum Changes {
    None,
    Known(Vec<ChangedPages>),
    /// They are not known, so the database has to be compared with the archive.
    Lost,
}

impl Session {
    /// Sets its clock for a turn.
    pub(super) fn at(&mut self, now: Instant) -> &mut Self {
        self.now = now;
        self
    }

    pub(super) fn is_attached(&self) -> bool {
        self.tail.is_some()
    }

    fn tip(&self) -> Option<&Tip> {
        self.recorder.as_ref()?.tip()
    }

    /// Hands what the files show to the recorder. A writer that never pauses must not keep its own commits from being
    /// saved, so this may leave some.
    pub(super) fn catch_up(&mut self) -> Result<(), ArchiveError> {
        self.catch_up_within(SAVE_INTERVAL)
    }

    /// Hands the recorder all that was committed before this call.
    pub(super) fn catch_up_fully(&mut self) -> Result<(), ArchiveError> {
        let (asked_at, breaks) = (self.time_of(SystemTime::now()), self.breaks);
        self.catch_up()?;
        // After a break the pages have those commits.
        while self.confirmed_at < asked_at
            && self.breaks < breaks + 2
            && self.options.clock.now() >= asked_at
        {
            self.catch_up()?;
        }
        Ok(())
    }

    fn catch_up_within(&mut self, limit: Duration) -> Result<(), ArchiveError> {
        if self.recorder.is_none() {
            if self.saved_at.is_some_and(|at| self.now < at + RESUME_INTERVAL)
                || !self.outbox.is_drained()?
                || !self.outbox.chores.has_archive()
            {
                let cause = std::io::Error::other("it failed a moment ago");
                return Err(ArchiveError::io(self.outbox.local.location())(cause));
            }
            self.saved_at = Some(self.now);
            self.outbox.archive.refresh()?;
            self.resume()?;
        }
        self.note_clock_jump()?;
        let started = Instant::now();
        loop {
            let Some(tail) = &mut self.tail else {
                self.attach()?;
                continue;
            };
            match tail.take() {
                Ok(Some(tailed)) => self.recording(|session| session.record(tailed))?,
                Ok(None) => {
                    let complete_at = tail.complete_at();
                    return complete_at.map_or(Ok(()), |time| self.confirm(self.time_of(time)));
                }
                // A database that has gone to WAL mode is taken up anew too.
                Err(error)
                    if matches!(error.kind(), ErrorKind::Gap | ErrorKind::Diverged)
                        || error.remedy() == Remedy::ReadBackup =>
                {
                    self.wal_mode.reached = tail.paged_generation();
                    (self.tail, self.gap) = (None, Some(error));
                    self.checkpoints += 1;
                }
                Err(error) => {
                    self.wal_mode.reached = tail.paged_generation();
                    self.tail = None;
                    return Err(error.into());
                }
            }
            if self.tail.is_some() && started.elapsed() > limit {
                return Ok(());
            }
        }
    }

    fn time_of(&self, time: SystemTime) -> Time {
        self.options.clock.shifted(Time::before(time))
    }

    /// The recorder has every commit that was made by `time`.
    fn confirm(&mut self, time: Time) -> Result<(), ArchiveError> {
        self.confirmed_at = time;
        match self.recorder.as_ref().is_some_and(Recorder::is_watching) {
            true => Ok(()),
            false => self.with_recorder(|recorder| recorder.watch(time)),
        }
    }

    /// Times by a clock that was set, or that ran on while the machine slept, do not compare with those before.
    fn note_clock_jump(&mut self) -> Result<(), ArchiveError> {
        let earlier = std::mem::replace(&mut self.clocks, self.options.clock.read());
        if !self.clocks.has_jumped_since(earlier) {
            return Ok(());
        }
        let confirmed_at = std::mem::take(&mut self.confirmed_at);
        self.with_recorder(|recorder| {
            recorder.note(confirmed_at, None, None).and_then(|()| recorder.lose_sight(Time(0)))
        })
    }

    fn with_recorder(
        &mut self,
        work: impl FnOnce(&mut Recorder) -> Result<(), ArchiveError>,
    ) -> Result<(), ArchiveError> {
        self.recording(|session| session.recorder.as_mut().map_or(Ok(()), work))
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

    /// Says since when commits may have gone unseen.
    fn note_start_of_watch(&mut self, is_just_created: bool) -> Result<(), ArchiveError> {
        let (is_new, time) = (is_just_created && self.index.is_empty(), self.clocks.time);
        let since = std::mem::take(&mut self.confirmed_at);
        self.with_recorder(|recorder| {
            if is_new && recorder.tip().is_none() {
                recorder.watch(time)?;
            }
            if since > Time(0) {
                recorder.note(since, None, None)?;
                recorder.lose_sight(since)?;
            }
            Ok(())
        })
    }

    fn attach_to_log(&mut self) -> Result<(Attached, Option<Warning>), ArchiveError> {
        let opening = Opening::take(&self.database, &self.reading)?;
        // The engine writes such a file more than once without its WAL, which would be a break.
        let awaits_database = self.options.mode == BackupMode::AwaitAndFollow;
        if awaits_database && opening.is_being_set_up() {
            let cause = "the application has not finished putting it in MVCC mode";
            return Err(HistoryError::unsupported(&self.database, cause, Remedy::AwaitSetUp).into());
        }
        require_use_of_key(opening.base().cipher, &self.database, &self.options)?;
        let is_first = !std::mem::replace(&mut self.has_seen_database, true);
        let warning = (opening.warning())
            .filter(|warning| is_first && !(awaits_database && *warning == Warning::LogMissing));
        let is_just_created = self.absent_at.take().is_some_and(|at| self.now < at + JUST_CREATED);
        self.log_path = Some(opening.log_path().to_owned());
        self.note_start_of_watch(is_just_created)?;
        let attached = self.recording(|session| {
            let Some(recorder) = &mut session.recorder else { return Ok(Attached::Disturbed) };
            let attachment = Attachment {
                database: &session.database,
                archive: &session.outbox.archive,
                index: &session.index,
                is_after_gap: session.gap.is_some(),
                adopts: session.options.adopt,
            };
            attachment.attach(opening, recorder, &mut session.events)
        })?;
        Ok((attached, warning))
    }

    fn attach(&mut self) -> Result<(), ArchiveError> {
        let was_paged = self.tip().map(|tip| tip.is_paged);
        let in_wal_mode =
            if is_in_wal_mode(&self.database) { self.attach_in_wal_mode()? } else { None };
        let has_switched = was_paged == Some(in_wal_mode.is_none());
        let (attached, warning) =
            in_wal_mode.map_or_else(|| self.attach_to_log(), |it| Ok((it, None)))?;
        let tail = match attached {
            Attached::Seamlessly(tail) => tail,
            Attached::AfterBreak(tail) => {
                let cause = match &self.gap {
                    _ if has_switched => {
                        "the database was switched between WAL and MVCC mode".into()
                    }
                    Some(gap) => gap.cause(),
                    None if self.faults.is_healing() => "the archive is damaged".into(),
                    None => "the database changed while no backup was following it".into(),
                };
                self.note_break(cause);
                tail
            }
            Attached::OnNewTimeline(tail) => {
                self.count_break();
                let timeline = self.recorder.as_ref().map(Recorder::timeline);
                self.events.extend(timeline.map(|timeline| BackupEvent::Fork { timeline }));
                tail
            }
            Attached::Disturbed => return Ok(()),
        };
        tail.reader().set_pace(CHECK_AT_REST);
        tail.allow_locks(self.wal_mode.may_lock);
        (self.faults.log, self.wal_mode.reached) = (None, None);
        self.outbox.wake(Wake::Lookout(Arc::downgrade(tail.reader())));
        (self.tail, self.gap, self.changes) = (Some(tail), None, Changes::None);
        self.events.extend(warning.map(BackupEvent::Source));
        Ok(())
    }

    fn note_break(&mut self, cause: String) {
        self.count_break();
        self.events.push(BackupEvent::Break { cause });
    }

    /// The state after a break waits to be stored as a commit does.
    fn count_break(&mut self) {
        let at = SystemTime::now();
        self.intake = Some(Intake { bytes: 0, first_at: at, last_at: at }.after(self.intake));
        self.breaks += 1;
    }

    fn record(&mut self, tailed: Tailed) -> Result<(), ArchiveError> {
        self.has_unsaved_pages |= matches!(tailed, Tailed::Pages(_));
        if let Tailed::Pages(PageNews::Changed(pages)) = &tailed {
            self.changed_len = (pages.numbers.len() * pages.page_size) as u64;
            self.checkpoints += 1;
        }
        match (tailed, &mut self.changes) {
            (Tailed::Frames(run), _) => {
                let (bytes, at) = (run.end.offset - run.start.offset, run.seen_at);
                self.intake = Some(Intake { bytes, first_at: at, last_at: at }.after(self.intake));
                // The engine writes where the bad frame was, so what follows is stale.
                self.faults.log = None;
                self.watched_runs += u64::from(self.confirmed_at > Time(0));
                let since = run.unwatched_since.map(|since| self.time_of(since));
                let Some(recorder) = &mut self.recorder else { return Ok(()) };
                if let Some(since) = since.filter(|_| recorder.is_watching()) {
                    recorder.note(since, None, None).and_then(|()| recorder.lose_sight(since))?;
                }
                lock(&self.outbox.chores.findings).has_commits |= self.confirmed_at > Time(0);
                return recorder.add_frames(&run, &[]);
            }
            (Tailed::Pages(PageNews::Changed(pages)), Changes::None) => {
                self.changes = Changes::Known(vec![pages])
            }
            (Tailed::Pages(PageNews::Changed(pages)), Changes::Known(earlier)) => {
                earlier.push(pages)
            }
            (Tailed::Pages(_), _) => self.changes = Changes::Lost,
            (Tailed::Base(base), _) => return self.begin(&base),
            (Tailed::PagedGeneration(next, pages), _) => {
                let (Some(recorder), Some(tail)) = (&mut self.recorder, &self.tail) else {
                    return Ok(());
                };
                self.has_unsaved_pages = true;
                return recorder.begin_paged(&next, recorder.cipher(), Some(pages), tail.stamp());
            }
            (Tailed::WalPlace(place), _) => {
                let Some(recorder) = &mut self.recorder else { return Ok(()) };
                recorder.wal = Some(place);
                return recorder.note(Time(0), None, None);
            }
            (Tailed::Run(run), _) => {
                let recorder =
                    self.recorder.as_mut().filter(|it| it.pages.wanted() == Some(run.first));
                return recorder.map_or(Ok(()), |recorder| recorder.add_pages(&run));
            }
            (Tailed::Damage(error), _) => self.faults.log = Some(error),
            (Tailed::DamageBehind(error), _) => {
                self.events.push(BackupEvent::Trouble(error.into()))
            }
        }
        Ok(())
    }

    fn begin(&mut self, base: &Base) -> Result<(), ArchiveError> {
        let (Some(recorder), Some(tail)) = (&mut self.recorder, &self.tail) else { return Ok(()) };
        self.faults.log.take_if(|_| matches!(self.changes, Changes::None));
        let has_log = recorder.tip().and_then(Tip::frames_end).is_some();
        let has_own_frames = recorder.tip().is_some_and(|tip| tip.has_own_frames);
        let cut = LogStart::Empty(None);
        let uncut = if has_log { LogStart::Uncut } else { cut };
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
