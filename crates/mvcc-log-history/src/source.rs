use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use mvcc_log_crypto::Key;
use mvcc_log_format::LogHeader;
use mvcc_log_reader::Input;
use mvcc_log_store::Location;

use crate::archive::Archive;
use crate::database::{LiveDatabase, looks_like_database};
use crate::{HistoryError, HistoryOptions, lock};

/// What a [`Source`] turned out to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SourceKind {
    /// A database file, with the log beside it.
    Database,
    /// A log file, read by itself.
    Log,
    /// A log on a stream, which can be read once.
    Pipe,
    /// An archive, in a folder or at a URL.
    Archive,
}

type Pipe = Arc<Mutex<Option<Box<dyn Read + Send>>>>;

/// Where changes come from. Its files are never written or locked.
///
/// Do not open a database from the process that runs its engine: POSIX drops the engine's lock on a file when the
/// process closes any descriptor of it.
#[derive(Clone)]
pub struct Source {
    kind: SourceKind,
    path: PathBuf,
    pipe: Pipe,
    pub(crate) archive: Option<Archive>,
    archive_key: Option<Key>,
    /// Set when it is joined with an archive, which in WAL mode has all the history that there is.
    is_in_wal_mode: bool,
}

impl Source {
    /// Looks at what `path` is. Its contents decide, not its name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, HistoryError> {
        Self::open_with_key(path, None)
    }

    /// Like [`open`](Self::open), with the key of a sealed archive, which is this source or is joined with it later.
    pub fn open_with_key(
        path: impl AsRef<Path>,
        archive_key: Option<&Key>,
    ) -> Result<Self, HistoryError> {
        let path = path.as_ref();
        let failed = HistoryError::io(path);
        if Location::is_url(path) || path.metadata().map_err(&failed)?.is_dir() {
            let archive = Archive::open_trusting(path, archive_key, true)?;
            return Ok(Self { path: path.to_owned(), ..Self::of_archive(archive) });
        }
        let file = File::open(path).map_err(&failed)?;
        if !file.metadata().map_err(&failed)?.is_file() {
            return Ok(Self::pipe(file, path));
        }
        let mut start = Vec::new();
        file.take(24).read_to_end(&mut start).map_err(&failed)?;
        // A `.db` file with a log beside it is a database, whatever has become of its header.
        let has_log = path.extension().is_some_and(|extension| extension == "db")
            && path.with_extension("db-log").is_file();
        if (looks_like_database(&start) || has_log) && !start.starts_with(&LogHeader::MAGIC) {
            let archive_key = archive_key.cloned();
            return Ok(Self { archive_key, ..Self::new(SourceKind::Database, path) });
        }
        Ok(Self::new(SourceKind::Log, path))
    }

    fn new(kind: SourceKind, path: &Path) -> Self {
        Self {
            kind,
            path: path.to_owned(),
            pipe: Pipe::default(),
            archive: None,
            archive_key: None,
            is_in_wal_mode: false,
        }
    }

    /// An archive that is open already.
    #[doc(hidden)]
    pub fn of_archive(archive: Archive) -> Self {
        let source = Self::new(SourceKind::Archive, archive.path());
        Self { archive: Some(archive), ..source }
    }

    /// A log on a stream, under a name for messages.
    pub fn pipe(stream: impl Read + Send + 'static, name: impl Into<PathBuf>) -> Self {
        let pipe = Arc::new(Mutex::new(Some(Box::new(stream) as Box<dyn Read + Send>)));
        Self { pipe, ..Self::new(SourceKind::Pipe, &name.into()) }
    }

    /// Joins a database with its archive, so that history goes back beyond the live log.
    pub fn with_archive(self, folder: impl AsRef<Path>) -> Result<Self, HistoryError> {
        if self.kind != SourceKind::Database {
            let cause = "only a database file can be joined with an archive";
            let remedy = "give the database, or the archive alone";
            return Err(HistoryError::unsupported(&self.path, cause, remedy));
        }
        let archive = Archive::open_trusting(folder.as_ref(), self.archive_key.as_ref(), true)?;

        let is_in_wal_mode = crate::wal_mode::is_in_wal_mode(&self.path);
        Ok(Self { is_in_wal_mode, archive: Some(archive), ..self })
    }

    /// What it is.
    pub fn kind(&self) -> SourceKind {
        self.kind
    }

    /// Whether history goes on from its archive into a live log.
    pub(crate) fn has_live_log(&self) -> bool {
        self.kind == SourceKind::Database && !self.is_in_wal_mode
    }

    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The archive that it is, or is joined with.
    #[doc(hidden)]
    pub fn archive(&self) -> Option<&Archive> {
        self.archive.as_ref()
    }

    /// Whether its archive is sealed, so that its rows have to stay out of temporary files.
    pub fn is_sealed(&self) -> bool {
        self.archive.as_ref().is_some_and(|archive| archive.store().is_sealed())
    }

    /// Whether it holds the database's contents too, and not only changes.
    pub fn has_snapshot(&self) -> bool {
        matches!(self.kind, SourceKind::Database | SourceKind::Archive)
    }

    /// Whether writing to `path` would change this source, under any name and even if it does not exist yet.
    pub fn owns(&self, path: &Path) -> bool {
        let mut owned = vec![self.path.clone()];
        if let (SourceKind::Database, Ok(database)) =
            (self.kind, LiveDatabase::new(&self.path, &HistoryOptions::default()))
        {
            owned.extend(database.wal_paths.into_iter().chain([database.log_path]));
        }
        let Some(target) = resolved(path) else { return false };
        let folder = self.archive.as_ref().and_then(|archive| resolved(archive.path()));
        let is_target =
            |own: &PathBuf| resolved(own).as_ref() == Some(&target) || is_same_file(own, path);
        folder.is_some_and(|folder| target.starts_with(folder)) || owned.iter().any(is_target)
    }

    /// The source's logs in order, each with its path, for reading frames with no regard to their meaning.
    pub fn logs(
        &self,
    ) -> Result<impl Iterator<Item = Result<(PathBuf, Input<'static>), HistoryError>>, HistoryError>
    {
        let archived = self.archive.as_ref().map(Archive::logs).transpose()?;
        let own = match self.kind {
            SourceKind::Database => {
                Some(LiveDatabase::new(&self.path, &HistoryOptions::default())?.log_path)
                    .filter(|log| log.exists())
            }
            SourceKind::Log | SourceKind::Pipe => Some(self.path.clone()),
            SourceKind::Archive => None,
        };
        Ok(archived.into_iter().flatten().chain(own.into_iter().map(|path| {
            let input = if self.kind == SourceKind::Pipe {
                self.take_pipe()
            } else {
                Input::open(&path).map_err(HistoryError::io(&path))
            };
            input.map(|input| (path, input))
        })))
    }

    pub(crate) fn take_pipe(&self) -> Result<Input<'static>, HistoryError> {
        let stream = lock(&self.pipe).take();
        let cause = "this needs to read the log twice, which a pipe does not allow";
        stream
            .map(Input::pipe)
            .ok_or_else(|| HistoryError::unsupported(&self.path, cause, "give it as a file"))
    }
}

impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Source")
            .field("kind", &self.kind)
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

fn resolved(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok().or_else(|| {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    })
}

/// Sees through hard links.
fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity =
        |path| crate::database::FileStamp::of(path).ok().flatten().map(|stamp| stamp.identity);
    cfg!(unix) && identity(first).is_some() && identity(first) == identity(second)
}
