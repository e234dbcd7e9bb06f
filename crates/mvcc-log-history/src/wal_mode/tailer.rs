//! Turns a live database's commits into page frames for a backup, and ends a generation when one has enough.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_format::{
    CommitTs, FrameHeader, LogHeader, Op, OpBody, Position, Record, Rowid, Salt, TableId, Trailer,
    Value, Version, checksum,
};

use super::commits::{Commit, Commits};
use super::pages::Overlay;
use super::{WalPlace, delta, says_wal_mode};
use crate::live::{Backlog, Message};
use crate::spool::Spool;
use crate::{FrameRun, HistoryError, Tailed};

/// The table of a page frame's ops. Each has a page's number for its rowid, and that page's delta as its one value.
pub(super) const PAGES: TableId = TableId::new(-2).unwrap();
/// The rowid of the op that gives the database's size in pages, if that has changed.
pub(super) const PAGE_COUNT: Rowid = Rowid(0);

/// A generation ends at either of these lengths, since a reader has to hold its changed pages and to read its log.
const MAX_CHANGED_LEN: usize = 12 << 20;
const MAX_LOG_LEN: u64 = 48 << 20;
/// It also ends after so long without a commit, if its changed pages take more memory than `MAX_QUIET_LEN`.
const QUIET: Duration = Duration::from_secs(60);
const MAX_QUIET_LEN: usize = 256 << 10;
/// The pages of the generation before are dropped once both together take more memory than this.
const MAX_KEPT_LEN: usize = 16 << 20;
/// In a commit with more pages than this, most are new ones, and searching the old ones for their bytes would not pay.
const MAX_SEARCHED_LEN: usize = 256 << 10;
const RUN_MEMORY: usize = 4 << 20;

/// The newest generation of a database in WAL mode, as far as it has come.
#[derive(Clone)]
pub struct PagedGeneration {
    /// The length of a page.
    pub page_size: usize,
    /// How many pages the database has now.
    pub page_count: u32,
    /// How many it had at the generation's start, unless it has had fewer since.
    pub(super) image_count: Option<u32>,
    pub(super) changed: Overlay,
    /// The end of its log.
    pub end: Position,
    /// The number of the last commit.
    pub highest: CommitTs,
    /// Where that is in the WAL.
    pub place: WalPlace,
}

impl PagedGeneration {
    /// One that has no commits yet.
    pub fn new((page_size, page_count): (usize, u32), boundary: CommitTs) -> Self {
        let salt = Salt(mvcc_log_crypto::random_u64().unwrap_or(boundary.0));
        Self {
            page_size,
            page_count,
            image_count: Some(page_count),
            changed: Overlay::default(),
            end: Position::start(salt),
            highest: boundary,
            place: WalPlace::default(),
        }
    }

    /// A page that one of its commits has written.
    pub fn changed_page(&self, number: u32) -> io::Result<Option<Arc<[u8]>>> {
        self.changed.get(number)
    }
}

/// What the application is held before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WalPause {
    /// Writing a header with these salts, or one that cannot be seen.
    NewWal(Option<u64>),
    /// Emptying or removing the WAL.
    Cut,
    /// Syncing a commit.
    Sync,
    /// Nothing: the backup is about to end.
    None,
}

pub(crate) struct PageTailer {
    pub(super) commits: Commits,
    frames: Framer,
    pub(crate) backlog: Arc<Backlog>,
    committed_at: Instant,
}

/// Encodes commits as page frames.
struct Framer {
    generation: PagedGeneration,
    /// Pages of the generation before, which deltas can build on too.
    earlier: Overlay,
    /// The engine seals a page anew at each write, so no delta would be short, or fit the stored page.
    is_encrypted: bool,
    /// Set after a failure in the middle of a commit.
    is_spoiled: bool,
    has_left_mode: bool,
    /// How many generations have ended.
    generations: u64,
    buffers: Buffers,
}

/// Room that one commit leaves to the next.
#[derive(Default)]
struct Buffers {
    ops: Ops,
    delta: Vec<u8>,
    sources: delta::Sources,
}

impl PageTailer {
    pub(super) fn new(commits: Commits, generation: PagedGeneration, is_encrypted: bool) -> Self {
        let frames = Framer {
            generation,
            earlier: Overlay::default(),
            is_encrypted,
            is_spoiled: false,
            has_left_mode: false,
            generations: 0,
            buffers: Buffers::default(),
        };
        Self { commits, frames, backlog: Arc::default(), committed_at: Instant::now() }
    }

    /// `false` if there is nothing more for now.
    pub(crate) fn step(&mut self) -> Result<bool, HistoryError> {
        let (frames, mut out) = (&mut self.frames, Spool::sealed(RUN_MEMORY));
        let start = frames.generation.end;
        let has_more = self.commits.read(&mut |commit| frames.add(commit, &mut out));
        let PagedGeneration { end, highest, .. } = frames.generation;
        if end != start && !frames.is_spoiled {
            frames.generation.place = self.commits.place;
            self.committed_at = Instant::now();
            let bytes =
                out.finish().map_err(Spool::failed).inspect_err(|_| frames.is_spoiled = true)?;
            let seen_at = SystemTime::now();
            self.backlog.push(Message::Frames(FrameRun {
                header: LogHeader::new(Version::V2, end.salt),
                start,
                end,
                bytes,
                highest,
                seen_at,
                unwatched_since: self.backlog.unwatched_since(seen_at),
                is_beside_wal: false,
                unseen_checkpoint: None,
                wal: Some(self.commits.place),
            }));
        }
        if frames.has_left_mode {
            let cause = "the database has left WAL mode";
            return Err(HistoryError::gap(&self.commits.database, cause));
        }
        let (has_more, changed_len) = (has_more?, frames.generation.changed.byte_len());
        let is_quiet = self.committed_at.elapsed() > QUIET;
        if changed_len >= MAX_CHANGED_LEN
            || end.offset >= MAX_LOG_LEN
            || (is_quiet && changed_len > MAX_QUIET_LEN)
        {
            self.end_generation();
        }
        let Framer { generation, earlier, .. } = &self.frames;
        if is_quiet || generation.changed.byte_len() + earlier.byte_len() > MAX_KEPT_LEN {
            self.frames.earlier = Overlay::default();
        }
        Ok(has_more)
    }

    pub(crate) fn end_generation(&mut self) {
        let Framer { generation, earlier, generations, .. } = &mut self.frames;
        let size = (generation.page_size, generation.page_count);
        let next = PagedGeneration {
            place: generation.place,
            ..PagedGeneration::new(size, generation.highest)
        };
        let ended = std::mem::replace(generation, next).changed;
        let changes = ended.as_changes(size.0, size.1);
        self.backlog.tell_backup(Tailed::PagedGeneration(generation.clone(), changes));
        *earlier = ended;
        *generations += 1;
    }

    /// Reads all that there is while the application is held, and passes on where that leaves the WAL.
    pub(crate) fn look_while(&mut self, pause: WalPause) -> Result<(), HistoryError> {
        self.commits.is_held = matches!(pause, WalPause::NewWal(_) | WalPause::Cut);
        self.commits.takes_unpublished = pause == WalPause::Sync;
        self.commits.search_at = None;
        let outcome = self.read_all();
        (self.commits.is_held, self.commits.takes_unpublished) = (false, false);
        outcome?;
        if let WalPause::NewWal(salts) = pause {
            self.commits.expect(salts);
        }
        let place = self.commits.place;
        if pause != WalPause::Sync && place != self.frames.generation.place {
            self.frames.generation.place = place;
            self.backlog.tell_backup(Tailed::WalPlace(place));
        }
        Ok(())
    }

    fn read_all(&mut self) -> Result<(), HistoryError> {
        while self.step()? {}
        Ok(())
    }

    /// Passes on the pages from `first` on as they are at the start of a generation, which it begins for that if need be.
    /// It passes on none if the WAL begins anew meanwhile.
    pub(crate) fn pass_run(&mut self, first: u32) -> Result<(), HistoryError> {
        let counts = |tailer: &Self| (tailer.commits.restarts, tailer.frames.generations);
        let (before, mut run) =
            (counts(self), self.commits.read_run(first, self.frames.generation.page_size)?);
        // Any page that a checkpoint has changed under that read is among the changed ones after this.
        self.read_all()?;
        if counts(self) != before {
            return Ok(());
        }
        let PagedGeneration { changed, image_count, page_count, .. } = &self.frames.generation;
        let mut image_count = *image_count;
        for (number, page) in (first..=u32::MAX).zip(run.bytes.chunks_exact_mut(run.page_size)) {
            if let Some(newer) = changed.get(number).map_err(Spool::failed)? {
                page.copy_from_slice(&newer);
                image_count.take_if(|count| number <= *count);
            }
        }
        run.page_count = image_count.unwrap_or(*page_count);
        run.bytes.truncate(run.page_count.saturating_sub(first - 1) as usize * run.page_size);
        if image_count.is_none() {
            self.end_generation();
        }
        self.backlog.tell_backup(Tailed::Run(run));
        Ok(())
    }

    /// What the messages so far lead to, if that is known.
    pub(crate) fn generation(&self) -> Option<PagedGeneration> {
        (!self.frames.is_spoiled).then(|| self.frames.generation.clone())
    }

    pub(crate) fn stamp(&self) -> crate::FileStamp {
        self.commits.stamp
    }

    pub(crate) fn is_expecting(&self) -> bool {
        self.commits.is_expecting
    }

    pub(crate) fn allow_locks(&mut self, may_lock: bool) {
        self.commits.may_lock = may_lock;
    }

    pub(crate) fn rest(&mut self) {
        self.commits.rest();
        self.frames.buffers = Buffers::default();
    }
}

impl Framer {
    fn add(&mut self, commit: &Commit<'_>, out: &mut Spool) -> io::Result<()> {
        if !commit.is_long() {
            commit.for_each_page(|number, page| {
                self.has_left_mode |= number == 1 && !says_wal_mode(page);
                Ok(())
            })?;
        }
        if self.has_left_mode || commit.page_size != self.generation.page_size {
            self.has_left_mode = true;
            return Err(io::ErrorKind::Unsupported.into());
        }
        self.is_spoiled = true;
        let commit_ts = CommitTs(self.generation.highest.0 + 1);
        let is_resized = commit.page_count != self.generation.page_count;
        let ops = &mut self.buffers.ops;
        ops.bytes.clear();
        if is_resized {
            ops.push(PAGE_COUNT, Value::Integer(commit.page_count.into()));
        }
        let op_count = commit.pages.len() as u32 + u32::from(is_resized);
        let mut frame = FrameOut { out, end: self.generation.end };
        if commit.is_long() {
            // Its pages go whole, so that the frame's length is known before any is read.
            let (page, mut trial) = (vec![0; commit.page_size], Ops::default());
            let len_of = |&(number, _): &(u32, u64)| {
                trial.bytes.clear();
                trial.push_page(number, &page);
                trial.bytes.len() as u64
            };
            let pages_len: u64 = commit.pages.iter().map(len_of).sum();
            frame.begin(commit_ts, op_count, ops.bytes.len() as u64 + pages_len)?;
            commit.for_each_page(|number, page| {
                ops.push_page(number, page);
                frame.write(&ops.bytes)?;
                ops.bytes.clear();
                self.generation.changed.insert(number, page.into())
            })?;
        } else {
            self.add_pages(commit)?;
            frame.begin(commit_ts, op_count, self.buffers.ops.bytes.len() as u64)?;
        }
        frame.write(&self.buffers.ops.bytes)?;
        (self.generation.end, self.generation.highest) = (frame.finish()?, commit_ts);
        self.resize(commit.page_count)?;
        self.is_spoiled = false;
        Ok(())
    }

    /// Adds an op for each of a commit's pages. Those that have changed much are put together from old ones.
    fn add_pages(&mut self, commit: &Commit<'_>) -> io::Result<()> {
        let Self { generation, earlier, buffers: Buffers { ops, delta, sources }, .. } = self;
        let (changed, mut reshaped) = (&mut generation.changed, Vec::new());
        let is_small = commit.pages.len() * commit.page_size <= MAX_SEARCHED_LEN;
        let most_new = if is_small { commit.page_size / 8 } else { usize::MAX };
        commit.for_each_page(|number, page| {
            let old = match changed.get(number)? {
                _ if self.is_encrypted => None,
                None => earlier.get(number)?,
                old => old,
            };
            match old {
                Some(old) if delta::encode(&old, page, most_new, delta) => {
                    ops.push_page(number, delta);
                }
                old => {
                    old.into_iter().for_each(|old| sources.add(number, old));
                    reshaped.push(number);
                }
            }
            match changed.get_mut(number) {
                Some(kept) => kept.copy_from_slice(page),
                None => changed.insert(number, page.into())?,
            }
            Ok(())
        })?;
        commit.for_each_page(|number, page| {
            if reshaped.binary_search(&number).is_ok() {
                sources.encode(page, delta);
                ops.push_page(number, delta);
            }
            Ok(())
        })?;
        sources.clear();
        Ok(())
    }

    fn resize(&mut self, page_count: u32) -> io::Result<()> {
        let generation = &mut self.generation;
        if page_count < generation.page_count {
            generation.image_count = None;
            self.earlier.cut_to(page_count);
        }
        let earlier_count = std::mem::replace(&mut generation.page_count, page_count);
        generation.changed.resize(generation.page_size, earlier_count, page_count)
    }
}

/// The encoded ops of a page frame.
#[derive(Default)]
struct Ops {
    bytes: Vec<u8>,
    /// Room for one op's record.
    record: Vec<u8>,
}

impl Ops {
    fn push(&mut self, rowid: Rowid, value: Value<'_>) {
        self.record.clear();
        let record = Record::encode([value], &mut self.record);
        Op::new(PAGES, OpBody::UpsertRow { rowid, record }).encode(&mut self.bytes);
    }

    fn push_page(&mut self, number: u32, delta: &[u8]) {
        self.push(Rowid(number.into()), Value::Blob(delta));
    }
}

/// Writes one frame in parts.
struct FrameOut<'a> {
    out: &'a mut Spool,
    end: Position,
}

impl FrameOut<'_> {
    fn begin(&mut self, commit_ts: CommitTs, op_count: u32, payload_len: u64) -> io::Result<()> {
        let mut header = Vec::new();
        FrameHeader::plain(commit_ts, op_count, payload_len).encode(&mut header);
        self.write(&header)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.end.offset += bytes.len() as u64;
        self.end.checksum = checksum(self.end.checksum, bytes);
        self.out.write_all(bytes)
    }

    fn finish(self) -> io::Result<Position> {
        self.out.write_all(&Trailer { checksum: self.end.checksum }.encode())?;
        Ok(Position { offset: self.end.offset + Trailer::LEN as u64, ..self.end })
    }
}
