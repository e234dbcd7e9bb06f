//! Turns a live database's commits into page frames for a backup, and ends a generation when one has enough.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_format::{
    CommitTs, FrameHeader, LogHeader, Op, OpBody, Position, Record, Rowid, Salt, TableId, Trailer,
    Value, Version, checksum,
};

use super::commits::{Commit, Commits};
use super::pages::{Overlay, StoredPages};
use super::{WalPlace, delta, says_wal_mode};
use crate::live::{Backlog, Message};
use crate::spool::Spool;
use crate::{FrameRun, HistoryError};

/// The table of a page frame's ops. Each has a page's number for its rowid, and that page's delta as its one value.
pub(super) const PAGES: TableId = TableId::new(-2).unwrap();
/// The rowid of the op that gives the database's size in pages, if that has changed.
pub(super) const PAGE_COUNT: Rowid = Rowid(0);

/// A generation ends with so many changed pages, or so long a log. A reader has to hold the first, and read the second.
const MAX_CHANGED_LEN: usize = 12 << 20;
const MAX_LOG_LEN: u64 = 48 << 20;
/// It also ends if nothing is committed for a while, unless it takes so little memory.
const QUIET: (Duration, usize) = (Duration::from_secs(60), 256 << 10);
/// The pages of the generation before are dropped once both together take more memory than this.
const MAX_KEPT_LEN: usize = 16 << 20;
/// In a commit with more pages than this, most are new ones, and searching the old ones for their bytes would not pay.
const MAX_SEARCHED_LEN: usize = 256 << 10;
const RUN_MEMORY: usize = 4 << 20;
/// A look may be so much later than planned, and still count as watching.
const LATENESS: Duration = Duration::from_secs(2);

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
        let (end, changed, place) =
            (Position::start(salt), Overlay::default(), WalPlace::default());
        Self {
            page_size,
            page_count,
            image_count: Some(page_count),
            changed,
            end,
            highest: boundary,
            place,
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
    pub(crate) pace: Duration,
    pub(crate) read_all_at: Option<SystemTime>,
    committed_at: Instant,
}

struct Framer {
    generation: PagedGeneration,
    /// Pages of the generation before, which deltas can build on too.
    earlier: Overlay,
    /// The engine seals a page anew at each write, so no delta would be short, or fit the stored page.
    is_encrypted: bool,
    /// Set after a failure in the middle of a commit.
    is_spoiled: bool,
    has_left_mode: bool,
    generations: u64,
    ops: Vec<u8>,
    record: Vec<u8>,
    delta: Vec<u8>,
    sources: delta::Sources,
}

impl PageTailer {
    pub(super) fn new(commits: Commits, generation: PagedGeneration, is_encrypted: bool) -> Self {
        let (earlier, is_spoiled, has_left_mode, generations, ops, record, delta, sources) =
            Default::default();
        let frames = Framer {
            generation,
            earlier,
            is_encrypted,
            is_spoiled,
            has_left_mode,
            generations,
            ops,
            record,
            delta,
            sources,
        };
        Self {
            commits,
            frames,
            backlog: Arc::default(),
            pace: Duration::MAX,
            read_all_at: None,
            committed_at: Instant::now(),
        }
    }

    /// `false` if there is nothing more for now.
    pub(crate) fn step(&mut self) -> Result<bool, HistoryError> {
        let (frames, mut out) = (&mut self.frames, Spool::sealed(RUN_MEMORY));
        let start = frames.generation.end;
        let has_more = self.commits.read(&mut |commit| frames.add(commit, &mut out));
        let PagedGeneration { end, highest, .. } = frames.generation;
        if end != start && !frames.is_spoiled {
            let is_late = |at: &SystemTime| {
                at.elapsed().is_ok_and(|since| since > self.pace.saturating_add(LATENESS))
            };
            frames.generation.place = self.commits.place;
            self.committed_at = Instant::now();
            self.backlog.push(Message::Frames(FrameRun {
                header: LogHeader::new(Version::V2, end.salt),
                start,
                end,
                bytes: out
                    .finish()
                    .map_err(Spool::failed)
                    .inspect_err(|_| frames.is_spoiled = true)?,
                highest,
                seen_at: SystemTime::now(),
                unwatched_since: self.read_all_at.filter(is_late),
                is_beside_wal: false,
                unseen_checkpoint: None,
                wal: Some(self.commits.place),
            }));
        }
        if frames.has_left_mode {
            return Err(HistoryError::gap(
                &self.commits.database,
                "the database has left WAL mode",
            ));
        }
        let (has_more, changed_len) = (has_more?, frames.generation.changed.byte_len());
        let is_quiet = self.committed_at.elapsed() > QUIET.0;
        if changed_len >= MAX_CHANGED_LEN
            || end.offset >= MAX_LOG_LEN
            || (is_quiet && changed_len > QUIET.1)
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
        self.backlog
            .push(Message::PagedGeneration(generation.clone(), ended.as_changes(size.0, size.1)));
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
        if pause != WalPause::Sync
            && std::mem::replace(&mut self.frames.generation.place, self.commits.place)
                != self.commits.place
        {
            self.backlog.push(Message::WalPlace(self.commits.place));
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
        self.backlog.push(Message::Run(run));
        Ok(())
    }

    /// Passes on the one page that the database had at the generation's start.
    pub(super) fn pass_only_page(&self, bytes: Vec<u8>) {
        self.backlog.push(Message::Run(StoredPages {
            first: 1,
            page_size: bytes.len(),
            page_count: 1,
            bytes,
        }));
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
        let Framer { ops, record, delta, sources, .. } = &mut self.frames;
        (*ops, *record, *delta, *sources) = Default::default();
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
        let (commit_ts, earlier_count) =
            (CommitTs(self.generation.highest.0 + 1), self.generation.page_count);
        self.ops.clear();
        if commit.page_count != earlier_count {
            push_op(
                PAGE_COUNT,
                Value::Integer(commit.page_count.into()),
                (&mut self.record, &mut self.ops),
            );
        }
        let op_count = commit.pages.len() as u32 + u32::from(commit.page_count != earlier_count);
        let mut frame = FrameOut { out, end: self.generation.end };
        if commit.is_long() {
            // Its pages go whole, so that the frame's length is known before any is read.
            let (page, mut op) = (vec![0; commit.page_size], Vec::new());
            let mut len_of = |&(number, _): &(u32, u64)| {
                op.clear();
                push_op(Rowid(number.into()), Value::Blob(&page), (&mut self.record, &mut op));
                op.len() as u64
            };
            frame.begin(
                commit_ts,
                op_count,
                self.ops.len() as u64 + commit.pages.iter().map(&mut len_of).sum::<u64>(),
            )?;
            commit.for_each_page(|number, page| {
                push_op(Rowid(number.into()), Value::Blob(page), (&mut self.record, &mut self.ops));
                frame.write(&self.ops)?;
                self.ops.clear();
                self.generation.changed.insert(number, page.into())
            })?;
        } else {
            self.add_pages(commit)?;
            frame.begin(commit_ts, op_count, self.ops.len() as u64)?;
        }
        frame.write(&self.ops)?;
        (self.generation.end, self.generation.highest) = (frame.finish()?, commit_ts);
        self.resize(commit.page_count)?;
        self.is_spoiled = false;
        Ok(())
    }

    /// Adds an op for each of a commit's pages. Those that have changed much are put together from old ones.
    fn add_pages(&mut self, commit: &Commit<'_>) -> io::Result<()> {
        let Self { generation, earlier, sources, record, ops, delta, .. } = self;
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
                    push_op(Rowid(number.into()), Value::Blob(delta), (record, ops));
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
                push_op(Rowid(number.into()), Value::Blob(delta), (record, ops));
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
        generation.changed.resize(
            generation.page_size,
            std::mem::replace(&mut generation.page_count, page_count),
            page_count,
        )
    }
}

fn push_op(rowid: Rowid, value: Value<'_>, (record, ops): (&mut Vec<u8>, &mut Vec<u8>)) {
    record.clear();
    Op::new(PAGES, OpBody::UpsertRow { rowid, record: Record::encode([value], record) })
        .encode(ops);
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
        (self.end.offset, self.end.checksum) =
            (self.end.offset + bytes.len() as u64, checksum(self.end.checksum, bytes));
        self.out.write_all(bytes)
    }

    fn finish(self) -> io::Result<Position> {
        self.out.write_all(&Trailer { checksum: self.end.checksum }.encode())?;
        Ok(Position { offset: self.end.offset + Trailer::LEN as u64, ..self.end })
    }
}
