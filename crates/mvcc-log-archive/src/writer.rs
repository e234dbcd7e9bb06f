//! Drives the [`Recorder`] from inside the engine's process.

use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use mvcc_log_crypto::Key;
use mvcc_log_format::{CommitTs, Position};
use mvcc_log_history::archive::{Archive, Fork, LogStart, Time};
use mvcc_log_history::wal_mode::PageRun;
use mvcc_log_history::{ChangedPages, FileStamp};

use crate::claim::ClaimedFolder;
use crate::merge::{block_of, merge_due};
use crate::recorder::{BasePolicy, Recorder, Setup};
use crate::{ArchiveError, Clock, LiveFiles};

/// Commits this close together share a time.
const TIME_STEP: Duration = Duration::from_millis(1);
/// With this many times waiting for a checkpoint, every other one is dropped.
const MAX_TIMES: usize = 1 << 17;

/// How an archive is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArchiveOptions {
    /// A new base is taken once the logs archived since the last one reach this percentage of its size, or the
    /// changed pages twice that. 100 by default; with `None` there is never another, so there is nothing to prune to.
    pub rebase_percent: Option<u32>,
}

impl ArchiveOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Default for ArchiveOptions {
    fn default() -> Self {
        Self { rebase_percent: Some(100) }
    }
}

/// The one writer of an archive folder, driven by whatever runs the database's checkpoints:
///
/// 1. [`begin`](Self::begin) once the database is open and its log has a durable header;
/// 2. [`prepare`](Self::prepare) before a checkpoint writes anything. If it fails, the checkpoint must not go on;
/// 3. [`seal`](Self::seal) after the checkpoint's commit. If it fails, the log must not be cut;
/// 4. cut the log, write and sync its new header, and `begin` again.
///
/// With that header, the log at rest always has the salt that the archive knows, so any other checkpoint shows.
///
/// Each step starts from what the files say, so any of them can be tried again after an error or a kill.
pub struct ArchiveWriter {
    options: ArchiveOptions,
    key: Option<Key>,
    /// Absent after an error, until the next step reads the folder again.
    recorder: Option<Recorder>,
    stage: Stage,
    /// Whether it has taken the commits that were in the log before it was opened.
    has_begun: bool,
    /// The ends of the log's commits that the archive has yet to get, and when each was made.
    times: Vec<(u64, Time)>,
    merger: Option<JoinHandle<()>>,
    merged_block: u64,
    /// Last, so that the lock outlives the merger.
    folder: ClaimedFolder,
}

/// What this writer has seen for itself, beyond what the files say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unsure,
    /// The archive has the database's pages, so the next checkpoint's WAL has all that changes.
    Prepared,
    /// It has sealed a generation, and the database is as it was then.
    Sealed,
    /// The database may have changed with no frame to show for it.
    Broken,
}

impl ArchiveWriter {
    /// Creates the folder if need be, and locks it against other writers. An encrypted database needs its key.
    pub fn open(
        path: &Path,
        key: Option<Key>,
        options: ArchiveOptions,
    ) -> Result<Self, ArchiveError> {
        let folder = ClaimedFolder::take(path)?;
        Ok(Self {
            options,
            key,
            recorder: None,
            stage: Stage::Unsure,
            has_begun: false,
            times: Vec::new(),
            merger: None,
            merged_block: 0,
            folder,
        })
    }

    /// Makes the live log the archive's open generation, unless it is already. That generation continues the one
    /// before if the files prove it; otherwise the archive has a break.
    pub fn begin(&mut self, live: &LiveFiles<'_>) -> Result<(), ArchiveError> {
        self.step(live, |step| step.begin().and_then(|()| step.start_watching()))?;
        (self.stage, self.has_begun) = (Stage::Unsure, true);
        self.merge_in_background(live);
        Ok(())
    }

    /// Does the bulk of [`seal`](Self::seal) ahead, so that a full or missing folder stops a checkpoint early.
    pub fn prepare(&mut self, live: &LiveFiles<'_>) -> Result<(), ArchiveError> {
        self.begin(live)?;
        self.step(live, |step| {
            step.add_frames(CommitTs(u64::MAX))?;
            // Even with no frames, this finds out whether the folder can be written.
            step.note(None)
        })?;
        // A failed checkpoint's pages may be in the WAL, and be gone from it after the next.
        self.stage = if live.base.is_in_wal { Stage::Unsure } else { Stage::Prepared };
        Ok(())
    }

    /// Stores the open generation's log for good, and the pages that its checkpoint changed.
    pub fn seal(&mut self, live: &LiveFiles<'_>) -> Result<(), ArchiveError> {
        if !self.is_open(live)? {
            let reason = "the archive changed during a checkpoint, so the log was kept";
            let remedy = "the next checkpoint tries again";
            return Err(ArchiveError::refused(self.folder.path(), reason, remedy));
        }
        self.step(live, |step| step.seal(CommitTs(u64::MAX)))?;
        self.stage = Stage::Sealed;
        Ok(())
    }

    /// Whether the live log is the open generation, and the database file is still what that starts from.
    pub fn is_current(&mut self, live: &LiveFiles<'_>) -> Result<bool, ArchiveError> {
        self.step(live, |step| step.is_current())
    }

    /// Whether the live log is the open generation, whatever has become of the database file.
    pub fn is_open(&mut self, live: &LiveFiles<'_>) -> Result<bool, ArchiveError> {
        self.step(live, |step| Ok(step.is_open()))
    }

    /// Says that the database may have changed with no frame to show for it. The next generation follows a break.
    pub fn record_break(&mut self) {
        self.stage = Stage::Broken;
    }

    /// Notes that the commit which ends here is made now. Otherwise it gets the time of the next checkpoint.
    pub fn note_commit(&mut self, end: Position) {
        let now = Time::now();
        if self.times.last().is_some_and(|&(last, _)| last >= end.offset) {
            self.times.clear();
        }
        if self.times.len() >= MAX_TIMES {
            let mut keeps = [false, true].into_iter().cycle();
            self.times.retain(|_| keeps.next() == Some(true));
        }
        let step = TIME_STEP.as_micros() as u64;
        self.times.pop_if(|(_, time)| time.0 / step == now.0 / step);
        self.times.push((end.offset, now));
    }

    /// Runs `work` and saves what it adds.
    fn step<T>(
        &mut self,
        live: &LiveFiles<'_>,
        work: impl FnOnce(&mut Step<'_>) -> Result<T, ArchiveError>,
    ) -> Result<T, ArchiveError> {
        let mut recorder = match self.recorder.take() {
            Some(recorder) => recorder,
            None => {
                let setup = Setup {
                    out: self.folder.store(live.mode()),
                    staging: None,
                    key: self.key.clone(),
                    policy: BasePolicy { percent: self.options.rebase_percent, age: None },
                    clock: Clock::default(),
                };
                let (mut recorder, damage) =
                    Recorder::resume(&Archive::in_store(setup.out.clone()), &setup)?;
                if let Some(damage) = damage {
                    tracing::warn!(%damage, "the archive goes on with a new base");
                } else if self.has_begun {
                    recorder.watch(self.times.first().map_or(Time::now(), |&(_, time)| time))?;
                }
                recorder
            }
        };
        let stage = self.stage;
        let outcome =
            work(&mut Step { recorder: &mut recorder, live, stage, times: &mut self.times })
                .and_then(|done| recorder.save().map(|()| done));
        if outcome.is_ok() {
            self.recorder = Some(recorder);
        } else if stage != Stage::Broken {
            self.stage = Stage::Unsure;
        }
        outcome
    }

    fn merge_in_background(&mut self, live: &LiveFiles<'_>) {
        let block = self.recorder.as_ref().map_or(0, |recorder| block_of(recorder.last_segment()));
        if block > self.merged_block && self.merger.as_ref().is_none_or(JoinHandle::is_finished) {
            let archive = Archive::in_store(self.folder.store(live.mode()));
            let merge = move || {
                if let Err(error) = merge_due(&archive, &mut Vec::new(), || true) {
                    tracing::info!(%error, "segments were not merged, which is tried again later");
                }
            };
            let thread = std::thread::Builder::new().name("mvcc-log-merge".into());
            (self.merger, self.merged_block) = (thread.spawn(merge).ok(), block);
        }
    }
}

struct Step<'a> {
    recorder: &'a mut Recorder,
    live: &'a LiveFiles<'a>,
    stage: Stage,
    times: &'a mut Vec<(u64, Time)>,
}

impl Step<'_> {
    fn is_open(&self) -> bool {
        let Some(tip) = self.recorder.tip() else { return false };
        self.stage != Stage::Broken
            && tip.boundary <= self.live.base.boundary
            && tip.log_end.is_some_and(|end| self.live.passes(end))
    }

    fn is_current(&self) -> Result<bool, ArchiveError> {
        let (base, image) = (&self.live.base, &self.live.image);
        let mut first_page = vec![0; image.page_size()];
        image.read_run(1, &mut first_page)?;
        // Every VACUUM changes page 1, also one that leaves each root page where it was.
        let has_pages = !self.recorder.pages.is_exact() || self.recorder.pages.has(1, &first_page);
        let tip = self.recorder.tip();
        let has_base =
            tip.is_some_and(|it| it.boundary == base.boundary && it.schema == base.schema);
        Ok(self.is_open() && has_pages && has_base)
    }

    fn begin(&mut self) -> Result<(), ArchiveError> {
        let base = &self.live.base;
        let empty = LogStart::Empty(Some(self.live.end.salt.0));
        if self.is_current()? {
            self.recorder.take_up(self.live.log.clone())?;
            return self.finish_pages();
        }
        if self.is_open() {
            // A checkpoint has committed, but was stopped before it sealed and cut the log.
            return self.seal(base.boundary);
        }
        let tip = self.recorder.tip().filter(|tip| {
            self.stage != Stage::Broken && tip.boundary == base.boundary && !tip.has_own_frames
        });
        let awaits_salt = tip.is_some_and(|it| it.log_end.is_none() || it.frames_end().is_some());
        let is_sealed = tip.is_some_and(|tip| tip.is_sealed);
        let read = |first| PageRun::read(&self.live.image, first).map(Some);
        let is_unchanged = tip.is_some()
            && (self.stage == Stage::Sealed || self.recorder.pages.equals(read)? == Some(true));
        if is_unchanged && (awaits_salt || self.stage == Stage::Sealed) {
            return self.note(Some(empty));
        }
        if let Some(abandoned) = self.recorder.tip().map(|tip| tip.highest)
            && base.boundary < abandoned
        {
            // The engine has opened an older state, and cannot be refused.
            let fork = Fork { parent: self.recorder.timeline(), commit: None };
            self.recorder.fork(fork, abandoned)?;
        }
        self.recorder.begin(base, is_unchanged || is_sealed, empty, is_unchanged.then_some(&[]))?;
        self.finish_pages()?;
        self.note(None)
    }

    /// Stores the commits that were made before this writer looked, which have no times.
    fn start_watching(&mut self) -> Result<(), ArchiveError> {
        if self.recorder.is_watching() {
            return Ok(());
        }
        self.add_frames(CommitTs(u64::MAX))?;
        self.recorder.watch(Time::now())
    }

    /// Ends the open generation after its last frame up to `highest`.
    fn seal(&mut self, highest: CommitTs) -> Result<(), ArchiveError> {
        self.recorder.take_up(self.live.log.clone())?;
        self.add_frames(highest)?;
        let (base, image) = (&self.live.base, &self.live.image);
        let changed = (self.stage == Stage::Prepared && base.is_in_wal)
            .then(|| ChangedPages::in_wal(image))
            .transpose()?;
        let log = match self.recorder.tip().and_then(|tip| tip.frames_end()) {
            Some(_) => LogStart::Uncut,
            None => LogStart::Empty(Some(self.live.end.salt.0)),
        };
        self.recorder.begin(base, true, log, changed.as_ref().map(std::slice::from_ref))?;
        self.finish_pages()?;
        self.note(None)
    }

    fn add_frames(&mut self, highest: CommitTs) -> Result<(), ArchiveError> {
        let archived = self.recorder.tip().and_then(|tip| tip.log_end);
        let start = archived.unwrap_or(Position::start(self.live.end.salt));
        let run = self.live.frames(start, highest)?;
        let reached = run.as_ref().map_or(start, |run| run.end);
        if highest == CommitTs(u64::MAX) && reached != self.live.end {
            let reason = "the log no longer holds the frames that were written to it";
            let remedy = "check the disk, and open the database again";
            return Err(ArchiveError::refused(self.live.log_path, reason, remedy));
        }
        run.map_or(Ok(()), |run| self.recorder.add_frames(&run, self.times))?;
        self.times.retain(|&(end, _)| end > reached.offset);
        Ok(())
    }

    /// The engine writes nothing meanwhile, so a comparison or a base is done in one go.
    fn finish_pages(&mut self) -> Result<(), ArchiveError> {
        while let Some(first) = self.recorder.pages.wanted() {
            self.recorder.add_pages(&PageRun::read(&self.live.image, first)?)?;
            if let Some(page) = self.recorder.pages.decayed {
                tracing::warn!(
                    page,
                    "a page of the database has changed with no checkpoint, so no base is taken"
                );
            } else if self.recorder.pages.wanted().is_none() {
                match self.live.image.check_structure() {
                    Ok(()) => self.recorder.note_checked()?,
                    Err(damage) => {
                        tracing::warn!(%damage, "the archive's newest state cannot be restored")
                    }
                }
            }
        }
        Ok(())
    }

    fn note(&mut self, log: Option<LogStart>) -> Result<(), ArchiveError> {
        let file = FileStamp::of(self.live.image.path()).ok().flatten();
        let has_all = self.recorder.tip().is_some_and(|tip| tip.log_end == Some(self.live.end))
            || self.live.end == Position::start(self.live.end.salt);
        // A time would claim that the archive has every commit up to it.
        self.recorder.note(if has_all { Time::now() } else { Time(0) }, file, log)
    }
}

impl Drop for ArchiveWriter {
    fn drop(&mut self) {
        self.merger.take().map(JoinHandle::join);
    }
}

impl std::fmt::Debug for ArchiveWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ArchiveWriter").field("folder", &self.folder.path()).finish_non_exhaustive()
    }
}
