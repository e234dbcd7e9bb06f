//! Tells a missed checkpoint from another database at the same path.
//!
//! Nothing in Turso's files identifies a database. So a target remembers the file that it was read from and an outline
//! of its tables, and a snapshot has to fit both before it replaces the target's rows.

use std::collections::BTreeMap;
use std::fmt::Display;

use mvcc_log_cdc::{CdcError, Position, Source, SourceKind, StreamOptions, Table};
use mvcc_log_format::checksum;
use mvcc_log_history::FileStamp;
use serde_json::{Value, json};

use crate::error::Fault;
use crate::{ErrorKind, Origin, Remedy, ReplicateError};

/// An outline is stored with every commit, so it has only a sample of a large schema.
const MAX_SAMPLED_TABLES: usize = 32;

/// What a target remembers of its database, as part of its [`Origin`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) file: Option<FileStamp>,
    pub(crate) outline: Option<Outline>,
}

impl Identity {
    pub(crate) fn to_json(&self) -> Value {
        let outline = self.outline.as_ref().map(|Outline { version, count, tables }| {
            json!([version, count, Vec::from_iter(tables)])
        });
        json!({ "file": self.file, "outline": outline })
    }

    /// What is missing counts as unknown, as in a target that an earlier version wrote.
    pub(crate) fn from_json(stored: &Value) -> Self {
        let outline = serde_json::from_value::<(_, _, Vec<_>)>(stored["outline"].clone()).ok();
        Self {
            file: serde_json::from_value(stored["file"].clone()).ok(),
            outline: outline.map(|(version, count, tables)| Outline {
                version,
                count,
                tables: BTreeMap::from_iter(tables),
            }),
        }
    }
}

/// A database's tables at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Outline {
    /// How many changes the schema had had by then, at least.
    pub(crate) version: u32,
    count: usize,
    /// A digest of each table's name, and one of its columns' names.
    tables: BTreeMap<u32, u32>,
}

impl Outline {
    pub(crate) fn new<'a>(version: u32, tables: impl Iterator<Item = &'a Table>) -> Self {
        let digest = |seed, name: &str| checksum(seed, name.to_ascii_lowercase().as_bytes());
        let tables = tables.map(|table| {
            let columns = table.columns().unwrap_or_default().iter();
            (digest(0, table.name()), columns.fold(0, |seed, column| digest(seed, column.name())))
        });
        let tables = BTreeMap::from_iter(tables);
        Self { version, count: tables.len(), tables }
    }

    /// The part that a target stores.
    pub(crate) fn sampled(self) -> Self {
        Self { tables: self.tables.into_iter().take(MAX_SAMPLED_TABLES).collect(), ..self }
    }

    /// Whether `later` has one of these tables, by name or, after a rename, by columns. True if this outline is empty.
    pub(crate) fn shares_a_table_with(&self, later: &Self) -> bool {
        let is_shared = |(name, columns)| {
            later.tables.contains_key(name) || later.tables.values().any(|other| other == columns)
        };
        self.tables.is_empty() || self.tables.iter().any(is_shared)
    }

    /// Whether the schema's version has risen enough to explain `later`. Each statement raises it by one, and takes
    /// away at most one table's definition and brings at most one.
    pub(crate) fn can_become(&self, later: &Self) -> bool {
        let is_gone = |&(name, columns): &(&u32, &u32)| later.tables.get(name) != Some(columns);
        let gone = self.tables.iter().filter(is_gone).count();
        let new = (later.count + gone).saturating_sub(self.count);
        later.version.checked_sub(self.version).is_some_and(|rise| rise as usize >= gone.max(new))
    }
}

/// Refuses a source whose database file is not the one on record, unless its history has `position`. Otherwise gives the
/// file to have on record from now on.
pub(crate) fn check_file(
    source: &Source,
    held: &Origin,
    position: Option<Position>,
    options: &StreamOptions,
    target: impl Display,
) -> Result<Option<FileStamp>, ReplicateError> {
    let now = match (held.identity.file, file_of(source)?) {
        (Some(then), Some(now)) if !then.is_same_file(&now) => now,
        (then, now) => return Ok(then.or(now)),
    };
    // A source that the user has named is known by that name, so it may move to another file.
    let Some(position) = position.filter(|_| held.name.is_none()) else { return Ok(Some(now)) };
    if is_backed_up_since(source, &now, &position)? || held.is_proved(source, position, options)? {
        return Ok(Some(now));
    }
    let sign = "it is another file, and nothing in its log proves the target's position";
    Err(another_database(source, sign, target))
}

/// The source's database file. For an archive, that is the file that its backup read last.
fn file_of(source: &Source) -> Result<Option<FileStamp>, CdcError> {
    match (source.kind(), source.archive()) {
        (SourceKind::Database, _) => FileStamp::of(source.path()),
        (_, Some(archive)) => Ok(archive.index()?.file),
        _ => Ok(None),
    }
}

/// Whether one archive has both `position` and `file`. Its backup has then taken them for one database, as it does
/// after a restore.
fn is_backed_up_since(
    source: &Source,
    file: &FileStamp,
    position: &Position,
) -> Result<bool, CdcError> {
    let Some(archive) = source.archive() else { return Ok(false) };
    let index = archive.index()?;
    let has_position = index.holders(position).next().is_some() || index.has_forked_since(position);
    Ok(has_position && index.file.is_some_and(|last| last.is_same_file(file)))
}

/// Whether the source's archive has recorded that its database was set back, perhaps to before `position`.
pub(crate) fn is_set_back_since(source: &Source, position: &Position) -> Result<bool, CdcError> {
    source.archive().map_or(Ok(false), |archive| Ok(archive.index()?.has_forked_since(position)))
}

pub(crate) fn another_database(
    source: &Source,
    sign: &str,
    target: impl Display,
) -> ReplicateError {
    let cause = format!("it holds another database than {}: {sign}", source.path().display());
    let kind = ErrorKind::Source(mvcc_log_cdc::ErrorKind::Diverged);
    Fault::new(kind, cause).advise(Remedy::SameSourceOrResync).about(target)
}
