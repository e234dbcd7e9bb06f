//! The engine's writes to its three files, one system call at a time, so that a test decides what a reader sees.
//!
//! The order of the calls is that of Turso 0.8 under `strace`. SQLite makes the pages.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use mvcc_log_format::{CommitTs, LogHeader, Position, Salt, Version};
use mvcc_log_writer::{Commit, FrameEncoder};
use tempfile::TempDir;

use crate::synthetic::OnlyT;

/// Small pages make deep trees of few rows.
pub const PAGE_SIZE: usize = 512;
const WAL_HEADER_LEN: u64 = 32;

/// One call of the engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    /// Writes a frame, with the log's header if it is the first.
    Append,
    /// Begins a WAL.
    WalHeader,
    /// Cuts off what an earlier WAL has left behind the new header.
    TrimWal,
    /// Writes pages and their commit to the WAL.
    WalCommit,
    /// Copies some of them to the database file.
    Copy,
    /// Cuts the log to nothing.
    CutLog,
    /// Cuts the WAL to nothing.
    CutWal,
    /// One of those two cuts, which fails.
    FailedCut,
}

/// How a checkpoint goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checkpoint {
    /// Both cuts are made.
    Whole,
    /// The process dies after the WAL's commit. The next one copies the WAL and cuts it, and goes on in the same log.
    Crashed,
    /// Neither cut is made.
    FailedLogCut,
    /// Only the log is cut.
    FailedWalCut,
    /// So many commits come between its picture of the database and its own commit. With any, the log stays uncut.
    Passive(usize),
}

/// A commit in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Logged {
    /// Its timestamp.
    pub commit_ts: u64,
    /// The boundary of the checkpoint whose table ids it uses.
    pub ids_of: u64,
}

#[derive(Clone)]
struct Step {
    call: Call,
    writes: Writes,
}

/// What the engine is going to do, worked out beforehand.
pub struct Script {
    /// Each boundary with the whole database, after each commit to the WAL. The first is there from the start.
    pub images: Vec<(u64, Vec<u8>)>,
    /// Every commit, in order.
    pub commits: Vec<Logged>,
    steps: Vec<Step>,
    sqlite: rusqlite::Connection,
    scratch: TempDir,
    /// The end of the log after the last commit, unless that is cut.
    pub log_end: Option<Position>,
    /// The highest commit timestamp before the first of `commits`.
    recovered: u64,
    /// Each log's salt is this much above its first commit's timestamp.
    salts_from: u64,
    /// The next WAL's counter and first salt.
    next_wal: [u32; 2],
    has_wal: bool,
}

impl Script {
    /// Starts at boundary 0, with an empty log and the database that `sql` makes. Page 2 holds the boundary.
    pub fn new(sql: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let sqlite = rusqlite::Connection::open(scratch.path().join("pages")).unwrap();
        let setup = format!(
            "PRAGMA page_size = {PAGE_SIZE}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
             CREATE TABLE __turso_internal_mvcc_meta(k TEXT, v INTEGER NOT NULL);
             INSERT INTO __turso_internal_mvcc_meta VALUES('persistent_tx_ts_max', 0); {sql}"
        );
        sqlite.execute_batch(&setup).unwrap();
        let mut script = Self {
            images: Vec::new(),
            commits: Vec::new(),
            steps: Vec::new(),
            sqlite,
            scratch,
            log_end: None,
            recovered: 0,
            salts_from: 0,
            next_wal: [0, 7],
            has_wal: false,
        };
        script.images.push(script.picture());
        script
    }

    /// Goes on from a database at rest, as a new process would. `logged` is the effect of the commits in its log.
    pub fn recovering(db: &Path, boundary: u64, logged: &str, salts_from: u64) -> Self {
        let (mut script, image) = (Self::new(""), fs::read(db).unwrap());
        let pages = script.scratch.path().join("pages");
        fs::write(&pages, [&image[..18], &[1, 1], &image[20..]].concat()).unwrap();
        script.sqlite = rusqlite::Connection::open(pages).unwrap();
        script
            .sqlite
            .execute_batch(&format!(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {logged}"
            ))
            .unwrap();
        (script.images, script.recovered, script.salts_from) =
            (vec![(boundary, image)], boundary, salts_from);
        script.next_wal = [0, salts_from as u32];
        script
    }

    /// Says where the recovered log ends, and its highest commit timestamp.
    pub fn after(mut self, end: Option<Position>, highest: u64) -> Self {
        (self.log_end, self.recovered) = (end, highest);
        self
    }

    /// The highest commit timestamp so far.
    pub fn highest(&self) -> u64 {
        self.recovered + self.commits.len() as u64
    }

    /// A commit that the next checkpoint shows as the effect of `sql`. Its frame has the ops that `fill` gives it.
    pub fn commit(&mut self, sql: &str, fill: impl FnOnce(&mut Commit)) -> &mut Self {
        self.sqlite.execute_batch(sql).unwrap();
        let commit_ts = self.highest() + 1;
        let mut commit = Commit::plain(CommitTs(commit_ts));
        fill(&mut commit);
        let at = self.log_end.unwrap_or(Position::start(Salt(self.salts_from + commit_ts)));
        let (offset, mut bytes) = match self.log_end {
            Some(end) => (end.offset, Vec::new()),
            None => (0, LogHeader::new(Version::V2, at.salt).encode().to_vec()),
        };
        let mut encoder = FrameEncoder::new(None);
        let frame = encoder.encode(&commit, &OnlyT, at).unwrap();
        bytes.extend_from_slice(frame.bytes);
        self.log_end = Some(frame.end);
        self.commits.push(Logged { commit_ts, ids_of: self.boundary() });
        self.push(Call::Append, vec![(offset, bytes)])
    }

    /// A checkpoint. With no commit above the boundary it only cuts.
    pub fn checkpoint(&mut self, how: Checkpoint) -> &mut Self {
        self.checkpoint_beside(how, |script| _ = script.commit("", |_| {}))
    }

    /// A checkpoint, where `commit` makes each of the commits that come during a passive one.
    pub fn checkpoint_beside(
        &mut self,
        how: Checkpoint,
        mut commit: impl FnMut(&mut Self),
    ) -> &mut Self {
        if self.highest() == self.boundary() {
            self.next_wal = self.next_wal.map(|word| word + 1);
            return self.cut(Call::CutLog).cut(Call::CutWal);
        }
        let picture = self.picture();
        if let Checkpoint::Passive(count) = how {
            (0..count).for_each(|_| commit(self));
        }
        self.write_through_wal(picture, false);
        match how {
            Checkpoint::Whole => self.cut(Call::CutLog).cut(Call::CutWal),
            Checkpoint::Crashed => self.restart(),
            Checkpoint::FailedLogCut => self.cut(Call::FailedCut),
            Checkpoint::FailedWalCut => self.cut(Call::CutLog).cut(Call::FailedCut),
            Checkpoint::Passive(0) => self.cut(Call::CutLog),
            Checkpoint::Passive(_) => self,
        }
    }

    /// Moves pages and keeps the boundary. The engine allows that only with an empty log, so this checkpoints first.
    pub fn vacuum(&mut self) -> &mut Self {
        self.write_unlogged("VACUUM")
    }

    /// Changes the database with no frame, as a write outside MVCC mode does.
    pub fn write_unlogged(&mut self, sql: &str) -> &mut Self {
        if self.log_end.is_some() {
            self.checkpoint(Checkpoint::Whole);
        }
        self.sqlite.execute_batch(sql).unwrap();
        self.write_through_wal(self.picture(), sql == "VACUUM");
        self.cut(Call::CutWal)
    }

    /// A new process, whose WALs do not count on from the last one's.
    pub fn restart(&mut self) -> &mut Self {
        self.next_wal = [0, self.next_wal[1] + 1000];
        self.cut(Call::CutWal)
    }

    /// The files as they are before the first call.
    pub fn start(&self) -> Simulation {
        let folder = tempfile::tempdir().unwrap();
        let db = folder.path().join("app.db");
        let files =
            ["db", "db-log", "db-wal"].map(|part| File::create(db.with_extension(part)).unwrap());
        (&files[0]).write_all(&self.images[0].1).unwrap();
        files.iter().for_each(|file| file.set_modified(SystemTime::UNIX_EPOCH).unwrap());
        Simulation {
            db,
            calls_per_tick: 1,
            files,
            steps: self.steps.iter().cloned().collect(),
            made: 0,
            _folder: Some(folder),
        }
    }

    /// The boundary of the last checkpoint.
    pub fn boundary(&self) -> u64 {
        self.images.last().unwrap().0
    }

    fn picture(&self) -> (u64, Vec<u8>) {
        let boundary = self.highest();
        self.sqlite.execute("UPDATE __turso_internal_mvcc_meta SET v = ?", [boundary]).unwrap();
        let mut bytes = fs::read(self.scratch.path().join("pages")).unwrap();
        bytes[18..20].fill(255);
        // Turso does not count changes in the header.
        [24, 92].into_iter().for_each(|at| bytes[at..at + 4].fill(0));
        (boundary, bytes)
    }

    fn write_through_wal(&mut self, picture: (u64, Vec<u8>), with_every_page: bool) {
        let (before, after) = (&self.images.last().unwrap().1, &picture.1);
        let changed = changed_pages(if with_every_page { &[] } else { before }, after);
        let mut wal = wal_bytes(self.next_wal, &[(&changed, after.len())]);
        let frames = wal.split_off(WAL_HEADER_LEN as usize);
        self.next_wal = self.next_wal.map(|word| word + 1);
        self.images.push(picture);
        self.push(Call::WalHeader, vec![(0, wal)]);
        if std::mem::replace(&mut self.has_wal, true) {
            self.push(Call::TrimWal, Vec::new());
        }
        self.push(Call::WalCommit, vec![(WAL_HEADER_LEN, frames)]);
        for half in changed.chunks(changed.len().div_ceil(2)) {
            self.push(Call::Copy, half.to_vec());
        }
    }

    fn cut(&mut self, call: Call) -> &mut Self {
        self.log_end.take_if(|_| call == Call::CutLog);
        self.has_wal &= call != Call::CutWal;
        self.push(call, Vec::new())
    }

    fn push(&mut self, call: Call, writes: Writes) -> &mut Self {
        self.steps.push(Step { call, writes });
        self
    }
}

/// Offsets and bytes.
type Writes = Vec<(u64, Vec<u8>)>;

fn changed_pages(before: &[u8], after: &[u8]) -> Writes {
    let pages = (0..).step_by(PAGE_SIZE).zip(after.chunks(PAGE_SIZE));
    let changed = pages.filter(|&(at, page)| before.get(at..at + PAGE_SIZE) != Some(page));
    changed.map(|(at, page)| (at as u64, page.to_vec())).collect()
}

/// A WAL with one commit of every page for each of these databases.
pub fn wal_of_commits(databases: &[&[u8]]) -> Vec<u8> {
    let pages: Vec<_> = databases.iter().map(|database| changed_pages(&[], database)).collect();
    wal_bytes([0, 0], &Vec::from_iter(pages.iter().map(|pages| (pages, pages.len() * PAGE_SIZE))))
}

/// Each commit is its pages and the database's length after it.
fn wal_bytes([counter, salt]: [u32; 2], commits: &[(&Writes, usize)]) -> Vec<u8> {
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_be_bytes()).collect::<Vec<_>>();
    let mut sums = [0u32; 2];
    let mut add = |bytes: &[u8]| {
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            sums[index % 2] = sums[0].wrapping_add(sums[1]).wrapping_add(u32::from_le_bytes(*word));
        }
        words(&sums)
    };
    let mut wal = words(&[0x377f_0682, 3_007_000, PAGE_SIZE as u32, counter, salt, 0]);
    wal.extend(add(&wal));
    for &(pages, length) in commits {
        for (index, (offset, page)) in (1..).zip(pages) {
            let page_count = if index == pages.len() { length / PAGE_SIZE } else { 0 };
            let header =
                words(&[*offset as u32 / PAGE_SIZE as u32 + 1, page_count as u32, salt, 0]);
            add(&header[..8]);
            wal.extend([&header[..], &add(page), page].concat());
        }
    }
    wal
}

/// A [`Script`] at work on real files.
pub struct Simulation {
    /// The database file.
    pub db: PathBuf,
    /// So many calls in a row get the same file time, as under a coarse clock.
    pub calls_per_tick: u64,
    /// The database, the log and the WAL.
    files: [File; 3],
    steps: VecDeque<Step>,
    made: u64,
    _folder: Option<TempDir>,
}

impl Simulation {
    /// Works on files that are there, and gives them times after this many seconds. It has no calls until it takes some.
    pub fn on(db: &Path, seconds: u64) -> Self {
        let open = |part| {
            File::options().write(true).create(true).truncate(false).open(db.with_extension(part))
        };
        let files = ["db", "db-log", "db-wal"].map(|part| open(part).unwrap());
        Self {
            db: db.into(),
            calls_per_tick: 1,
            files,
            steps: VecDeque::new(),
            made: seconds,
            _folder: None,
        }
    }

    /// Takes over the calls that the script has so far.
    pub fn take_calls(&mut self, script: &mut Script) {
        self.steps.extend(script.steps.drain(..));
    }

    /// The call that comes next.
    pub fn next_call(&self) -> Option<Call> {
        self.steps.front().map(|step| step.call)
    }

    /// Makes so many calls, or all that are left.
    pub fn advance(&mut self, calls: usize) {
        for Step { call, writes } in self.steps.drain(..calls.min(self.steps.len())) {
            let [db, log, wal] = &self.files;
            let (mut file, new_len) = match call {
                Call::Append => (log, None),
                Call::WalHeader | Call::WalCommit => (wal, None),
                Call::Copy => (db, None),
                Call::TrimWal => (wal, Some(WAL_HEADER_LEN)),
                Call::CutLog => (log, Some(0)),
                Call::CutWal => (wal, Some(0)),
                Call::FailedCut => continue,
            };
            new_len.inspect(|&len| file.set_len(len).unwrap());
            for (offset, bytes) in writes {
                file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(&bytes)).unwrap();
            }
            self.made += 1;
            let time = Duration::from_secs(1 + self.made / self.calls_per_tick);
            file.set_modified(SystemTime::UNIX_EPOCH + time).unwrap();
        }
    }

    /// Makes all calls up to and including the next one of this kind.
    #[track_caller]
    pub fn advance_through(&mut self, call: Call) {
        self.advance(
            1 + self.steps.iter().position(|step| step.call == call).expect("such a call"),
        );
    }

    /// Makes all the calls that are left.
    pub fn finish(&mut self) {
        self.advance(usize::MAX);
    }
}

/// How many bytes this thread has read from files so far.
#[cfg(target_os = "linux")]
pub fn bytes_read() -> u64 {
    let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
    counters.split_whitespace().nth(1).unwrap().parse().unwrap()
}
