//! The foreign keys that a table declares.

use crate::schema::{TableDefinition, lower_case};

/// One column of a foreign key. Names are in lower case.
#[derive(Clone)]
pub(super) struct Reference {
    pub(super) column: String,
    pub(super) parent: String,
    /// The parent's column, if it is named. Otherwise it is the one at `place` in the parent's primary key.
    pub(super) parent_column: Option<String>,
    pub(super) place: usize,
}

pub(super) fn references_in(sql: &str) -> Vec<Reference> {
    if !sql.to_ascii_uppercase().contains("REFERENCES") {
        return Vec::new();
    }
    let Some(definition) = TableDefinition::parse(sql) else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for (columns, clause) in definition.foreign_keys() {
        found.extend(columns.iter().enumerate().map(|(place, column)| Reference {
            column: lower_case(column),
            parent: lower_case(&clause.tbl_name),
            parent_column: clause.columns.get(place).map(|named| lower_case(&named.col_name)),
            place,
        }));
    }
    found
}
