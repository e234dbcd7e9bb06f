//! A database's three files, opened once and held until the engine lets go of them.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvcc_log_archive::LiveFiles;
use mvcc_log_cdc::reader::{ReadAt, ReaderOptions};
use mvcc_log_crypto::{Key, Sealer};
use mvcc_log_format::Position;
use mvcc_log_history::{DatabaseImage, HistoryOptions};
use mvcc_log_writer::{LogFile, LogWriter, WriteError, WriterOptions};
use turso_core::{IO, OpenFlags};

use crate::Error;
use crate::claim::Claim;
use crate::file::EngineFile;

pub(crate) struct Files {
    pub(crate) path: PathBuf,
    pub(crate) database: EngineFile,
    pub(crate) wal: EngineFile,
    pub(crate) log: EngineFile,
    pub(crate) key: Option<Key>,
    /// Last, so that it outlives the descriptors.
    claim: Claim,
}

impl Files {
    /// Takes the locks that the engine would, the database's first.
    pub(crate) fn open(io: &Arc<dyn IO>, path: &str, key: Option<Key>) -> Result<Self, Error> {
        let claim = Claim::take(path)?;
        let open = |path: &str, flags| {
            EngineFile::open(io, path, flags).map_err(Error::engine(Path::new(path)))
        };
        let database = open(path, OpenFlags::Create)?;
        let log = open(utf8(claim.log_path())?, OpenFlags::Create)?;
        let wal = open(&format!("{path}-wal"), OpenFlags::Create | OpenFlags::NoLock)?;
        let files = Self { path: path.into(), database, wal, log, key, claim };
        files.sync_folder()?;
        Ok(files)
    }

    pub(crate) fn log_path(&self) -> &Path {
        self.claim.log_path()
    }

    pub(crate) fn is_new(&self) -> Result<bool, Error> {
        Ok(ReadAt::size(&self.database).map_err(Error::io(&self.path))? == 0)
    }

    pub(crate) fn has_wal(&self) -> Result<bool, Error> {
        Ok(ReadAt::size(&self.wal).map_err(Error::io(&self.path))? > 0)
    }

    pub(crate) fn reader_options(&self) -> ReaderOptions {
        let mut options = ReaderOptions::new();
        options.key = self.key.clone();
        // What was committed must be read back, however large.
        (options.limits.metadata, options.limits.op) = (u32::MAX.into(), u64::MAX);
        options
    }

    pub(crate) fn image(&self) -> Result<DatabaseImage, Error> {
        let options = HistoryOptions { reader: self.reader_options(), ..HistoryOptions::default() };
        let (database, wal) = (Arc::new(self.database.clone()), Arc::new(self.wal.clone()));
        Ok(DatabaseImage::new(&self.path, database, Some(wal), &options)?)
    }

    pub(crate) fn live(&self, end: Position) -> Result<LiveFiles<'_>, Error> {
        Ok(LiveFiles::new(self.image()?, self.log_path(), Arc::new(self.log.clone()), end)?)
    }

    /// A writer at the end of the log. Like the engine, it takes a bad frame for the end; if sound frames follow,
    /// the log is first copied to the path that is returned.
    pub(crate) fn open_log(
        &self,
        sealer: Option<Sealer>,
    ) -> Result<(LogWriter<EngineFile>, Option<PathBuf>), Error> {
        let path = self.log_path();
        let open =
            || LogWriter::open(self.log.clone(), WriterOptions::new().with_sealer(sealer.clone()));
        match open() {
            Err(WriteError::Corrupt { offset: offset @ 1.., .. }) => {
                let copy = self.set_log_aside()?;
                tracing::warn!(log = %path.display(), offset, copy = %copy.display(), "frames after a bad one were set aside");
                let mut log = self.log.clone();
                log.truncate(offset).and_then(|()| log.sync()).map_err(Error::io(path))?;
                Ok((open().map_err(Error::write(path))?, Some(copy)))
            }
            opened => Ok((opened.map_err(Error::write(path))?, None)),
        }
    }

    fn set_log_aside(&self) -> Result<PathBuf, Error> {
        let mut number = 1u64;
        let (path, mut copy) = loop {
            let path = self.log_path().with_extension(format!("db-log.damaged-{number}"));
            match File::create_new(&path) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
                created => break (path.clone(), created.map_err(Error::io(&path))?),
            }
        };
        let (mut buffer, mut offset) = (vec![0; 256 * 1024], 0);
        while let length @ 1.. =
            self.log.read_at(&mut buffer, offset).map_err(Error::io(self.log_path()))?
        {
            copy.write_all(&buffer[..length]).map_err(Error::io(&path))?;
            offset += length as u64;
        }
        copy.sync_all().map_err(Error::io(&path))?;
        self.sync_folder().map(|()| path)
    }

    /// A synced file is lost all the same if its name is not durable.
    fn sync_folder(&self) -> Result<(), Error> {
        let Some(folder) = self.log_path().parent().filter(|_| cfg!(unix)) else { return Ok(()) };
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(Error::io(folder))
    }
}

pub(crate) fn utf8(path: &Path) -> Result<&str, Error> {
    path.to_str().ok_or_else(|| Error::refused(path, "the engine needs a path in UTF-8"))
}
