//! An archive's generations, and their files in format 1. To read an archive's changes, use a [`Source`](crate::Source).

use std::fs::File;
use std::path::{Path, PathBuf};

use mvcc_log_history::archive::{Archive, Archived};
pub use mvcc_log_history::archive::{Manifest, Part, Seal, file_checksum};
use mvcc_log_reader::ReaderOptions;

use crate::{CdcError, Position, SchemaObject};

/// An archive folder, for reading.
#[derive(Debug, Clone)]
pub struct ArchiveFolder(Archive);

impl ArchiveFolder {
    /// The folder at `path`, which need not hold anything yet.
    pub fn at(path: &Path) -> Self {
        Self(Archive::open(path).unwrap())
    }

    /// The archive at `path`; an error if that holds none.
    pub fn open(path: &Path) -> Result<Self, CdcError> {
        Archive::open(path).map(Self)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Where format 1 keeps a part of a generation.
    pub fn file(&self, sequence: u64, part: Part) -> PathBuf {
        self.path().join(part.name(sequence))
    }

    /// The generations of format 1 that have this part, in ascending order.
    pub fn sequences_with(&self, part: Part) -> Result<Vec<u64>, CdcError> {
        Ok(self
            .0
            .refresh()?
            .objects
            .iter()
            .filter_map(|object| part.sequence_in(&object.name))
            .collect())
    }

    /// The generations, in ascending order.
    pub fn sequences(&self) -> Result<Vec<u64>, CdcError> {
        Ok(self.0.refresh()?.generations.iter().map(Archived::sequence).collect())
    }

    /// A generation's manifest, if it has one.
    pub fn manifest(&self, sequence: u64) -> Result<Option<Manifest>, CdcError> {
        let index = self.0.refresh()?;
        match index.damage().find(|damage| damage.name == Part::Manifest.name(sequence)) {
            Some(damage) => Err(self.0.explain(damage)),
            None => Ok(index.get(sequence).map(|generation| generation.manifest.clone())),
        }
    }

    /// The manifests from the newest back.
    pub fn newest_first(
        &self,
    ) -> Result<impl Iterator<Item = Result<Manifest, CdcError>>, CdcError> {
        let (index, mut all) = (self.0.refresh()?, Vec::new());
        for generation in &index.generations {
            all.extend(generation.damage_before.iter().map(|damage| Err(self.0.explain(damage))));
            all.push(Ok(generation.manifest.clone()));
        }
        all.extend(index.damage_at_end.iter().map(|damage| Err(self.0.explain(damage))));
        Ok(all.into_iter().rev())
    }

    /// The generation that `position` is in.
    pub fn find(&self, position: &Position) -> Result<Option<Manifest>, CdcError> {
        self.newest_first()?
            .find(|read| read.as_ref().map_or(true, |manifest| manifest.holds(position)))
            .transpose()
    }

    /// The generation of a position to restore to, or an error that says why there is none.
    pub fn holder(&self, position: &Position) -> Result<Manifest, CdcError> {
        self.find(position)?.ok_or_else(|| self.0.lacks(position))
    }

    /// Opens a generation's base, having checked it. In format 2 that is a temporary copy.
    pub fn open_base(&self, manifest: &Manifest) -> Result<(PathBuf, File), CdcError> {
        let path = self.file(manifest.sequence, Part::Base);
        if self
            .0
            .refresh()?
            .get(manifest.sequence)
            .is_none_or(|generation| generation.recorded.is_none())
        {
            self.0.open_image(manifest.sequence)?;
            return Ok((path.clone(), File::open(&path).map_err(CdcError::io(&path))?));
        }
        Ok((path, self.0.copy_image(manifest.sequence)?))
    }

    /// Checks a generation's schema as far as can be done without a key.
    pub fn check_schema(&self, manifest: &Manifest) -> Result<(), CdcError> {
        self.0.schema_log(manifest.sequence).map(drop)
    }

    /// The schema that a generation starts from, and the options that opened it, with the cipher filled in.
    pub fn schema(
        &self,
        manifest: &Manifest,
        options: &ReaderOptions,
    ) -> Result<(Vec<SchemaObject>, ReaderOptions), CdcError> {
        let (entries, options) = self.0.schema(manifest.sequence, options)?;
        Ok((SchemaObject::all_of(&entries), options))
    }
}

/// Whether two schemas have the same rows, down to rowids and root pages. VACUUM changes those and logs nothing.
pub fn same_schema(first: &[SchemaObject], second: &[SchemaObject]) -> bool {
    first.iter().map(SchemaObject::entry).eq(second.iter().map(SchemaObject::entry))
}
