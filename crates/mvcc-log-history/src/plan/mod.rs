//! Works out where in a source's history a stream starts, and what follows each generation.

mod archived;
mod copier;
mod feed;
mod late;
mod live;
mod onward;
mod past;
mod place;
mod wal_mode;

use std::cmp::Ordering;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvcc_log_format::{CommitTs, Position as LogPosition};
use mvcc_log_reader::{Frames, Input, ReadAt, ReadError, ReaderOptions};

use self::feed::Supply;
pub use self::feed::{Feed, Turn};
pub use self::late::LateFingerprint;
pub use self::past::Past;
use crate::{
    Base, BaseTypes, DatabaseImage, ErrorKind, HistoryError, HistoryOptions, Position, Remedy,
    SchemaEntry, Source, SourceKind, Start,
};

/// Something about a source's files that a person should hear of.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Warning {
    /// The database has no log beside it, which is read as an empty one.
    #[error(
        "there is no log beside the database, so any commits since its last checkpoint are missing"
    )]
    LogMissing,
    /// A checkpoint has cut the log and not the WAL. If it was killed there, stock Turso refuses to open the files.
    #[error(
        "a checkpoint has cut the log but not the WAL. That is normal for a moment while the application runs. If it \
         was killed there, no row is lost, but stock Turso refuses to open the database (\"WAL has committed frames \
         but logical log header is missing\"). Do not remove the -wal file, which may have the only copy of \
         some rows. With nothing running, back the database up, and restore that backup over it"
    )]
    WalWithoutLog,
    /// A survey has gone on across a break in an archive.
    #[error(
        "the archive has a break after commit {after}, and goes on from the state at commit {resumes_at}"
    )]
    Break {
        /// The last commit before it.
        after: CommitTs,
        /// The boundary after it.
        resumes_at: CommitTs,
    },
    /// There are no file events, so the files are polled.
    #[error(
        "{cause}, so the files are polled instead. That takes more processor time, and misses checkpoints that are \
         over within a few milliseconds, each of which is a gap"
    )]
    Polling {
        /// Why, and which limit to raise.
        cause: String,
    },
}

/// One stretch of log, read under one schema.
pub struct Generation {
    /// The log, for messages.
    pub path: PathBuf,
    /// The log's bytes.
    pub input: Input<'static>,
    /// How many there are for now.
    pub len: u64,
    /// What opens its frames.
    pub reader_options: ReaderOptions,
    /// The schema before its first frame; `None` for a log by itself.
    pub schema: Option<Arc<[SchemaEntry]>>,
    /// The types before its first frame.
    pub types: BaseTypes,
    /// The position before the first frame. Frames up to its boundary are in the database file already.
    pub start: Position,
    /// See [`Base::is_in_wal`].
    pub is_in_wal: bool,
    /// The base for the frames above its boundary, when a checkpoint has left the log uncut.
    pub later_base: Option<Base>,
    /// Whether its rows are worked out from pages. Each delete then has its key, and a table with no rowids has no rows.
    pub is_made: bool,
    /// What comes after the input ends.
    pub feed: Feed,
    /// What a person should hear of.
    pub warnings: Vec<Warning>,
}

impl Generation {
    /// An empty log of which nothing else is known.
    fn bare(path: &Path, reader_options: &ReaderOptions) -> Self {
        Self {
            path: path.to_owned(),
            input: Input::slice(&[]),
            len: 0,
            reader_options: reader_options.clone(),
            schema: None,
            types: BaseTypes::Known(Arc::default()),
            start: bare_start(None),
            is_in_wal: false,
            later_base: None,
            is_made: false,
            feed: Feed(Supply::Nothing),
            warnings: Vec::new(),
        }
    }
}

/// A database's contents at one boundary, which nothing changes any more.
#[derive(Clone)]
pub struct Snapshot {
    /// The pages.
    pub image: DatabaseImage,
    /// The schema and the boundary.
    pub base: Base,
    /// Whether it has every page, or only those of the schema and the chosen tables.
    pub is_whole: bool,
    /// What the position before the log still lacks, if the pages are read in place and the log is empty.
    pub late: Option<Arc<LateFingerprint>>,
}

/// How to begin reading.
pub struct Plan {
    /// The first generation.
    pub generation: Generation,
    /// The contents that it starts from, if a snapshot was asked for.
    pub snapshot: Option<Snapshot>,
    /// A position within the generation, up to which frames are passed over.
    pub resume: Option<Position>,
    /// What the generation builds on, if that was asked for.
    pub past: Option<Past>,
}

impl From<Generation> for Plan {
    fn from(generation: Generation) -> Self {
        Self { generation, snapshot: None, resume: None, past: None }
    }
}

/// A source's generations, in order.
#[derive(Debug, Clone)]
pub struct History {
    /// Where they are.
    pub source: Source,
    /// How they are read.
    pub options: HistoryOptions,
}

impl History {
    /// Finds `start`. When following, a thread begins to watch the source's files.
    pub fn plan(&self, start: Start) -> Result<Plan, HistoryError> {
        let mut plan = match (&self.source.archive, self.source.kind()) {
            (None, _) if matches!(start, Start::Since(_)) => {
                Err(self.unsupported("a log has no times", "give an archive"))
            }
            (Some(archive), _) => self.plan_with_archive(archive, start),
            (None, SourceKind::Database) if crate::wal_mode::is_in_wal_mode(self.source.path()) => {
                self.plan_wal_database(start)
            }
            (None, SourceKind::Database) => self.plan_live(start),
            (None, _) => self.plan_bare(start),
        }?;
        if let Some(snapshot) = &plan.snapshot {
            plan.generation.types = BaseTypes::Known(snapshot.base.types.clone());
        }
        Ok(plan)
    }

    /// Refuses an `until` that reading on from `from` in this log would not meet, before anything is passed on.
    fn check_until_in(
        &self,
        path: &Path,
        log: Arc<dyn ReadAt>,
        from: &Position,
    ) -> Result<(), HistoryError> {
        let has_arrived = |until: &Position| from.stands_at(until, self.options.single_writer);
        let Some(until) = self.options.until.filter(|until| !has_arrived(until)) else {
            return Ok(());
        };
        let is_behind = until.order(from) == Some(Ordering::Less);
        let at = until.log.filter(|_| !is_behind).ok_or_else(|| self.until_is_behind())?;
        match Frames::new(Input::file(log), self.options.reader.limits).resume(at) {
            Err(ReadError::OtherGeneration) => Err(self.until_is_behind()),
            resumed => resumed.map_err(HistoryError::reading(path)),
        }
    }

    fn unsupported(&self, cause: &str, remedy: impl Into<Remedy>) -> HistoryError {
        HistoryError::unsupported(self.source.path(), cause, remedy)
    }

    fn gap(&self, cause: impl std::fmt::Display) -> HistoryError {
        HistoryError::gap(self.source.path(), cause)
    }

    fn until_is_behind(&self) -> HistoryError {
        let cause = "the position to stop at is not ahead in this source's history";
        let remedy =
            "to go back, restore into a new target from an archive that holds the position";
        HistoryError::new(ErrorKind::Diverged, self.source.path(), cause, remedy)
    }

    /// The position after the last frame that `log` has now; `None` if it has none above the boundary.
    fn end_of(
        &self,
        path: &Path,
        log: Arc<dyn ReadAt>,
        start: Position,
    ) -> Result<Option<Position>, HistoryError> {
        let (mut frames, mut end) =
            (Frames::new(Input::file(log), self.options.reader.limits), start);
        while let Some(frame) = frames.next_frame().map_err(HistoryError::reading(path))? {
            if Some(frame.header.commit_ts) > start.boundary {
                end.advance(frame.end, frame.header.commit_ts);
            }
        }
        Ok((end != start).then_some(end))
    }
}

/// The position before the first frame of a log by itself.
fn bare_start(log: Option<LogPosition>) -> Position {
    Position { log, boundary: None, highest: CommitTs(0), fingerprint: None, mark: None }
}
