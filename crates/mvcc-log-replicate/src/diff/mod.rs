//! Compares a replica with its source, at the replica's position.

mod expected;

use std::fmt;

use mvcc_log_cdc::{ObjectKind, Position, Rowid, Source, StreamOptions, TableFilter};

pub(crate) use self::expected::Expected;
use crate::{Address, ErrorKind, Lag, ReplicateError, SqliteTarget, TargetState, lag};

/// How many rowids of each kind a difference lists.
const LISTED_ROWIDS: usize = 20;

/// A target whose tables can be read back.
pub(crate) trait Comparable {
    /// Fixes the state that [`compare`](Self::compare) will see, whatever a replicator does meanwhile.
    fn freeze(&mut self) -> Result<Option<TargetState>, ReplicateError>;

    fn compare(&mut self, expected: &Expected) -> Result<Vec<Difference>, ReplicateError>;
}

/// Some rows of a table: how many, and the first few.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowDifferences {
    /// How many rows.
    pub count: u64,
    /// The lowest rowids among them.
    pub rowids: Vec<Rowid>,
}

impl RowDifferences {
    pub(crate) fn add(&mut self, rowid: Rowid) {
        self.count += 1;
        if self.rowids.len() < LISTED_ROWIDS {
            self.rowids.push(rowid);
        }
    }
}

/// One way in which a replica is not what the source was.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum Difference {
    /// An object is missing, extra or defined otherwise, as `detail` says.
    #[non_exhaustive]
    Object { kind: ObjectKind, name: String, detail: &'static str },
    /// Rows that the replica lacks, has in excess, or has with other values.
    #[non_exhaustive]
    Rows { table: String, missing: RowDifferences, extra: RowDifferences, changed: RowDifferences },
    /// `user_version` or `application_id`.
    #[non_exhaustive]
    Header { field: &'static str, source: i32, replica: i32 },
}

impl Difference {
    pub(crate) const MISSING: &str = "missing in the replica";
    pub(crate) const EXTRA: &str = "only in the replica";
    pub(crate) const REDEFINED: &str = "defined otherwise in the replica";

    /// `None` if no row differs.
    pub(crate) fn rows(
        table: &str,
        [missing, extra, changed]: [RowDifferences; 3],
    ) -> Option<Self> {
        (missing.count + extra.count + changed.count > 0).then(|| Self::Rows {
            table: table.to_owned(),
            missing,
            extra,
            changed,
        })
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Object { kind, name, detail } => write!(f, "{kind} {name:?}: {detail}"),
            Self::Header { field, source, replica } => {
                write!(f, "{field}: {source} in the source, {replica} in the replica")
            }
            Self::Rows { table, missing, extra, changed } => {
                let kinds = [
                    (missing, Self::MISSING),
                    (extra, Self::EXTRA),
                    (changed, "with other values"),
                ];
                let parts =
                    kinds.into_iter().filter(|(rows, _)| rows.count > 0).map(|(rows, what)| {
                        let listed: Vec<_> = rows.rowids.iter().map(Rowid::to_string).collect();
                        let more = if rows.count > listed.len() as u64 { ", …" } else { "" };
                        format!("{} {what} (rowid {}{more})", rows.count, listed.join(", "))
                    });
                write!(f, "table {table:?}: {}", parts.collect::<Vec<_>>().join("; "))
            }
        }
    }
}

/// What [`diff`] found.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiffReport {
    /// The replica's position, at which the two were compared.
    pub position: Position,
    /// How far that is behind the source. Being behind is no difference.
    pub lag: Lag,
    /// Empty if the replica is what the source was at that position.
    pub differences: Vec<Difference>,
}

/// Compares the replica with what the source held at the replica's position. Neither is written.
///
/// A filter in `options` narrows the replica's own. If a checkpoint has removed the position, there is
/// nothing to compare with, and the error is a gap.
pub fn diff(
    source: &Source,
    address: &Address,
    options: &StreamOptions,
) -> Result<DiffReport, ReplicateError> {
    let mut target: Box<dyn Comparable> = match address {
        Address::Sqlite(path) => Box::new(SqliteTarget::new(path)),
        #[cfg(feature = "postgres")]
        Address::Postgres(address) => Box::new(crate::postgres::PostgresTarget::new(address)),
        #[cfg(feature = "nats")]
        Address::Nats(_) => {
            let message = "a stream holds events, not tables to compare; use `mvcc-log status`";
            return Err(ReplicateError::new(ErrorKind::Refused, address, message));
        }
    };
    let refuse = |message: &str| ReplicateError::new(ErrorKind::Refused, address, message);
    let state = target
        .freeze()?
        .ok_or_else(|| refuse("it is no replica yet; run `mvcc-log replicate` first"))?;
    let is_narrowed = options.filter.included().next().is_some();
    let mut options = options.clone();
    let held: TableFilter = state.selection.filter().map_err(|error| refuse(&error.to_string()))?;
    options.filter = options.filter.within(held);
    let lag = lag(source, state.position, &options)?;
    if let Lag::Gap(reason) = &lag {
        let message = format!(
            "it is behind a checkpoint, so the source no longer shows its position ({reason}); run `mvcc-log replicate` first"
        );
        return Err(ReplicateError::new(
            ErrorKind::Source(mvcc_log_cdc::ErrorKind::Gap),
            address,
            message,
        ));
    }
    let expected = Expected::at(source, state.position, &options)?;
    if is_narrowed && expected.objects().is_empty() {
        return Err(refuse(
            "no table that it replicates matches --table, so nothing was compared; check the pattern",
        ));
    }
    Ok(DiffReport { position: state.position, lag, differences: target.compare(&expected)? })
}
