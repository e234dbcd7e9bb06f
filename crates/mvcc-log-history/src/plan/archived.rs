//! Plans that go through an archive, and on into the live log if the source has one.

use std::sync::Arc;

use mvcc_log_format::{CommitTs, Salt};
use mvcc_log_reader::{Input, ReadAt};

use super::{Feed, Generation, History, Plan, Snapshot, Supply};
use crate::archive::{Archive, Manifest, Part, damaged};
use crate::capture::Need;
use crate::database::Scope;
use crate::{Base, DatabaseImage, ErrorKind, HistoryError, Position, SourceKind, Start};

impl History {
    pub(super) fn plan_with_archive(
        &self,
        archive: &Archive,
        start: Start,
    ) -> Result<Plan, HistoryError> {
        let has_database = self.source.kind() == SourceKind::Database;
        let last = match self.options.until {
            // The archive does not hold the position to stop at, so only the live log can.
            Some(until) if has_database && archive.find(&until)?.is_none() => {
                return self.plan_live(start);
            }
            until => until.map(|until| archive.holder(&until)).transpose()?,
        };
        let (first, resume) = match start {
            Start::Log => (oldest(archive)?, None),
            Start::Now if has_database => return self.plan_live(start),
            Start::Now => {
                (archive.newest_first()?.next().unwrap_or_else(|| oldest(archive))?, None)
            }
            Start::LatestSnapshot if has_database && last.is_none() => {
                return self.plan_live(start);
            }
            Start::LatestSnapshot => (find_base(archive, last.as_ref(), false)?, None),
            Start::Snapshot => (find_base(archive, last.as_ref(), true)?, None),
            Start::After(position) => match archive.find(&position)? {
                Some(manifest) if position.log.is_some() => (manifest, Some(position)),
                Some(manifest) => (self.confirm_saltless(archive, manifest, &position)?, None),
                None if has_database && last.is_none() => return self.plan_live(start),
                None => return Err(archive.absent(&position)?),
            },
        };
        if let Some(last) = &last {
            self.check_until(archive, last, &first, &resume.unwrap_or(first.start()))?;
        }
        let snapshot = match start {
            Start::Snapshot | Start::LatestSnapshot => Some(self.open_base(archive, &first)?),
            _ => None,
        };
        match self.generation(archive, first.sequence, None) {
            // The database was checkpointed without the archive, so its file is the only base that leads to the end.
            Err(error) if error.kind() == ErrorKind::Gap && snapshot.is_some() && has_database => {
                self.plan_live(start)
            }
            generation => Ok(Plan { generation: generation?, snapshot, resume }),
        }
    }

    /// The generation of this number, from the archive if it is sealed and else from the live log.
    pub(crate) fn generation(
        &self,
        archive: &Archive,
        sequence: u64,
        previous: Option<&Manifest>,
    ) -> Result<Generation, HistoryError> {
        loop {
            let manifest = archive.manifest(sequence)?;
            match (&manifest, previous) {
                (Some(manifest), Some(previous)) if !manifest.continues(previous) => {
                    return Err(broken(archive, sequence));
                }
                (Some(manifest @ Manifest { seal: Some(_), .. }), _) => {
                    return self.archived_generation(archive, manifest);
                }
                _ => {}
            }
            let is_newest = archive.sequences()?.last().is_none_or(|&newest| newest <= sequence);
            let live = (is_newest && self.source.kind() == SourceKind::Database)
                .then(|| self.capture(Need::Nothing))
                .transpose()?;
            // The engine's process may have sealed it meanwhile.
            if archive.manifest(sequence)? != manifest {
                continue;
            }
            if !is_newest {
                return Err(broken(archive, sequence));
            }
            let Some((database, capture)) = live else {
                return self.awaited_generation(archive, sequence, manifest, previous);
            };
            let sealed_at = previous.and_then(|previous| previous.seal).map(|seal| seal.boundary);
            let expected =
                CommitTs(manifest.as_ref().map(|open| open.boundary).or(sealed_at).unwrap_or(0));
            let same_log = manifest.as_ref().map(|open| capture.log.salt == Some(Salt(open.salt)));
            if capture.base.boundary < expected {
                return Err(HistoryError::diverged(
                    self.source.path(),
                    "the archive is ahead of this database",
                ));
            }
            let is_at_boundary = capture.base.boundary == expected;
            return match (manifest, same_log) {
                (None, _) if is_at_boundary => {
                    self.live_generation(database, &capture, Some(expected), None)
                }
                (Some(open), Some(true)) => {
                    let (schema, _) = archive.schema(&open, &self.options.reader)?;
                    let live = self.live_generation(database, &capture, Some(expected), None)?;
                    if is_at_boundary && schema == capture.base.schema {
                        return Ok(live);
                    }
                    // A checkpoint or a VACUUM has moved the tables, and the log is not cut yet. It is whole, and
                    // the archive has the schema that it and its base start from.
                    Ok(Generation {
                        schema: Some(schema),
                        start: open.start(),
                        is_in_wal: false,
                        later_base: Some(Base { is_in_wal: false, ..capture.base.clone() }),
                        ..live
                    })
                }
                _ => Err(HistoryError::gap(
                    self.source.path(),
                    "the database was checkpointed without its archive",
                )),
            };
        }
    }

    fn archived_generation(
        &self,
        archive: &Archive,
        manifest: &Manifest,
    ) -> Result<Generation, HistoryError> {
        let (schema, reader_options) = archive.schema(manifest, &self.options.reader)?;
        let (path, file) = archive.open_part(manifest.sequence, Part::Log)?;
        Ok(Generation {
            len: file.size().map_err(HistoryError::io(&path))?,
            path,
            input: Input::file(file),
            reader_options,
            schema: Some(schema),
            start: manifest.start(),
            is_in_wal: false,
            later_base: None,
            feed: Feed(Supply::Archive(manifest.clone())),
            warnings: Vec::new(),
        })
    }

    /// Stands in for a generation whose log is still the live one, which an archive alone cannot show.
    fn awaited_generation(
        &self,
        archive: &Archive,
        sequence: u64,
        manifest: Option<Manifest>,
        previous: Option<&Manifest>,
    ) -> Result<Generation, HistoryError> {
        let schema =
            manifest.as_ref().map(|open| archive.schema(open, &self.options.reader)).transpose()?;
        let (schema, reader_options) =
            schema.unwrap_or_else(|| (Arc::default(), self.options.reader.clone()));
        Ok(Generation {
            path: archive.file(sequence, Part::Log),
            input: Input::slice(&[]),
            len: 0,
            reader_options,
            schema: Some(schema),
            start: manifest.map_or(super::bare_start(None), |open| open.start()),
            is_in_wal: false,
            later_base: None,
            feed: Feed(Supply::Awaited(sequence, previous.cloned())),
            warnings: Vec::new(),
        })
    }

    /// A generation's base, checked against its manifest.
    pub fn open_base(
        &self,
        archive: &Archive,
        manifest: &Manifest,
    ) -> Result<Snapshot, HistoryError> {
        let (path, file) = archive.open_base(manifest)?;
        let image = DatabaseImage::new(&path, file, None, &self.options)?;
        let base = image.base()?;
        Ok(Snapshot { image, base, is_whole: true })
    }

    /// A position at an empty log fits any generation with its boundary. After a break, that is not evidence enough.
    fn confirm_saltless(
        &self,
        archive: &Archive,
        manifest: Manifest,
        position: &Position,
    ) -> Result<Manifest, HistoryError> {
        if manifest.previous.is_none() {
            let Snapshot { image, base, .. } = self.open_base(archive, &manifest)?;
            let scope = position.fingerprint.map_or(Scope::ALL, |fingerprint| fingerprint.scope);
            if image.fingerprint(&base, scope, || true)? != position.fingerprint {
                return Err(broken(archive, manifest.sequence));
            }
        }
        Ok(manifest)
    }

    fn check_until(
        &self,
        archive: &Archive,
        last: &Manifest,
        first: &Manifest,
        from: &Position,
    ) -> Result<(), HistoryError> {
        if last.sequence < first.sequence {
            return Err(self.until_is_behind());
        }
        let (path, log): (_, Arc<dyn ReadAt>) = match (last.seal, self.source.kind()) {
            (Some(_), _) => archive.open_part(last.sequence, Part::Log)?,
            (None, SourceKind::Database) => self
                .capture(Need::Nothing)
                .map(|(database, capture)| (database.log_path, capture.log.bytes))?,
            (None, _) => (archive.file(last.sequence, Part::Log), Arc::new(Vec::new())),
        };
        self.check_until_in(
            &path,
            log,
            &if last.sequence == first.sequence { *from } else { last.start() },
        )
    }
}

fn oldest(archive: &Archive) -> Result<Manifest, HistoryError> {
    let manifests = archive
        .sequences()?
        .into_iter()
        .filter_map(|sequence| archive.manifest(sequence).transpose());
    manifests
        .into_iter()
        .next()
        .unwrap_or_else(|| Err(damaged(archive.path(), "it has no generation")))
}

/// A base from which history is unbroken up to `last`, or up to the end: the oldest such, or the newest.
fn find_base(
    archive: &Archive,
    last: Option<&Manifest>,
    oldest: bool,
) -> Result<Manifest, HistoryError> {
    let (mut found, mut later) = (None, None::<Manifest>);
    for manifest in archive.newest_first()? {
        let manifest = manifest?;
        if last.is_some_and(|last| manifest.sequence > last.sequence) {
            continue;
        }
        if later.is_some_and(|later| !later.continues(&manifest)) || (found.is_some() && !oldest) {
            break;
        }
        if manifest.base_checksum.is_some() {
            found = Some(manifest.clone());
        }
        later = Some(manifest);
    }
    found.ok_or_else(|| {
        damaged(archive.path(), "a generation is missing, so no base leads to the end")
    })
}

fn broken(archive: &Archive, sequence: u64) -> HistoryError {
    HistoryError::gap(
        archive.path(),
        format!(
            "history breaks at generation {sequence}: it was pruned, or the database was checkpointed without its archive"
        ),
    )
}
