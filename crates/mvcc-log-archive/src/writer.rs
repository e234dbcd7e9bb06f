use std::fs::{self, File, TryLockError};
use std::path::Path;

use mvcc_log_cdc::CdcError;
use mvcc_log_cdc::reader::{Input, Reader, ReaderOptions};
use mvcc_log_crypto::{Key, Sealer};
use mvcc_log_format::{CommitTs, Position, Salt};
use mvcc_log_history::archive::{Archive, Manifest, Part, Seal};
use mvcc_log_history::schema::Schema;
use mvcc_log_history::store::sync_folder;

use crate::staged::StagedFile;
use crate::{ArchiveError, LiveFiles, parts};

const LOCK_FILE: &str = "writer.lock";

/// How an archive is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArchiveOptions {
    /// A new base is taken once the logs archived since the last one reach this percentage of its size. 100 by
    /// default; with `None`, only a break brings a new base, so there is nothing to prune to.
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
/// Each step starts from what the files say, so any of them can be tried again after an error or a kill.
pub struct ArchiveWriter {
    folder: Archive,
    options: ArchiveOptions,
    key: Option<Key>,
    lock: File,
    /// The newest manifest, as far as it is known to be durable.
    newest: Option<Manifest>,
    /// The bytes of log that may still be archived before a new base is due; worked out when first needed.
    allowance: Option<u64>,
    /// The copy of the log that `prepare` made, and where it ends.
    prepared: Option<(Position, StagedFile)>,
    is_broken: bool,
}

impl ArchiveWriter {
    /// Creates the folder if need be, and locks it against other writers. An encrypted database needs its key.
    pub fn open(
        path: &Path,
        key: Option<Key>,
        options: ArchiveOptions,
    ) -> Result<Self, ArchiveError> {
        let failed = ArchiveError::io(path);
        let absolute = std::path::absolute(path).map_err(&failed)?;
        let created = absolute.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(&absolute).map_err(&failed)?;
        absolute.ancestors().skip(1).take(created).try_for_each(sync_folder).map_err(&failed)?;
        let lock = File::create(absolute.join(LOCK_FILE)).map_err(&failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(cause) => failed(cause),
            TryLockError::WouldBlock => ArchiveError::refused(
                path,
                "another open database writes to this archive",
                "give each its own folder",
            ),
        })?;
        Ok(Self {
            folder: Archive::at(&absolute),
            options,
            key,
            lock,
            newest: None,
            allowance: None,
            prepared: None,
            is_broken: false,
        })
    }

    /// Makes the live log the archive's open generation, unless it is already. That generation continues the one
    /// before if the files prove it; otherwise the archive has a break, and the generation gets a base.
    pub fn begin(&mut self, live: &LiveFiles<'_>) -> Result<(), ArchiveError> {
        self.prepared = None;
        if self.is_current(live)? {
            return Ok(());
        }
        // A checkpoint has committed, but was stopped before it sealed and cut the log.
        if let Some(open) =
            self.open_generation(live).filter(|open| open.boundary < live.base.boundary().0)
        {
            self.seal_at(open, live, live.checkpointed_end()?)?;
        }
        let previous = self.link(live)?;
        self.start_generation(live, previous)
    }

    /// Does the bulk of [`seal`](Self::seal) ahead, so that a full or missing folder stops a checkpoint early.
    pub fn prepare(&mut self, live: &LiveFiles<'_>) -> Result<(), ArchiveError> {
        self.begin(live)?;
        if let Some(open) = self.open_generation(live) {
            let path = self.folder.file(open.sequence, Part::Log);
            self.prepared = Some((live.end, parts::stage_log(&path, live.mode(), live, live.end)?));
        }
        Ok(())
    }

    /// Stores the open generation's log for good.
    pub fn seal(&mut self, live: &LiveFiles<'_>) -> Result<(), ArchiveError> {
        self.refresh()?;
        match self.open_generation(live) {
            Some(open) => self.seal_at(open, live, live.end),
            None => Err(ArchiveError::refused(
                self.folder.path(),
                "the archive changed during a checkpoint, so the log was kept",
                "the next checkpoint tries again",
            )),
        }
    }

    /// Whether the live log is the open generation, and the database file is still what that starts from.
    pub fn is_current(&mut self, live: &LiveFiles<'_>) -> Result<bool, ArchiveError> {
        self.refresh()?;
        let boundary = live.base.boundary().0;
        let Some(open) = self.open_generation(live).filter(|open| open.boundary == boundary) else {
            return Ok(false);
        };
        let (schema, _) = self.folder.schema(&open, &self.reader_options(live))?;
        Ok(schema == live.base.stored().schema)
    }

    /// Whether the live log is the open generation, whatever has become of the database file.
    pub fn is_open(&mut self, live: &LiveFiles<'_>) -> Result<bool, ArchiveError> {
        self.refresh()?;
        Ok(self.open_generation(live).is_some())
    }

    /// Says that the database may have changed with no frame to show for it. The next generation follows a break.
    pub fn record_break(&mut self) {
        self.is_broken = true;
    }

    /// Reads the folder again if it is not as this writer left it.
    fn refresh(&mut self) -> Result<(), ArchiveError> {
        if let Some(known) = &self.newest
            && self.folder.manifest(known.sequence)?.as_ref() == Some(known)
        {
            return Ok(());
        }
        // Whoever published the newest manifest may have been stopped before syncing its name.
        sync_folder(self.folder.path()).map_err(ArchiveError::io(self.folder.path()))?;
        self.newest = self.folder.newest_first()?.next().transpose()?;
        self.allowance = None;
        Ok(())
    }

    fn open_generation(&self, live: &LiveFiles<'_>) -> Option<Manifest> {
        self.newest.clone().filter(|newest| {
            !self.is_broken
                && newest.seal.is_none()
                && newest.salt == live.end.salt.0
                && newest.boundary <= live.base.boundary().0
        })
    }

    /// The newest generation's salt and seal, if the live files go on from exactly there.
    fn link(&self, live: &LiveFiles<'_>) -> Result<Option<(u64, Seal)>, ArchiveError> {
        let Some(sealed @ &Manifest { salt, seal: Some(seal), .. }) = self.newest.as_ref() else {
            return Ok(None);
        };
        let end = Position { salt: Salt(salt), offset: seal.offset, checksum: seal.checksum };
        let continues = !self.is_broken
            && seal.boundary == live.base.boundary().0
            && (end.salt != live.end.salt || live.passes(end)?)
            && self.leads_to(sealed, end, live)?;
        Ok(continues.then_some((salt, seal)))
    }

    /// Whether a sealed generation's schema and log lead to the user's objects in the live database.
    fn leads_to(
        &self,
        sealed: &Manifest,
        end: Position,
        live: &LiveFiles<'_>,
    ) -> Result<bool, CdcError> {
        let (start, options) = self.folder.schema(sealed, &self.reader_options(live))?;
        let (path, log) = self.folder.open_part(sealed.sequence, Part::Log)?;
        let mut schema: Schema = Schema::of(&start);
        let is_whole = schema
            .replay(&mut Reader::new(Input::file(log), options), CommitTs(sealed.boundary), end)
            .map_err(CdcError::reading(&path))?;
        Ok(is_whole && schema.defines_same_objects(&live.base.stored().schema))
    }

    fn start_generation(
        &mut self,
        live: &LiveFiles<'_>,
        previous: Option<(u64, Seal)>,
    ) -> Result<(), ArchiveError> {
        let sequence = self.newest.as_ref().map_or(1, |newest| newest.sequence + 1);
        let mut manifest = Manifest::new(sequence, live.end.salt, live.base.boundary());
        manifest.previous = previous;
        let base_path = self.folder.file(sequence, Part::Base);
        if previous.is_none() || self.allowance()? == 0 {
            manifest.base_checksum = Some(parts::write_base(&base_path, live.mode(), &live.image)?);
            self.allowance = None;
        } else {
            // An attempt that was stopped may have left one.
            parts::remove(&base_path)?;
        }
        let schema_path = self.folder.file(sequence, Part::Schema);
        parts::write_schema(&schema_path, live.mode(), &live.base, self.sealer(live)?)?;
        self.publish(manifest, live)?;
        self.is_broken = false;
        Ok(())
    }

    fn seal_at(
        &mut self,
        mut manifest: Manifest,
        live: &LiveFiles<'_>,
        end: Position,
    ) -> Result<(), ArchiveError> {
        let path = self.folder.file(manifest.sequence, Part::Log);
        let staged = match self.prepared.take() {
            Some((prepared_end, staged)) if prepared_end == end => staged,
            _ => parts::stage_log(&path, live.mode(), live, end)?,
        };
        staged.commit().map_err(ArchiveError::io(&path))?;
        manifest.seal = Some(Seal::new(end, live.base.boundary()));
        self.allowance = self.allowance.map(|left| left.saturating_sub(own_len(&manifest)));
        self.publish(manifest, live)
    }

    fn publish(&mut self, manifest: Manifest, live: &LiveFiles<'_>) -> Result<(), ArchiveError> {
        // After an error it may or may not be there.
        self.newest = None;
        parts::write_manifest(
            &self.folder.file(manifest.sequence, Part::Manifest),
            live.mode(),
            &manifest,
        )?;
        self.newest = Some(manifest);
        Ok(())
    }

    fn allowance(&mut self) -> Result<u64, ArchiveError> {
        let Some(percent) = self.options.rebase_percent else { return Ok(u64::MAX) };
        if let Some(known) = self.allowance {
            return Ok(known);
        }
        let (mut logged, mut base_len) = (0u64, 0);
        for manifest in self.folder.newest_first()? {
            let manifest = manifest?;
            logged = logged.saturating_add(own_len(&manifest));
            if manifest.base_checksum.is_some() {
                // If the base is lost, a new one is due.
                let path = self.folder.file(manifest.sequence, Part::Base);
                base_len = path.metadata().map_or(0, |base| base.len());
                break;
            }
        }
        let due_at = base_len.saturating_mul(percent.into()) / 100;
        Ok(*self.allowance.insert(due_at.saturating_sub(logged)))
    }

    fn reader_options(&self, live: &LiveFiles<'_>) -> ReaderOptions {
        let mut options = ReaderOptions::new();
        (options.key, options.cipher) = (self.key.clone(), live.base.cipher());
        // No frame that the engine committed is too large to archive.
        (options.limits.metadata, options.limits.op) = (u32::MAX.into(), u64::MAX);
        options
    }

    fn sealer(&self, live: &LiveFiles<'_>) -> Result<Option<Sealer>, ArchiveError> {
        let Some(cipher) = live.base.cipher() else { return Ok(None) };
        let sealer = self.key.as_ref().and_then(|key| Sealer::new(cipher, key).ok());
        let reason = "the database is encrypted, so its archive needs its key";
        sealer.map(Some).ok_or_else(|| ArchiveError::refused(self.folder.path(), reason, "give it"))
    }
}

/// Closing would not do: a child process that is being started shares the descriptor, and so the lock.
impl Drop for ArchiveWriter {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

impl std::fmt::Debug for ArchiveWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ArchiveWriter").field("folder", &self.folder).finish_non_exhaustive()
    }
}

/// The bytes that a generation adds to the one before.
fn own_len(manifest: &Manifest) -> u64 {
    manifest.seal.map_or(0, |seal| seal.offset.saturating_sub(manifest.shared_len()))
}
