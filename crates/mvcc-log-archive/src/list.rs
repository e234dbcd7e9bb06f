//! What an archive can restore.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use mvcc_log_history::archive::{Archive, Archived, Index, Numbers, Part, Time, start_in};
use mvcc_log_history::{HistoryError, Position};
use mvcc_log_reader::Key;
use mvcc_log_store::{Listed, Location, present};

use crate::ArchiveError;
use crate::lease::known_until;
use crate::parallel::in_parallel;

/// How many folders deep archives are looked for.
const MAX_DEPTH: usize = 3;

/// History with no break or fork in it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// Its timeline, counted from 1.
    pub timeline: u64,
    /// Set if it begins that timeline.
    pub fork: Option<Forked>,
    /// The position that it starts from.
    pub first: Position,
    /// The position after its last commit.
    pub last: Position,
    /// When it begins, and the last time at which it is known to have had every commit. Format 1 has no times.
    pub times: Option<(SystemTime, SystemTime)>,
    /// The first position that [`restore`](crate::restore) can reach, with its time. It is later than `first` if
    /// checkpoints came while the first pages were being stored.
    pub restorable_from: Option<(Position, Option<SystemTime>)>,
    /// Its generations. Each checkpoint starts one.
    pub generations: u64,
    /// How often the engine changed the schema's SQL with no commit. A stream of changes has a gap at each.
    pub redefinitions: u64,
    /// Its bases.
    pub bases: u64,
    /// The stored size of its frames and pages.
    pub bytes: u64,
}

/// Where a timeline has left another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Forked {
    /// That other one.
    pub parent: u64,
    /// The last commit that both have. It is known if a restore led there.
    pub commit: Option<u64>,
}

/// What [`list`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Listing {
    /// The oldest first. Between any two there is a break or a fork.
    pub spans: Vec<Span>,
    /// How many objects the archive has.
    pub objects: u64,
    /// Their size.
    pub bytes: u64,
    /// Objects that are missing or cannot be understood. Only a verification finds damage inside the others.
    pub damage: Vec<HistoryError>,
}

/// Whether anything was ever backed up to this folder or URL. A store that cannot be asked is an error.
pub fn exists(path: &Path) -> Result<bool, ArchiveError> {
    let store = Location::parse(path)?.open(0)?;
    let objects = present(store.list()).map_err(HistoryError::io(path))?;
    Ok(objects.iter().flatten().any(holds_history))
}

fn holds_history(object: &Listed) -> bool {
    Numbers::parse(&object.name).is_some()
        || start_in(&object.name).is_some()
        || Part::Manifest.sequence_in(&object.name).is_some()
}

/// The archives at this place or up to three folders below it, in order.
pub fn find_archives(path: &Path) -> Result<Vec<PathBuf>, ArchiveError> {
    let (mut found, mut level) = (Vec::new(), vec![Location::parse(path)?]);
    for _ in 0..=MAX_DEPTH {
        let look = |place: &Location| {
            if exists(&place.to_path())? {
                return Ok(None);
            }
            let folders = folders_in(place)?.into_iter().filter(|name| !name.starts_with('.'));
            Ok::<_, ArchiveError>(Some(Vec::from_iter(folders.map(|name| place.join(&name)))))
        };
        let places = std::mem::take(&mut level);
        for (place, below) in places.iter().zip(in_parallel(&places, look)) {
            match below? {
                Some(below) => level.extend(below),
                None => found.push(place.to_path()),
            }
        }
    }
    found.sort();
    Ok(found)
}

/// The names of the folders at a place; none if it does not exist.
pub fn folders_in(place: &Location) -> Result<Vec<String>, ArchiveError> {
    let store = place.open(0)?;
    Ok(present(store.folders()).map_err(HistoryError::io(store.location()))?.unwrap_or_default())
}

/// The last time at which the archive could restore every commit of its database; `None` if it does not tell. If that
/// is longer ago than `wanted`, this waits for the next word from a backup that runs.
pub fn complete_at(
    archive: &Archive,
    wanted: Duration,
) -> Result<Option<SystemTime>, ArchiveError> {
    let wanted = SystemTime::now().checked_sub(wanted).map_or(Time(0), Time::before);
    let (said, index) = (known_until(archive, wanted)?, archive.index()?);
    let newest = index.generations.iter().rfind(|generation| index.has_image(generation));
    let said = said.filter(|_| newest.map(Archived::sequence) == Some(index.last_sequence));
    Ok(said.max(newest.and_then(|it| Some(it.recorded.as_ref()?.confirmed_at))).map(Into::into))
}

/// Lists the archive in a folder or at a URL. It needs no key of the database.
pub fn list(path: &Path) -> Result<Listing, ArchiveError> {
    list_sealed(path, None)
}

/// Lists an archive that may be sealed.
pub fn list_sealed(path: &Path, key: Option<&Key>) -> Result<Listing, ArchiveError> {
    let archive = Archive::open(path, key)?;
    let index = archive.index()?;
    Ok(Listing {
        spans: index.spans().filter_map(|generations| span(&index, generations)).collect(),
        objects: index.objects.len() as u64,
        bytes: index.objects.iter().map(|object| object.len).sum(),
        damage: index.damage().map(|damage| archive.explain(damage)).collect(),
    })
}

fn span(index: &Index, generations: &[Archived]) -> Option<Span> {
    let began = |generation: &Archived| {
        generation.recorded.as_ref().map(|recorded| recorded.begin.time.into())
    };
    let holds = |name: &str| {
        let mut sequences = Part::ALL.iter().filter_map(|part| part.sequence_in(name));
        sequences
            .any(|sequence| generations.binary_search_by_key(&sequence, Archived::sequence).is_ok())
    };
    let files = index.objects.iter().filter(|object| holds(&object.name)).map(|object| object.len);
    let last =
        generations.iter().rfind(|generation| generation.has_commits()).or(generations.last())?;
    let first = generations.first()?;
    let sequences = first.sequence()..=generations.last()?.sequence();
    let mut stretches =
        index.stretches.all().iter().filter(|it| sequences.contains(it.generations().end()));
    let from = stretches.clone().next().map(|first| first.from);
    let fork = first.begin().and_then(|begin| begin.fork);
    let restorable = generations.iter().find(|generation| index.has_image(generation));
    Some(Span {
        timeline: first.timeline(),
        fork: fork.map(|fork| Forked { parent: fork.parent, commit: fork.commit }),
        first: first.start(),
        last: last.last_position(),
        times: from.zip(stretches.next_back()).map(|(from, last)| (from.into(), last.to.into())),
        restorable_from: restorable.map(|it| (it.start(), began(it).max(from.map(Into::into)))),
        generations: generations.len() as u64,
        redefinitions: generations[1..].iter().filter(|later| !later.is_linked).count() as u64,
        bases: generations.iter().filter(|it| it.manifest.base_checksum.is_some()).count() as u64,
        bytes: generations.iter().map(|it| it.stored_len_in(|_| true)).chain(files).sum(),
    })
}
