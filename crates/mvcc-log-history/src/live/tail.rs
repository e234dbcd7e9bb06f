//! A live database's frames and changed pages as they are stored, for a backup.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use mvcc_log_format::{CommitTs, LogHeader, Position as LogPosition};
use mvcc_log_reader::{Frames, Input, Limits, ReadAt, ReadError};

use super::backlog::Backlog;
use super::{Checkpoints, Message, PageNews, Tailer, UnseenCheckpoint};
use crate::ChangedPages;
use crate::capture::{Capture, Need, passes, sound_end};
use crate::database::LiveDatabase;
use crate::spool::{Spool, Stretch};
use crate::wal_mode::{PageRun, PageTailer, PagedGeneration, WalPause, WalPlace};
use crate::{Base, DatabaseImage, FileStamp, HistoryError, HistoryOptions, Warning, lock};

/// A longer copy of a log goes to a temporary file.
const COPY_MEMORY: usize = 8 << 20;

/// Consecutive verified frames.
#[derive(Clone)]
pub struct FrameRun {
    /// The header of their log.
    pub header: LogHeader,
    /// Where the first one starts.
    pub start: LogPosition,
    /// Where the last one ends.
    pub end: LogPosition,
    /// Their bytes.
    pub bytes: Arc<dyn ReadAt>,
    /// Their highest commit timestamp.
    pub highest: CommitTs,
    /// A moment after they were all committed.
    pub seen_at: SystemTime,
    /// The look before that, if it was much earlier than planned, as when this process was paused.
    pub unwatched_since: Option<SystemTime>,
    /// See [`Base::is_in_wal`].
    pub is_beside_wal: bool,
    /// Set if they may use other table ids than the latest base and the frames since then lead to.
    pub unseen_checkpoint: Option<UnseenCheckpoint>,
    /// For page frames, where the last one ends in the WAL.
    pub wal: Option<WalPlace>,
}

impl FrameRun {
    /// The frames of `log` from `start` on, up to `end` or else up to the first one above `highest`.
    pub fn read(
        log: Arc<dyn ReadAt>,
        start: LogPosition,
        end: u64,
        highest: CommitTs,
    ) -> Result<Option<Self>, ReadError> {
        let mut frames = Frames::new(Input::file(log.clone()), Limits::default());
        let (mut reached, mut found) = (start, CommitTs(0));
        if start.offset < end {
            frames.resume(start)?;
        }
        while reached.offset < end
            && let Some(frame) =
                frames.next_frame()?.filter(|frame| frame.header.commit_ts <= highest)
        {
            (reached, found) = (frame.end, found.max(frame.header.commit_ts));
        }
        let len = reached.offset - start.offset;
        let bytes = Arc::new(Stretch { bytes: log, start: start.offset, len });
        let header = frames.header()?.filter(|_| reached != start);
        Ok(header.map(|header| Self {
            header,
            start,
            end: reached,
            bytes,
            highest: found,
            seen_at: SystemTime::now(),
            unwatched_since: None,
            is_beside_wal: false,
            unseen_checkpoint: None,
            wal: None,
        }))
    }

    /// The frames as a log in which only they can be read.
    pub fn as_log(&self) -> Input<'static> {
        Input::file(super::Mirror(Mutex::new(Some(self.clone()))))
    }
}

/// What a [`Tail`] has next.
pub enum Tailed {
    /// More of the log.
    Frames(FrameRun),
    /// A checkpoint has changed pages. They go with the next base.
    Pages(PageNews),
    /// Every frame that this base covers has been given. The log may still be uncut.
    Base(Base),
    /// In WAL mode: this generation begins, after one that has changed these pages.
    PagedGeneration(PagedGeneration, ChangedPages),
    /// In WAL mode: where the last commit's state is by now.
    WalPlace(WalPlace),
    /// In WAL mode: pages of the present generation's image, which were [asked for](Tail::ask_for_run).
    Run(PageRun),
    /// The log has a bad frame with sound ones after it, which the engine would not recover.
    Damage(HistoryError),
    /// A frame that was given is bad now. If the engine has recovered since, it may have written a commit there.
    DamageBehind(HistoryError),
}

/// A database and its log as they were at one moment, from which a [`Tail`] can start.
pub struct Opening {
    database: LiveDatabase,
    capture: Capture,
}

impl Opening {
    /// Looks at the database at `path`.
    pub fn take(path: &Path, options: &HistoryOptions) -> Result<Self, HistoryError> {
        let options = HistoryOptions { follow: true, ..options.clone() };
        let mut database = LiveDatabase::new(path, &options)?;
        Ok(Self { capture: Capture::take(&mut database, Need::Nothing)?, database })
    }

    /// The schema and the boundary.
    pub fn base(&self) -> &Base {
        &self.capture.base
    }

    /// Whether the engine has yet to add its table for the boundary, or a frame.
    pub fn is_being_set_up(&self) -> bool {
        self.capture.log.is_empty()
            && crate::database::meta_root(&self.capture.base.schema).is_none()
    }

    /// The database file's stamp.
    pub fn stamp(&self) -> Option<FileStamp> {
        self.capture.look.file
    }

    /// The start of the log, unless it has no header.
    pub fn log_start(&self) -> Option<LogPosition> {
        self.capture.log.salt.map(LogPosition::start)
    }

    /// The log's bytes, which a checkpoint may cut at any time.
    pub fn log(&self) -> Arc<dyn ReadAt> {
        self.capture.log.bytes.clone()
    }

    /// Whether the log's frames lead through `position`.
    pub fn passes(&self, position: LogPosition) -> Result<bool, HistoryError> {
        let LiveDatabase { log_path, options, .. } = &self.database;
        passes(self.log(), options.reader.limits, position).map_err(HistoryError::reading(log_path))
    }

    /// Where the frames end that the engine would recover, and the error for a bad frame there that hides sound ones.
    pub fn sound_end(&self) -> Result<(Option<LogPosition>, Option<HistoryError>), HistoryError> {
        let LiveDatabase { log_path, options, .. } = &self.database;
        let (end, damage) = sound_end(self.log(), options.reader.limits)
            .map_err(HistoryError::reading(log_path))?;
        Ok((end, damage.map(HistoryError::reading(log_path))))
    }

    /// All of the log's frames up to `end`, in a copy that no checkpoint can cut; `None` if it no longer has them.
    pub fn copy_frames(&self, end: LogPosition) -> Result<Option<FrameRun>, HistoryError> {
        let (log, mut copy) = (self.log(), Spool::new(COPY_MEMORY));
        mvcc_log_store::copy_all(&*log, &mut copy).map_err(Spool::failed)?;
        let (copy, start) = (copy.finish().map_err(Spool::failed)?, LogPosition::start(end.salt));
        let run = FrameRun::read(copy, start, end.offset, CommitTs(u64::MAX));
        Ok(run.ok().flatten().filter(|run| run.end == end))
    }

    /// The log's path.
    pub fn log_path(&self) -> &Path {
        &self.database.log_path
    }

    /// Runs `read` on the pages; `None` if a checkpoint has changed them since.
    pub fn read_pages<T>(
        &mut self,
        read: impl FnMut(&DatabaseImage) -> Result<T, HistoryError>,
    ) -> Result<Option<T>, HistoryError> {
        self.database.read_as_of(self.capture.look, read)
    }

    /// Whether stock Turso would refuse these files, as after a kill between the two cuts of a checkpoint.
    pub fn warning(&self) -> Option<Warning> {
        self.capture.warning()
    }

    /// A tail from the start of the log.
    pub fn tail(self) -> Tail {
        let (start, boundary) = (self.log_start(), self.capture.base.boundary);
        self.tail_from(start, boundary, boundary)
    }

    /// A tail for a consumer that has the frames up to `position`, and the base with this boundary. If the database
    /// has a later one, the tail gives it in its place among the frames, after saying that its pages are lost.
    pub fn tail_from(
        self,
        position: Option<LogPosition>,
        boundary: CommitTs,
        highest: CommitTs,
    ) -> Tail {
        let (log_path, options) = (self.database.log_path.clone(), self.database.options.clone());
        let checkpoints = Checkpoints::new(self.database, self.capture.look, Some(boundary), None)
            .with_pages(boundary, highest);
        let tailer = Tailer::new(&log_path, position, Some(checkpoints), &options);
        Tail::of(tailer.backlog.clone(), AnyTailer::Log(tailer))
    }
}

/// Follows a database with the same evidence as a stream does. A gap ends it with an error.
pub struct Tail {
    reader: Arc<TailReader>,
    complete_at: Option<SystemTime>,
    /// How many [`Tailed::Pages`] were given.
    page_news: u64,
}

#[allow(clippy::large_enum_variant, reason = "a backup has one")]
enum AnyTailer {
    Log(Tailer),
    Pages(PageTailer),
}

impl AnyTailer {
    fn checkpoints(&mut self) -> Option<&mut Checkpoints> {
        if let Self::Log(tailer) = self { tailer.checkpoints.as_mut() } else { None }
    }
}

impl Tail {
    fn of(backlog: Arc<Backlog>, tailer: AnyTailer) -> Self {
        let reader = Arc::new(TailReader { tailer: Mutex::new(tailer), backlog });
        Self { reader, complete_at: None, page_news: 0 }
    }

    pub(crate) fn of_pages(tailer: PageTailer) -> Self {
        Self::of(tailer.backlog.clone(), AnyTailer::Pages(tailer))
    }

    /// In WAL mode, does `work` unless the tail has ended. An error ends it, and comes after what was read before.
    fn with_pages(&self, work: impl FnOnce(&mut PageTailer) -> Result<(), HistoryError>) {
        if let AnyTailer::Pages(tailer) = &mut *lock(&self.reader.tailer)
            && !self.reader.backlog.is_closed()
            && let Err(error) = work(tailer)
        {
            self.reader.fail(error);
        }
    }

    /// In WAL mode, reads all that there is while the application is held.
    pub fn look_while(&mut self, pause: WalPause) {
        self.with_pages(|tailer| tailer.look_while(pause));
    }

    /// In WAL mode, asks for a [`Tailed::Run`] from page `first` on. None comes if the WAL begins anew just then.
    pub fn ask_for_run(&mut self, first: u32) {
        self.with_pages(|tailer| tailer.pass_run(first));
    }

    /// In WAL mode, ends the present generation and begins the next.
    pub fn end_generation(&mut self) {
        self.with_pages(|tailer| {
            tailer.end_generation();
            Ok(())
        });
    }

    /// In WAL mode, says whether it may take a SQLite reader's locks.
    pub fn allow_locks(&self, may_lock: bool) {
        if let AnyTailer::Pages(tailer) = &mut *lock(&self.reader.tailer) {
            tailer.allow_locks(may_lock);
        }
    }

    /// In WAL mode, once the tail has ended: the generation that it has led to, unless it failed within a commit.
    pub fn paged_generation(&self) -> Option<PagedGeneration> {
        let AnyTailer::Pages(tailer) = &*lock(&self.reader.tailer) else { return None };
        tailer.generation()
    }

    /// With this, another thread can read the files while this one waits for the disk.
    pub fn reader(&self) -> &Arc<TailReader> {
        &self.reader
    }

    /// A moment by which every commit made is among what [`take`](Self::take) has given.
    pub fn complete_at(&self) -> Option<SystemTime> {
        self.complete_at
    }

    /// Call this while the engine is held right before it writes a WAL's header, if it is held before every one.
    ///
    /// The next WAL is then taken for the one that is about to begin. The files alone cannot show that after a restart
    /// or an empty checkpoint, unless they are looked at between that header and the first write to the database file.
    pub fn look_before_new_wal(&mut self) {
        self.reader.read();
        let is_up_to_date = self.reader.backlog.has_room();
        if let Some(checkpoints) = lock(&self.reader.tailer).checkpoints() {
            checkpoints.trail.awaits_held_wal = is_up_to_date;
        }
    }

    /// Call this while the engine is held right before it cuts the log, if it is held before every cut.
    pub fn look_before_cut(&mut self) {
        self.reader.read();
        if let AnyTailer::Log(tailer) = &mut *lock(&self.reader.tailer)
            && self.reader.backlog.has_room()
        {
            tailer.note_held_cut();
        }
    }

    /// What is next; `None` if the files show nothing more.
    pub fn take(&mut self) -> Result<Option<Tailed>, HistoryError> {
        let mut may_have_more = true;
        loop {
            // Taken first, so that all which had been read by then is in the backlog or has been given.
            let read_all_at = self.reader.backlog.read_all_at();
            return Ok(Some(match self.reader.backlog.pop(Duration::ZERO) {
                Some(Message::Frames(run)) => Tailed::Frames(run),
                Some(Message::Rebase(base) | Message::NewGeneration(base)) => Tailed::Base(base),
                Some(Message::ForBackup(news)) => {
                    self.page_news += u64::from(matches!(news, Tailed::Pages(_)));
                    news
                }
                Some(Message::Failed(error)) => return Err(error),
                Some(Message::CaughtUp | Message::Anchor(_) | Message::Unless(..)) => continue,
                None if may_have_more => {
                    may_have_more = self.reader.step();
                    continue;
                }
                None => {
                    self.complete_at = read_all_at;
                    return Ok(None);
                }
            }));
        }
    }

    /// Runs `read` on the pages that the news so far leads to; `None` if the database has moved on from them.
    pub fn read_pages<T>(
        &mut self,
        read: impl FnMut(&DatabaseImage) -> Result<T, HistoryError>,
    ) -> Result<Option<T>, HistoryError> {
        match lock(&self.reader.tailer).checkpoints() {
            Some(checkpoints) if checkpoints.page_news == self.page_news => {
                checkpoints.database.read_as_of(checkpoints.newest, read)
            }
            _ => Ok(None),
        }
    }

    /// The database file's stamp, if it has the pages that the news so far leads to, or is about to get them.
    pub fn stamp(&self) -> Option<FileStamp> {
        match &mut *lock(&self.reader.tailer) {
            AnyTailer::Pages(tailer) => Some(tailer.stamp()),
            tailer => tailer.checkpoints().filter(|it| it.page_news == self.page_news)?.newest.file,
        }
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.reader.backlog.close();
    }
}

/// Reads a database's files into the backlog of a [`Tail`], as long as that lasts.
pub struct TailReader {
    tailer: Mutex<AnyTailer>,
    backlog: Arc<Backlog>,
}

impl TailReader {
    /// Reads what the files show now, as far as the backlog has room. Returns whether anything waits there, or is about to
    /// come with no file event.
    pub fn read(&self) -> bool {
        while self.step() {}
        self.backlog.bytes() > 0
            || matches!(&*lock(&self.tailer), AnyTailer::Pages(it) if it.is_expecting())
    }

    /// Whether the database is in WAL mode, where each commit writes the WAL.
    pub fn is_paged(&self) -> bool {
        matches!(&*lock(&self.tailer), AnyTailer::Pages(_))
    }

    /// Says how long it is to the next read at most.
    pub fn set_pace(&self, pace: Duration) {
        self.backlog.set_pace(pace);
    }

    /// Frees the log's descriptor and buffer until the next read. The evidence stays.
    pub fn close_log(&self) {
        match &mut *lock(&self.tailer) {
            AnyTailer::Log(tailer) => tailer.close_log(),
            AnyTailer::Pages(tailer) => tailer.rest(),
        }
    }

    fn fail(&self, error: HistoryError) {
        self.backlog.push(Message::Failed(error));
        self.backlog.close();
    }

    /// `false` if there is nothing more for now.
    fn step(&self) -> bool {
        // The lock lasts until an error is in the backlog, so that no other thread steps on from it.
        let (mut tailer, began) = (lock(&self.tailer), SystemTime::now());
        if !self.backlog.has_room() {
            return false;
        }
        let stepped = match &mut *tailer {
            AnyTailer::Log(tailer) => tailer.step(),
            AnyTailer::Pages(tailer) => tailer.step(),
        };
        match stepped {
            Ok(true) => return true,
            Ok(false) => self.backlog.note_read_all(began),
            Err(error) => self.fail(error),
        }
        false
    }
}
