//! The log, the catalog that names its ids and the archive that keeps it, moved in step.

use std::sync::Arc;

use mvcc_log_archive::ArchiveWriter;
use mvcc_log_format::{CommitTs, Position, Version};
use mvcc_log_writer::{Commit, LogWriter};

use crate::Error;
use crate::catalog::{Catalog, SchemaEdit};
use crate::file::EngineFile;
use crate::files::Files;
use crate::staging::Staged;

pub(crate) struct Journal {
    writer: LogWriter<EngineFile>,
    commit: Commit,
    /// Loaded for the next frame when absent.
    catalog: Option<Catalog>,
    /// What the pending frame does to the catalog.
    edits: Vec<SchemaEdit>,
    /// A checkpoint has started, and was not seen to commit.
    is_in_doubt: bool,
    /// The database file was written since the log was last cut, or found to be the archive's open generation.
    has_new_pages: bool,
    archive: Option<ArchiveWriter>,
    pub(crate) archive_failure: Option<Arc<Error>>,
    /// Last, so that its claim outlives the writer's descriptor.
    files: Arc<Files>,
}

impl Journal {
    pub(crate) fn new(
        files: Arc<Files>,
        writer: LogWriter<EngineFile>,
        archive: Option<ArchiveWriter>,
    ) -> Self {
        Self {
            writer,
            commit: Commit::portable(CommitTs(0)),
            catalog: None,
            edits: Vec::new(),
            is_in_doubt: false,
            has_new_pages: false,
            archive,
            archive_failure: None,
            files,
        }
    }

    pub(crate) fn end(&self) -> Position {
        self.writer.position()
    }

    /// The length of the log as the engine counts it: 0 until it has a frame.
    #[inline]
    pub(crate) fn logged_len(&self) -> u64 {
        let end = self.end();
        if end.offset > mvcc_log_format::LogHeader::LEN as u64 { end.offset } else { 0 }
    }

    /// Writes a frame, which stays pending, and returns its length.
    #[inline]
    pub(crate) fn append(&mut self, staged: &Staged) -> Result<u64, Error> {
        // VACUUM and writes outside MVCC mode do not pass through here, but both need an empty log.
        let before = self.logged_len();
        if before == 0 {
            self.forget_ids();
            // Commits go on if archiving fails. But if table ids may have changed, followers need a new salt first.
            if self.reporting(Self::open_generation).is_err() && self.has_new_pages {
                self.cut()?;
            }
        }
        if self.is_in_doubt {
            self.settle_doubt()?;
        }
        let catalog = match &self.catalog {
            Some(catalog) => catalog,
            None => self.catalog.insert(self.load_catalog()?),
        };
        let end = staged
            .resolve(catalog, &mut self.commit, &mut self.edits)
            .and_then(|()| self.writer.append(&self.commit, catalog))
            .map_err(Error::write(self.files.log_path()))?;
        Ok(end.offset - before)
    }

    #[inline]
    pub(crate) fn accept(&mut self) -> Result<(), Error> {
        self.writer.accept().map_err(Error::write(self.files.log_path()))?;
        if let Some(catalog) = &mut self.catalog {
            self.edits.drain(..).for_each(|edit| catalog.apply(edit));
        }
        if let Some(archive) = &mut self.archive {
            archive.note_commit(self.writer.position());
        }
        Ok(())
    }

    pub(crate) fn discard(&mut self) -> Result<(), Error> {
        self.writer.discard().map_err(Error::write(self.files.log_path()))
    }

    pub(crate) fn sync(&mut self) -> Result<(), Error> {
        self.writer.sync().map_err(Error::write(self.files.log_path()))
    }

    pub(crate) fn write_header(&mut self) -> Result<(), Error> {
        self.writer.write_header(Version::V3).map_err(Error::write(self.files.log_path()))
    }

    /// The engine has locked writers out, and has written nothing yet.
    pub(crate) fn start_checkpoint(&mut self) -> Result<(), Arc<Error>> {
        self.reporting(|journal| {
            if journal.archive.is_some() {
                // After a power cut, the database must not hold commits that the log has lost.
                journal.sync()?;
                journal.open_generation()?;
            }
            let Some(archive) = &mut journal.archive else { return Ok(()) };
            Ok(archive.prepare(&journal.files.live(journal.writer.position())?)?)
        })?;
        if self.catalog.is_none() {
            self.catalog = Some(self.load_catalog()?);
        }
        self.is_in_doubt = true;
        Ok(())
    }

    /// The engine writes the database file, which a checkpoint or a VACUUM does only once it has committed.
    pub(crate) fn note_page_write(&mut self) {
        self.has_new_pages = true;
        self.forget_ids();
    }

    /// The engine has taken up the ids that the files now show.
    fn forget_ids(&mut self) {
        (self.catalog, self.is_in_doubt) = (None, false);
    }

    /// The checkpoint has committed, so the log can go.
    pub(crate) fn finish_checkpoint(&mut self) -> Result<(), Arc<Error>> {
        self.forget_ids();
        if self.archive.is_none() {
            return Ok(self.cut()?);
        }
        if self.logged_len() == 0 {
            return self.reporting(Self::open_generation);
        }
        self.reporting(|journal| journal.seal().and_then(|()| journal.cut()))?;
        // Nothing is lost if this fails: the next checkpoint does not start until it has worked.
        if self.reporting(Self::begin).is_ok() {
            self.archive_failure = None;
        }
        Ok(())
    }

    /// Makes the live log the archive's open generation.
    pub(crate) fn open_generation(&mut self) -> Result<(), Error> {
        let is_empty = self.logged_len() == 0;
        let Some(archive) = &mut self.archive else { return Ok(()) };
        let live = self.files.live(self.writer.position())?;
        if archive.is_current(&live)? {
            self.has_new_pages = false;
            return Ok(());
        }
        if is_empty {
            // The tables may have moved. A new salt tells followers so, as it does after a checkpoint.
            if archive.is_open(&live)? {
                archive.seal(&live)?;
            }
            self.cut()?;
        }
        self.begin()
    }

    /// The database is about to change with no frames to show for it, so the log's history ends here.
    pub(crate) fn break_off(&mut self) -> Result<(), Error> {
        if let Some(archive) = &mut self.archive {
            archive.record_break();
        }
        self.forget_ids();
        if self.writer.accepted_len() == 0 {
            return Ok(());
        }
        self.cut().and_then(|()| self.sync())
    }

    fn seal(&mut self) -> Result<(), Error> {
        let Some(archive) = &mut self.archive else { return Ok(()) };
        Ok(archive.seal(&self.files.live(self.writer.position())?)?)
    }

    fn cut(&mut self) -> Result<(), Error> {
        self.writer.reset().map_err(Error::write(self.files.log_path()))?;
        self.has_new_pages = false;
        Ok(())
    }

    /// With its salt on disk from the start, the log shows any checkpoint that is made without us.
    fn begin(&mut self) -> Result<(), Error> {
        self.write_header()?;
        self.sync()?;
        let Some(archive) = &mut self.archive else { return Ok(()) };
        Ok(archive.begin(&self.files.live(self.writer.position())?)?)
    }

    /// The engine drops the error of an automatic checkpoint, so it is kept for the application.
    fn reporting(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Arc<Error>> {
        step(self).map_err(|error| {
            tracing::warn!(%error, "archiving failed, so the log is kept");
            self.archive_failure.insert(Arc::new(error)).clone()
        })
    }

    fn load_catalog(&self) -> Result<Catalog, Error> {
        Catalog::load(&self.files, &self.files.image()?.base()?, self.end())
    }

    /// A failed checkpoint may be committed in the WAL although the engine takes it for undone. The engine would
    /// then log under the old ids what recovery reads under the new ones.
    #[cold]
    fn settle_doubt(&mut self) -> Result<(), Error> {
        if let Some(known) = &self.catalog
            && self.files.image()?.base()?.boundary != known.boundary
            && !self.load_catalog()?.has_ids_of(known)
        {
            let reason = "a checkpoint failed while it was moving tables, so nothing more can be committed; \
                          open the database again";
            return Err(Error::refused(&self.files.path, reason));
        }
        self.is_in_doubt = false;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mvcc_log_format::{Op, OpBody, Rowid, TableId};

    use super::*;
    use crate::OpenOptions;

    /// No statement is known to leave a table unnamed, so the test removes one from the catalog.
    #[test]
    fn an_unresolvable_table_fails_the_commit_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let database = OpenOptions::new().open(folder.path().join("app.db")).unwrap();
        let connection = database.connect().unwrap();
        let number = |sql: &str| {
            connection.prepare(sql).unwrap().run_collect_rows().unwrap()[0][0].as_int().unwrap()
        };
        connection.execute("CREATE TABLE lost(v); CREATE TABLE kept(v)").unwrap();
        let rowid = Rowid(number("SELECT rowid FROM sqlite_schema WHERE name = 'lost'"));
        let edit = SchemaEdit::of(&Op::new(TableId::SCHEMA, OpBody::DeleteRow { rowid }));
        let mut journal = database.storage.journal().unwrap();
        journal.catalog.as_mut().unwrap().apply(edit.unwrap().unwrap());
        let end = journal.end();
        drop(journal);

        for begin in ["BEGIN", "BEGIN CONCURRENT"] {
            connection.execute(begin).unwrap();
            connection.execute("INSERT INTO kept VALUES(1); INSERT INTO lost VALUES(1)").unwrap();
            let error = connection.execute("COMMIT").unwrap_err();
            assert!(error.to_string().contains("has no name"), "{error}");
        }
        assert!(connection.execute("INSERT INTO lost VALUES(1)").is_err());
        assert_eq!(folder.path().join("app.db-log").metadata().unwrap().len(), end.offset);

        connection.execute("INSERT INTO kept VALUES(2)").unwrap();
        database.connect().unwrap().execute("INSERT INTO kept VALUES(4)").unwrap();
        assert_eq!(number("SELECT sum(v) FROM kept"), 6);
        assert_eq!(number("SELECT count(*) FROM lost"), 0);
    }
}
