//! The layout of an archive, which `mvcc-log-archive` writes and a [`Source`](crate::Source) reads.
//!
//! Each generation of the log has objects named by its sequence number. Its manifest is written last and replaced
//! atomically, so a generation is exactly what its manifest says.

mod manifest;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvcc_log_format::checksum;
use mvcc_log_reader::{Frames, Input, Limits, LogEnd, ReadAt, Reader, ReaderOptions};

pub use self::manifest::{Manifest, Part, Seal};
use crate::database::present;
use crate::schema::SchemaEdit;
use crate::store::{Folder, Store};
use crate::{ErrorKind, HistoryError, Position, Remedy, SchemaEntry};

const MAX_MANIFEST_LEN: usize = 64 * 1024;

/// An archive, for reading.
#[derive(Debug, Clone)]
pub struct Archive {
    store: Arc<dyn Store>,
}

impl Archive {
    /// The folder at `path`, which need not hold anything yet.
    pub fn at(path: &Path) -> Self {
        Self { store: Arc::new(Folder::at(path)) }
    }

    /// The archive at `path`; an error if that holds none.
    pub fn open(path: &Path) -> Result<Self, HistoryError> {
        let archive = Self::at(path);
        if archive.sequences()?.is_empty() {
            let remedy = "give a database file, its log, or the folder of an archive";
            return Err(HistoryError::unsupported(path, "this folder is not an archive", remedy));
        }
        Ok(archive)
    }

    /// Where it is, for messages.
    pub fn path(&self) -> &Path {
        self.store.location()
    }

    /// What holds its objects.
    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    /// Where a part of a generation is kept.
    pub fn file(&self, sequence: u64, part: Part) -> PathBuf {
        self.path().join(part.name(sequence))
    }

    /// The generations that have this part, in ascending order.
    pub fn sequences_with(&self, part: Part) -> Result<Vec<u64>, HistoryError> {
        let objects = self.store.list().map_err(HistoryError::io(self.path()))?;
        let mut sequences: Vec<_> =
            objects.iter().filter_map(|object| part.sequence_in(&object.name)).collect();
        sequences.sort_unstable();
        Ok(sequences)
    }

    /// Each generation's log, in order.
    pub(crate) fn logs(
        &self,
    ) -> Result<impl Iterator<Item = Result<(PathBuf, Input<'static>), HistoryError>>, HistoryError>
    {
        let open = |sequence| {
            self.open_part(sequence, Part::Log).map(|(path, log)| (path, Input::file(log)))
        };
        Ok(self.sequences_with(Part::Log)?.into_iter().map(open))
    }

    /// The generations, in ascending order.
    pub fn sequences(&self) -> Result<Vec<u64>, HistoryError> {
        self.sequences_with(Part::Manifest)
    }

    /// A generation's manifest, if it has one.
    pub fn manifest(&self, sequence: u64) -> Result<Option<Manifest>, HistoryError> {
        let path = self.file(sequence, Part::Manifest);
        let failed = HistoryError::io(&path);
        let Some(file) =
            present(self.store.open(&Part::Manifest.name(sequence))).map_err(&failed)?
        else {
            return Ok(None);
        };
        let mut bytes = vec![0; MAX_MANIFEST_LEN];
        let length = file.read_fully_at(&mut bytes, 0).map_err(&failed)?;
        bytes.truncate(length);
        let manifest = Manifest::parse(&bytes).map_err(|cause| damaged(&path, cause))?;
        if manifest.sequence != sequence {
            return Err(damaged(&path, format!("it is that of generation {}", manifest.sequence)));
        }
        Ok(Some(manifest))
    }

    /// The manifests from the newest back, read as they are asked for.
    pub fn newest_first(
        &self,
    ) -> Result<impl Iterator<Item = Result<Manifest, HistoryError>>, HistoryError> {
        Ok(self
            .sequences()?
            .into_iter()
            .rev()
            .filter_map(|sequence| self.manifest(sequence).transpose()))
    }

    /// The generation that `position` is in.
    pub fn find(&self, position: &Position) -> Result<Option<Manifest>, HistoryError> {
        self.newest_first()?
            .find(|read| read.as_ref().map_or(true, |manifest| manifest.holds(position)))
            .transpose()
    }

    /// The generation of a position to restore to, or an error that says why there is none.
    pub fn holder(&self, position: &Position) -> Result<Manifest, HistoryError> {
        if let Some(manifest) = self.find(position)? {
            return Ok(manifest);
        }
        let cause = "the archive does not hold that position: its generation was pruned or lost, or it is of \
                       another history";
        Err(HistoryError::new(
            self.absent(position)?.kind(),
            self.path(),
            cause,
            Remedy::ListArchive,
        ))
    }

    /// The error for a position to resume from that no generation holds.
    pub(crate) fn absent(&self, position: &Position) -> Result<HistoryError, HistoryError> {
        let newest = self.newest_first()?.next().transpose()?;
        let reached =
            newest.map_or(0, |newest| newest.seal.map_or(newest.boundary, |seal| seal.boundary));
        Ok(if position.highest.0 > reached {
            HistoryError::diverged(self.path(), "the position is ahead of this archive")
        } else {
            let cause = "the archive does not hold the position; its generation was pruned or lost";
            HistoryError::gap(self.path(), cause)
        })
    }

    /// Opens a part that the manifest promises.
    pub fn open_part(
        &self,
        sequence: u64,
        part: Part,
    ) -> Result<(PathBuf, Arc<dyn ReadAt>), HistoryError> {
        let path = self.file(sequence, part);
        match present(self.store.open(&part.name(sequence))).map_err(HistoryError::io(&path))? {
            Some(file) => Ok((path, file)),
            None if self.manifest(sequence)?.is_none() => {
                Err(HistoryError::gap(&path, "this generation was pruned"))
            }
            None => Err(damaged(&path, "it is missing")),
        }
    }

    /// Opens a generation's base, having checked it against the manifest.
    pub fn open_base(
        &self,
        manifest: &Manifest,
    ) -> Result<(PathBuf, Arc<dyn ReadAt>), HistoryError> {
        let (path, file) = self.open_part(manifest.sequence, Part::Base)?;
        if Some(file_checksum(&file).map_err(HistoryError::io(&path))?) != manifest.base_checksum {
            return Err(damaged(&path, "its checksum does not match the manifest's"));
        }
        Ok((path, file))
    }

    /// Checks a generation's schema as far as can be done without a key.
    pub fn check_schema(&self, manifest: &Manifest) -> Result<(), HistoryError> {
        let (path, file) = self.open_part(manifest.sequence, Part::Schema)?;
        let mut frames = Frames::new(Input::file(file), Limits::default());
        match frames.next_frame().map_err(HistoryError::reading(&path))? {
            Some(frame) if frame.header.commit_ts.0 == manifest.boundary => Ok(()),
            _ => Err(damaged(&path, "it does not hold this generation's schema")),
        }
    }

    /// The schema that a generation starts from, and the options that opened it, with the cipher filled in.
    pub fn schema(
        &self,
        manifest: &Manifest,
        options: &ReaderOptions,
    ) -> Result<(Arc<[SchemaEntry]>, ReaderOptions), HistoryError> {
        let (path, file) = self.open_part(manifest.sequence, Part::Schema)?;
        let failed = HistoryError::reading(&path);
        let mut reader = Reader::new(Input::file(file), options.clone());
        let frame = reader
            .next_transaction()
            .map_err(&failed)?
            .filter(|frame| frame.commit_ts().0 == manifest.boundary);
        let frame =
            frame.ok_or_else(|| damaged(&path, "it does not hold this generation's schema"))?;
        let edits = SchemaEdit::all_in(&frame).map_err(&failed)?.into_iter();
        let objects = edits
            .filter_map(|edit| if let SchemaEdit::Put(entry) = edit { Some(entry) } else { None })
            .collect();
        if reader.next_transaction().map_err(&failed)?.is_some()
            || reader.end() != Some(LogEnd::Clean)
        {
            return Err(damaged(&path, "it has more than the schema"));
        }
        let mut options = options.clone();
        options.cipher = reader.cipher();
        Ok((objects, options))
    }
}

pub(crate) fn damaged(path: &Path, cause: impl std::fmt::Display) -> HistoryError {
    let cause = format!("damaged archive file: {cause}");
    HistoryError::new(ErrorKind::Corrupt, path, cause, "restore it from a copy of the archive")
}

/// The CRC32C of a whole file. Database pages have no checksums of their own.
pub fn file_checksum(file: &dyn ReadAt) -> std::io::Result<u32> {
    let (mut sum, mut offset, mut buffer) = (0, 0, vec![0; 256 * 1024]);
    while let length @ 1.. = file.read_fully_at(&mut buffer, offset)? {
        sum = checksum(sum, &buffer[..length]);
        offset += length as u64;
    }
    Ok(sum)
}
