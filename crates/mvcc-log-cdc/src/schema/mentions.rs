//! Says once what a stream leaves out of the objects that its consumer wants, or passes on undecoded.

use std::collections::HashSet;

use mvcc_log_format::ObjectKind;

use super::SchemaObject;
use crate::{Affinity, Column, Notice, StreamOptions, TableFilter};

pub(super) const SEQUENCE: &str = "__turso_internal_seq_";
/// No user can create a name with these prefixes.
const ENGINES_OWN: [&str; 2] = ["sqlite_", "__turso_internal_"];
/// The other tables that Turso makes, each with a column that a user's namesake would hardly have.
const MADE_BY_TURSO: [(&str, &str); 3] = [
    ("turso_cdc", "change_type"),
    ("turso_cdc_version", "version"),
    ("turso_sync_last_change_id", "client"),
];
/// The most names that are remembered, since a log can bring any number. Beyond that, a notice may come again.
const REMEMBERED: usize = 65_536;

#[derive(Clone)]
pub(crate) struct Mentions {
    filter: TableFilter,
    as_stored: bool,
    given: HashSet<String>,
}

impl Mentions {
    pub(super) fn new(options: &StreamOptions) -> Self {
        Self { filter: options.filter.clone(), as_stored: options.as_stored, given: HashSet::new() }
    }

    pub(super) fn note(&mut self, object: &SchemaObject, notices: &mut Vec<Notice>) {
        if self.given.len() > REMEMBERED {
            self.given.clear();
        }
        let mut due = about(object);
        // Without `as_stored`, an undecodable column is refused or left out, and needs no notice.
        due.retain(|_| self.as_stored || object.is_reserved());
        if object.is_virtual_table() {
            due.push(Notice::VirtualTable { table: object.name().to_owned() });
        }
        let due = due.into_iter().filter(|_| self.filter.keeps(object.name_for_filter()));
        notices.extend(due.filter(|notice| self.given.insert(notice.to_string())));
    }

    /// Tells of each column whose new type reads the same bytes otherwise. The engine rewrites a column only if its
    /// affinity changes, and every stored form is a blob.
    pub(super) fn note_alter(
        &self,
        old: &SchemaObject,
        new: &SchemaObject,
        notices: &mut Vec<Notice>,
    ) {
        let (before, after) = (columns_of(old), columns_of(new));
        let form = |column: &Column| match column.has_stored_form() {
            true => Some(Some((column.decoded_as, column.array_dimensions()))),
            false => (column.affinity() == Affinity::Blob).then_some(None),
        };
        for (earlier, column) in before.iter().zip(after) {
            // After a dropped column the others move up, and every row is rewritten.
            let has_moved = column.name() != earlier.name()
                && before.iter().any(|other| other.name() == column.name());
            if form(earlier).zip(form(column)).is_some_and(|(was, is)| was != is)
                && !has_moved
                && self.filter.keeps(new.name())
            {
                notices.push(Notice::TypeChangedInPlace {
                    table: new.name().to_owned(),
                    column: column.name().to_owned(),
                });
            }
        }
    }
}

/// The notices about an object.
pub(crate) fn about(object: &SchemaObject) -> Vec<Notice> {
    if object.is_reserved() {
        return Vec::from_iter(about_reserved(object));
    }
    let notices = columns_of(object).iter().filter_map(|column| {
        let (table, name) = (object.name(), column.name());
        if column.undecodable.is_some() {
            let type_name = column.declared_type().to_owned();
            return Some(Notice::TypeAsStored {
                table: table.into(),
                column: name.into(),
                type_name,
            });
        }
        column
            .has_raw_default
            .then(|| Notice::DefaultAsStored { table: table.into(), column: name.into() })
    });
    notices.collect()
}

fn columns_of(object: &SchemaObject) -> &[Column] {
    object.table().and_then(|table| table.columns()).unwrap_or_default()
}

fn about_reserved(object: &SchemaObject) -> Option<Notice> {
    let (name, sql) = (object.name(), object.sql()?);
    let is_engines = |name: &str| ENGINES_OWN.iter().any(|prefix| name.starts_with(prefix));
    let is_tursos = |&(own, column): &(&str, &str)| name == own && sql.contains(column);
    match name.strip_prefix(SEQUENCE) {
        // The sequence behind AUTOINCREMENT has a reserved name itself.
        Some(sequence) => (object.kind() == ObjectKind::Table && !is_engines(sequence))
            .then(|| Notice::SequenceLeftOut { name: sequence.to_owned() }),
        None => (mvcc_log_format::is_reserved_name(name)
            && !is_engines(name)
            && !MADE_BY_TURSO.iter().any(is_tursos))
        .then(|| Notice::ReservedName { kind: object.kind(), name: name.to_owned() }),
    }
}
