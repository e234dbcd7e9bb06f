//! Finds what the user has added: whatever the catalog does not list as the source's.

use mvcc_log_cdc::ObjectKind;
use rusqlite::Connection;

use super::definition::{Definition, part_at};
use crate::error::Fault;
use crate::sqlite::objects::{self, ObjectKey, Recorded};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Column,
    ForeignKey,
    /// A table of the source's that the user has made anew with further clauses, which cannot be carried over.
    Clauses,
    Object(ObjectKind),
}

impl Kind {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Column => "column",
            Self::ForeignKey => "foreign key",
            Self::Clauses => "version",
            Self::Object(kind) => kind.as_str(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Addition {
    pub(super) kind: Kind,
    /// The table or view that it belongs to; for a table or view, its own name.
    pub(super) table: String,
    /// A foreign key goes by its SQL.
    pub(super) name: String,
    pub(super) sql: String,
    /// The place of a column or foreign key among the parts of its table's statement.
    pub(super) place: Option<usize>,
}

impl Addition {
    pub(super) fn is_on(&self, table: &str) -> bool {
        self.table.eq_ignore_ascii_case(table)
    }

    /// Whether it is in its table's CREATE statement.
    pub(super) fn is_part_of_table(&self) -> bool {
        !matches!(self.kind, Kind::Object(_))
    }

    pub(super) fn stands_alone(&self) -> bool {
        matches!(self.kind, Kind::Object(ObjectKind::Table | ObjectKind::View))
    }

    pub(super) fn key(&self) -> Option<ObjectKey> {
        let Kind::Object(kind) = self.kind else { return None };
        Some((kind, self.name.to_ascii_lowercase()))
    }
}

pub(super) fn survey(db: &Connection) -> Result<Vec<Addition>, Fault> {
    let (recorded, mut additions) = (objects::catalog(db)?, Vec::new());
    for (key, held) in objects::present(db)? {
        let mut add = |kind, name: &str, sql: &str, place| {
            additions.push(Addition {
                kind,
                table: held.table.clone(),
                name: name.to_owned(),
                sql: sql.to_owned(),
                place,
            });
        };
        match recorded.get(&key) {
            None | Some(Recorded { left_out: true, .. }) => {
                add(Kind::Object(key.0), &held.name, &held.sql, None)
            }
            Some(Recorded { sql: Some(source), .. }) if key.0 == ObjectKind::Table => {
                let definition = Definition::of(&held.sql, source);
                for (place, name) in &definition.added {
                    let sql = part_at(&held.sql, *place).unwrap_or_default();
                    let kind = if name.is_some() { Kind::Column } else { Kind::ForeignKey };
                    add(kind, name.as_ref().unwrap_or(&sql), &sql, Some(*place));
                }
                if definition.has_other_clauses {
                    add(Kind::Clauses, &held.name, &held.sql, None);
                }
            }
            Some(_) => {}
        }
    }
    Ok(additions)
}
