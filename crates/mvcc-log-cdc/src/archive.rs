//! The files of an archive folder in format 1. To read an archive's changes, use a [`Source`](crate::Source).

use std::fs::File;
use std::path::{Path, PathBuf};

use mvcc_log_history::archive::Archive;
pub use mvcc_log_history::archive::{Manifest, Part, Seal, file_checksum};
use mvcc_log_reader::ReaderOptions;

use crate::{CdcError, Position, SchemaObject};

/// An archive folder, for reading.
#[derive(Debug, Clone)]
pub struct ArchiveFolder(Archive);

impl ArchiveFolder {
    /// The folder at `path`, which need not hold anything yet.
    pub fn at(path: &Path) -> Self {
        Self(Archive::at(path))
    }

    /// The archive at `path`; an error if that holds none.
    pub fn open(path: &Path) -> Result<Self, CdcError> {
        Archive::open(path).map(Self)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Where a part of a generation is kept.
    pub fn file(&self, sequence: u64, part: Part) -> PathBuf {
        self.0.file(sequence, part)
    }

    /// The generations that have this part, in ascending order.
    pub fn sequences_with(&self, part: Part) -> Result<Vec<u64>, CdcError> {
        self.0.sequences_with(part)
    }

    /// The generations, in ascending order.
    pub fn sequences(&self) -> Result<Vec<u64>, CdcError> {
        self.0.sequences()
    }

    /// A generation's manifest, if it has one.
    pub fn manifest(&self, sequence: u64) -> Result<Option<Manifest>, CdcError> {
        self.0.manifest(sequence)
    }

    /// The manifests from the newest back, read as they are asked for.
    pub fn newest_first(
        &self,
    ) -> Result<impl Iterator<Item = Result<Manifest, CdcError>>, CdcError> {
        self.0.newest_first()
    }

    /// The generation that `position` is in.
    pub fn find(&self, position: &Position) -> Result<Option<Manifest>, CdcError> {
        self.0.find(position)
    }

    /// The generation of a position to restore to, or an error that says why there is none.
    pub fn holder(&self, position: &Position) -> Result<Manifest, CdcError> {
        self.0.holder(position)
    }

    /// Opens a generation's base, having checked it against the manifest.
    pub fn open_base(&self, manifest: &Manifest) -> Result<(PathBuf, File), CdcError> {
        let (path, _) = self.0.open_base(manifest)?;
        let file = File::open(&path).map_err(CdcError::io(&path))?;
        Ok((path, file))
    }

    /// Checks a generation's schema as far as can be done without a key.
    pub fn check_schema(&self, manifest: &Manifest) -> Result<(), CdcError> {
        self.0.check_schema(manifest)
    }

    /// The schema that a generation starts from, and the options that opened it, with the cipher filled in.
    pub fn schema(
        &self,
        manifest: &Manifest,
        options: &ReaderOptions,
    ) -> Result<(Vec<SchemaObject>, ReaderOptions), CdcError> {
        let (entries, options) = self.0.schema(manifest, options)?;
        Ok((SchemaObject::all_of(&entries), options))
    }
}

/// Whether two schemas have the same rows, down to rowids and root pages. VACUUM changes those and logs nothing.
pub fn same_schema(first: &[SchemaObject], second: &[SchemaObject]) -> bool {
    first.iter().map(SchemaObject::entry).eq(second.iter().map(SchemaObject::entry))
}
