//! Reads archives of format 1, which have a few files for each generation. Nothing writes them any more.

use std::sync::Arc;

use mvcc_log_format::{CommitTs, Salt};
use mvcc_log_reader::{Frames, Input, Limits};
use mvcc_log_store::Listed;

use super::segment::Unreadable;
use super::{Archive, Archived, Index, Manifest, Opened, damaged, file_checksum};
use crate::HistoryError;

const FORMAT: u32 = 1;
const MAX_MANIFEST_LEN: usize = 64 * 1024;

/// One of a generation's files in format 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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

    /// The name of this part of a generation.
    pub fn name(self, sequence: u64) -> String {
        format!("{sequence:010}.{}", self.extension())
    }

    /// The generation whose part has this name.
    pub fn sequence_in(self, name: &str) -> Option<u64> {
        let sequence = name.split_once('.')?.0.parse().ok()?;
        (sequence < u64::MAX && name == self.name(sequence)).then_some(sequence)
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Manifest => "manifest",
            Self::Schema => "schema",
            Self::Log => "log",
            Self::Base => "base",
        }
    }
}

impl Archive {
    /// Adds the generations that have a manifest among `objects`.
    pub(super) fn add_manifests(
        &self,
        index: &mut Index,
        objects: &[Listed],
        earlier: Option<&Index>,
    ) -> Result<(), HistoryError> {
        for object in objects {
            let Some(sequence) = Part::Manifest.sequence_in(&object.name) else { continue };
            // A manifest changes only when it is sealed, which changes its length.
            let known = earlier.filter(|earlier| earlier.objects.binary_search(object).is_ok());
            let known = known.and_then(|earlier| earlier.get(sequence));
            let manifest =
                match known.filter(|known| known.recorded.is_none() && known.end.is_some()) {
                    Some(sealed) => Ok(sealed.manifest.clone()),
                    None => self.read_manifest(sequence),
                };
            let generation = self.as_damage(&object.name, manifest)?.map(|manifest| Archived {
                salt: Some(Salt(manifest.salt)),
                end: manifest.end(),
                highest: CommitTs(manifest.seal.map_or(manifest.boundary, |seal| seal.boundary)),
                is_linked: (index.generations.last())
                    .is_some_and(|earlier| manifest.continues(&earlier.manifest)),
                damage_before: None,
                sound_from: 0,
                state_since: 0,
                recorded: None,
                manifest,
            });
            match generation {
                Ok(generation) => index.push(generation),
                Err(damage) => index.note(damage),
            }
        }
        Ok(())
    }

    /// The stored form is a line of JSON, and a line with its CRC32C.
    fn read_manifest(&self, sequence: u64) -> Result<Manifest, Unreadable> {
        let mut bytes = vec![0; MAX_MANIFEST_LEN];
        let length =
            self.store.open(&Part::Manifest.name(sequence))?.read_fully_at(&mut bytes, 0)?;
        let cause = match super::note::parse::<Manifest>(&bytes[..length]) {
            Ok(Manifest { format, .. }) if format != FORMAT => {
                format!("it has format {format}, which has no manifests")
            }
            Ok(other) if other.sequence != sequence => {
                format!("it is that of generation {}", other.sequence)
            }
            Ok(manifest) => return Ok(manifest),
            Err(cause) => cause,
        };
        Err(Unreadable::Damaged(cause))
    }

    /// A generation's log, which counts only once its manifest is sealed.
    pub(super) fn open_format_1_log(&self, generation: &Archived) -> Result<Opened, HistoryError> {
        if generation.end.is_some() {
            return self.open_part(generation, Part::Log);
        }
        Ok((self.path().join(Part::Log.name(generation.sequence())), Arc::new(Vec::new())))
    }

    /// A generation's schema, checked against its manifest.
    pub(super) fn open_format_1_schema(
        &self,
        generation: &Archived,
    ) -> Result<Opened, HistoryError> {
        let (path, file) = self.open_part(generation, Part::Schema)?;
        let frame = Frames::new(Input::file(file.clone()), Limits::default()).next_frame();
        match frame.map_err(HistoryError::reading(&path))? {
            Some(frame) if frame.header.commit_ts == generation.boundary() => Ok((path, file)),
            _ => Err(damaged(&path, "it does not hold this generation's schema")),
        }
    }

    /// A generation's base, checked against its manifest.
    pub(super) fn open_format_1_base(&self, generation: &Archived) -> Result<Opened, HistoryError> {
        let (path, file) = self.open_part(generation, Part::Base)?;
        if Some(file_checksum(&file).map_err(HistoryError::io(&path))?)
            != generation.manifest.base_checksum
        {
            return Err(damaged(&path, "its checksum does not match the manifest's"));
        }
        Ok((path, file))
    }

    fn open_part(&self, generation: &Archived, part: Part) -> Result<Opened, HistoryError> {
        let name = part.name(generation.sequence());
        let object =
            self.store.open(&name).map_err(|error| self.unreadable(&name, error.into()))?;
        Ok((self.path().join(name), object))
    }
}
