//! The layout of an archive folder, which `mvcc-log-archive` writes and a [`Source`](crate::Source) reads.
//!
//! Each generation of the log has files named by its sequence number. Its manifest is written last and replaced
//! atomically, so a generation is exactly what its manifest says.

use std::fs;
use std::path::{Path, PathBuf};

use mvcc_log_format::{CommitTs, OpBody, Position as LogPosition, Salt, SchemaRow, checksum};
use mvcc_log_reader::{Frames, Input, Limits, LogEnd, ReadAt, Reader, ReaderOptions};
use serde::{Deserialize, Serialize};

use crate::database::present;
use crate::{CdcError, ErrorKind, Position, SchemaObject};

const FORMAT: u32 = 1;
const MAX_MANIFEST_LEN: u64 = 64 * 1024;

/// One of a generation's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// A [`Manifest`].
    Manifest,
    /// The `sqlite_schema` rows that the generation starts from, as a log of one frame.
    Schema,
    /// The generation's log, byte for byte.
    Log,
    /// A copy of the database file at the generation's start.
    Base,
}

impl Part {
    /// Every part, the manifest first.
    pub const ALL: &[Self] = &[Self::Manifest, Self::Schema, Self::Log, Self::Base];

    fn extension(self) -> &'static str {
        match self {
            Self::Manifest => "manifest",
            Self::Schema => "schema",
            Self::Log => "log",
            Self::Base => "base",
        }
    }
}

/// Where a generation ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Seal {
    /// The length of its log.
    pub offset: u64,
    /// The checksum of its last frame.
    pub checksum: u32,
    /// The replay boundary after the checkpoint that ended it.
    pub boundary: u64,
}

impl Seal {
    /// A generation that ends at `end`.
    pub fn new(end: LogPosition, boundary: CommitTs) -> Self {
        Self { offset: end.offset, checksum: end.checksum, boundary: boundary.0 }
    }
}

/// What an archive knows of one generation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    format: u32,
    /// Its number in the archive, counted from 1.
    pub sequence: u64,
    /// The salt of its log.
    pub salt: u64,
    /// The replay boundary that it starts from.
    pub boundary: u64,
    /// The salt and seal of the generation that it continues; none at the start of the archive or after a break.
    pub previous: Option<(u64, Seal)>,
    /// The [`file_checksum`] of its [`Part::Base`], if it has one.
    pub base_checksum: Option<u32>,
    /// Its end; none while it is the live log, or if it was lost to a break.
    pub seal: Option<Seal>,
}

impl Manifest {
    /// An open generation that continues nothing and has no base.
    pub fn new(sequence: u64, salt: Salt, boundary: CommitTs) -> Self {
        Self {
            format: FORMAT,
            sequence,
            salt: salt.0,
            boundary: boundary.0,
            previous: None,
            base_checksum: None,
            seal: None,
        }
    }

    /// Whether no change was lost between `earlier` and this generation.
    pub fn continues(&self, earlier: &Self) -> bool {
        earlier.seal.is_some_and(|seal| {
            self.previous == Some((earlier.salt, seal)) && seal.boundary == self.boundary
        })
    }

    /// The stored form: a line of JSON, and a line with its CRC32C.
    pub fn encode(&self) -> Vec<u8> {
        let json = serde_json::json!(self).to_string();
        format!("{json}\n{:08x}\n", checksum(0, json.as_bytes())).into_bytes()
    }

    /// Reads the stored form; the error says what is wrong with it.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut lines = str::from_utf8(bytes).map_err(|error| error.to_string())?.lines();
        let (json, sum) = lines.next().zip(lines.next()).ok_or("it is cut short")?;
        if u32::from_str_radix(sum, 16) != Ok(checksum(0, json.as_bytes())) {
            return Err("its checksum does not match".into());
        }
        let manifest: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        match manifest.format {
            FORMAT => Ok(manifest),
            other => Err(format!("it has format {other}, which needs a newer mvcc-log")),
        }
    }

    pub(crate) fn start(&self) -> Position {
        Position::at_base(CommitTs(self.boundary), Some(Salt(self.salt)), None)
    }

    /// Whether `position` is in this generation. After a failed cut, two generations share a salt.
    pub fn holds(&self, position: &Position) -> bool {
        let same_boundary = position.boundary.is_none_or(|boundary| boundary.0 == self.boundary);
        let in_log = |log: LogPosition| {
            log.salt.0 == self.salt
                && (position.boundary.is_some() || log.offset > self.shared_len())
        };
        same_boundary && position.log.map_or(position.boundary.is_some(), in_log)
    }

    /// How much of its log belongs to the generation before.
    pub fn shared_len(&self) -> u64 {
        self.previous.filter(|&(salt, _)| salt == self.salt).map_or(0, |(_, seal)| seal.offset)
    }
}

/// An archive folder, for reading.
#[derive(Debug, Clone)]
pub struct ArchiveFolder {
    path: PathBuf,
}

impl ArchiveFolder {
    /// The folder at `path`, which need not hold anything yet.
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    /// The archive at `path`; an error if that holds none.
    pub fn open(path: &Path) -> Result<Self, CdcError> {
        let folder = Self::at(path);
        if folder.sequences()?.is_empty() {
            let message = "this folder is not an archive; give a database file, its log, or the folder of an archive";
            return Err(CdcError::new(ErrorKind::Unsupported, path, message));
        }
        Ok(folder)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where a part of a generation is kept.
    pub fn file(&self, sequence: u64, part: Part) -> PathBuf {
        self.path.join(format!("{sequence:010}.{}", part.extension()))
    }

    /// The generations that have this part, in ascending order.
    pub fn sequences_with(&self, part: Part) -> Result<Vec<u64>, CdcError> {
        let mut sequences = Vec::new();
        for entry in fs::read_dir(&self.path).map_err(CdcError::io(&self.path))? {
            let path = entry.map_err(CdcError::io(&self.path))?.path();
            let sequence = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
            sequences.extend(
                sequence
                    .filter(|&sequence| sequence < u64::MAX && path == self.file(sequence, part)),
            );
        }
        sequences.sort_unstable();
        Ok(sequences)
    }

    /// The generations, in ascending order.
    pub fn sequences(&self) -> Result<Vec<u64>, CdcError> {
        self.sequences_with(Part::Manifest)
    }

    /// A generation's manifest, if it has one.
    pub fn manifest(&self, sequence: u64) -> Result<Option<Manifest>, CdcError> {
        use std::io::Read;
        let path = self.file(sequence, Part::Manifest);
        let Some(file) = present(fs::File::open(&path)).map_err(CdcError::io(&path))? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        file.take(MAX_MANIFEST_LEN).read_to_end(&mut bytes).map_err(CdcError::io(&path))?;
        let manifest = Manifest::parse(&bytes).map_err(|cause| damaged(&path, cause))?;
        if manifest.sequence != sequence {
            return Err(damaged(&path, format!("it is that of generation {}", manifest.sequence)));
        }
        Ok(Some(manifest))
    }

    /// The manifests from the newest back, read as they are asked for.
    pub fn newest_first(
        &self,
    ) -> Result<impl Iterator<Item = Result<Manifest, CdcError>>, CdcError> {
        Ok(self
            .sequences()?
            .into_iter()
            .rev()
            .filter_map(|sequence| self.manifest(sequence).transpose()))
    }

    /// The generation that `position` is in.
    pub fn find(&self, position: &Position) -> Result<Option<Manifest>, CdcError> {
        self.newest_first()?
            .find(|read| read.as_ref().map_or(true, |manifest| manifest.holds(position)))
            .transpose()
    }

    /// The generation of a position to restore to, or an error that says why there is none.
    pub fn holder(&self, position: &Position) -> Result<Manifest, CdcError> {
        if let Some(manifest) = self.find(position)? {
            return Ok(manifest);
        }
        let message = "the archive does not hold that position: its generation was pruned or lost, or it is of \
                       another history; `mvcc-log changes` on the archive shows those that it holds";
        Err(CdcError::new(self.absent(position)?.kind(), &self.path, message))
    }

    /// The error for a position to resume from that no generation holds.
    pub(crate) fn absent(&self, position: &Position) -> Result<CdcError, CdcError> {
        let newest = self.newest_first()?.next().transpose()?;
        let reached =
            newest.map_or(0, |newest| newest.seal.map_or(newest.boundary, |seal| seal.boundary));
        Ok(if position.highest.0 > reached {
            CdcError::diverged(&self.path, "the position is ahead of this archive")
        } else {
            let cause = "the archive does not hold the position; its generation was pruned or lost";
            CdcError::gap(&self.path, cause)
        })
    }

    /// Opens a part that the manifest promises.
    pub(crate) fn open_part(
        &self,
        sequence: u64,
        part: Part,
    ) -> Result<(PathBuf, fs::File), CdcError> {
        let path = self.file(sequence, part);
        match present(fs::File::open(&path)).map_err(CdcError::io(&path))? {
            Some(file) => Ok((path, file)),
            None if self.manifest(sequence)?.is_none() => {
                Err(CdcError::gap(&path, "this generation was pruned"))
            }
            None => Err(damaged(&path, "it is missing")),
        }
    }

    /// Opens a generation's base, having checked it against the manifest.
    pub fn open_base(&self, manifest: &Manifest) -> Result<(PathBuf, fs::File), CdcError> {
        let (path, file) = self.open_part(manifest.sequence, Part::Base)?;
        if Some(file_checksum(&file).map_err(CdcError::io(&path))?) != manifest.base_checksum {
            return Err(damaged(&path, "its checksum does not match the manifest's"));
        }
        Ok((path, file))
    }

    /// Checks a generation's schema as far as can be done without a key.
    pub fn check_schema(&self, manifest: &Manifest) -> Result<(), CdcError> {
        let (path, file) = self.open_part(manifest.sequence, Part::Schema)?;
        let mut frames = Frames::new(Input::file(file), Limits::default());
        match frames.next_frame().map_err(CdcError::reading(&path))? {
            Some(frame) if frame.header.commit_ts.0 == manifest.boundary => Ok(()),
            _ => Err(damaged(&path, "it does not hold this generation's schema")),
        }
    }

    /// The schema that a generation starts from, and the options that opened it, with the cipher filled in.
    pub fn schema(
        &self,
        manifest: &Manifest,
        options: &ReaderOptions,
    ) -> Result<(Vec<SchemaObject>, ReaderOptions), CdcError> {
        let (path, file) = self.open_part(manifest.sequence, Part::Schema)?;
        let failed = CdcError::reading(&path);
        let mut reader = Reader::new(Input::file(file), options.clone());
        let frame = reader
            .next_transaction()
            .map_err(&failed)?
            .filter(|frame| frame.commit_ts().0 == manifest.boundary);
        let frame =
            frame.ok_or_else(|| damaged(&path, "it does not hold this generation's schema"))?;
        let (mut ops, mut objects) = (frame.ops(), Vec::new());
        while let Some(op) = ops.next_op().map_err(&failed)? {
            if let OpBody::UpsertRow { rowid, record } = op.body {
                objects.push(SchemaObject::from_row(
                    rowid,
                    &SchemaRow::parse(record).map_err(|cause| damaged(&path, cause))?,
                ));
            }
        }
        drop(ops);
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

pub(crate) fn damaged(path: &Path, cause: impl std::fmt::Display) -> CdcError {
    CdcError::new(
        ErrorKind::Corrupt,
        path,
        format!("damaged archive file: {cause}; restore it from a copy of the archive"),
    )
}

/// Whether two schemas have the same rows, down to rowids and root pages. VACUUM changes those and logs nothing.
pub fn same_schema(first: &[SchemaObject], second: &[SchemaObject]) -> bool {
    let rows = |objects| {
        <[SchemaObject]>::iter(objects).map(|row| (row.rowid, row.root_page, row.definition()))
    };
    rows(first).eq(rows(second))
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
