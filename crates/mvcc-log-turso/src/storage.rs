//! The engine's `DurableStorage`, answered by the journal. Every call finishes its I/O before it returns.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use turso_core::io::FileSyncType;
use turso_core::mvcc::database::{LogRecord, RowVersion};
use turso_core::mvcc::persistent_storage::logical_log::{
    DEFAULT_LOG_CHECKPOINT_THRESHOLD, LogHeader, OnSerializationComplete,
};
use turso_core::mvcc::persistent_storage::{DurableStorage, LogicalLogTruncateOutcome};
use turso_core::storage::sqlite3_ondisk::DatabaseHeader;
use turso_core::{Completion, EncryptionContext, File, Result};

use crate::Error;
use crate::files::Files;
use crate::journal::Journal;
use crate::staging::{self, Staged};

pub(crate) struct Storage {
    journal: Mutex<Journal>,
    encryption: Option<EncryptionContext>,
    /// A copy of the journal's length, which can be read without waiting for a sync.
    logged_len: AtomicU64,
    threshold: AtomicI64,
    /// Where the engine's recovery stopped, if not where the journal did.
    disputed_end: OnceLock<u64>,
    /// Whether a log with only a header is shown to the engine as `empty`. VACUUM and checkpoints insist on that.
    hides_header: AtomicBool,
    empty: Arc<dyn File>,
    pub(crate) files: Arc<Files>,
}

impl Storage {
    pub(crate) fn new(
        files: Arc<Files>,
        journal: Journal,
        encryption: Option<EncryptionContext>,
    ) -> Result<Self> {
        Ok(Self {
            logged_len: journal.logged_len().into(),
            journal: Mutex::new(journal),
            encryption,
            threshold: DEFAULT_LOG_CHECKPOINT_THRESHOLD.into(),
            disputed_end: OnceLock::new(),
            hides_header: false.into(),
            empty: staging::empty_file()?,
            files,
        })
    }

    /// The engine has recovered the database, which is in MVCC mode.
    pub(crate) fn finish_opening(&self, is_archived: bool) -> std::result::Result<(), Error> {
        self.journal()?.open_generation()?;
        self.hides_header.store(is_archived, Ordering::Relaxed);
        Ok(())
    }

    #[inline]
    pub(crate) fn journal(&self) -> std::result::Result<MutexGuard<'_, Journal>, Error> {
        let refuse = |reason: String| Error::refused(self.files.log_path(), reason);
        if let Some(offset) = self.disputed_end.get() {
            return Err(refuse(format!(
                "the engine's recovery ends at offset {offset}, unlike the log's sound frames; `mvcc-log verify` shows why"
            )));
        }
        self.journal.lock().map_err(|_| {
            refuse("a thread panicked while writing it; open the database again".into())
        })
    }

    /// Runs one step of the journal for the engine.
    #[inline]
    pub(crate) fn step<T, E: std::borrow::Borrow<Error>>(
        &self,
        step: impl FnOnce(&mut Journal) -> std::result::Result<T, E>,
    ) -> Result<T> {
        let mut journal = self.journal().map_err(|error| error.for_engine())?;
        let result = step(&mut journal);
        self.logged_len.store(journal.logged_len(), Ordering::Relaxed);
        result.map_err(|error| error.borrow().for_engine())
    }
}

/// A completion that has succeeded already.
fn done() -> Completion {
    Completion::new_yield()
}

impl DurableStorage for Storage {
    /// The engine's own delete extension is left aside: it can hold the wrong key.
    fn serialize_row_version(
        &self,
        record: &mut LogRecord,
        version: &RowVersion,
        _extension: Option<&[u8]>,
    ) -> Result<()> {
        staging::stage_row(record, version)
    }

    fn serialize_database_header(
        &self,
        record: &mut LogRecord,
        header: &DatabaseHeader,
    ) -> Result<()> {
        staging::stage_header(record, header)
    }

    /// The engine never passes a callback.
    fn log_tx(
        &self,
        record: LogRecord,
        _callback: OnSerializationComplete<'_>,
    ) -> Result<(Completion, u64)> {
        let staged = Staged::new(record)?;
        Ok((done(), self.step(|journal| journal.append(&staged))?))
    }

    /// The writer upgrades the header when it appends the frame.
    fn upgrade_header_for_log_tx(&self, _record: &LogRecord) -> Result<Option<Completion>> {
        Ok(None)
    }

    fn advance_logical_log_offset_after_success(&self, _bytes: u64) -> Result<()> {
        self.step(Journal::accept)
    }

    fn discard_pending_log_write(&self) -> Result<()> {
        self.step(Journal::discard)
    }

    fn sync(&self, sync_type: FileSyncType) -> Result<Completion> {
        self.files.log.set_sync_type(sync_type);
        self.step(Journal::sync).map(|()| done())
    }

    fn update_header(&self) -> Result<Completion> {
        self.step(Journal::write_header).map(|()| done())
    }

    fn on_checkpoint_start(&self) -> Result<()> {
        self.step(Journal::start_checkpoint)
    }

    /// Only a passive checkpoint can leave frames above its boundary, and opening refuses those.
    fn truncate(&self, _boundary: u64) -> Result<(Completion, LogicalLogTruncateOutcome)> {
        self.step(Journal::finish_checkpoint)?;
        Ok((done(), LogicalLogTruncateOutcome::Truncated))
    }

    fn reset_to_fresh_header(&self) -> Result<Completion> {
        self.hides_header.store(false, Ordering::Relaxed);
        self.step(|journal| journal.break_off().and_then(|()| journal.write_header()))?;
        Ok(done())
    }

    fn get_logical_log_file(&self) -> Arc<dyn File> {
        let is_hidden = self.hides_header.load(Ordering::Relaxed) && self.logical_log_offset() == 0;
        if is_hidden { self.empty.clone() } else { self.files.log.file.clone() }
    }

    fn logical_log_offset(&self) -> u64 {
        self.logged_len.load(Ordering::Relaxed)
    }

    fn should_checkpoint(&self) -> bool {
        u64::try_from(self.checkpoint_threshold())
            .is_ok_and(|threshold| self.logical_log_offset() >= threshold)
    }

    fn set_checkpoint_threshold(&self, threshold: i64) {
        self.threshold.store(threshold, Ordering::Relaxed);
    }

    fn checkpoint_threshold(&self) -> i64 {
        self.threshold.load(Ordering::Relaxed)
    }

    /// Frames appended past the engine's end would be lost at its next recovery.
    fn restore_logical_log_state_after_recovery(&self, offset: u64, _checksum: u32) {
        if self.journal().is_ok_and(|journal| journal.end().offset != offset) {
            self.disputed_end.get_or_init(|| offset);
        }
    }

    /// The writer has read the header from the file already.
    fn set_header(&self, _header: LogHeader) {}

    fn encryption_ctx(&self) -> Option<EncryptionContext> {
        self.encryption.clone()
    }
}

impl std::fmt::Debug for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Storage").field("log", &self.files.log_path()).finish_non_exhaustive()
    }
}
