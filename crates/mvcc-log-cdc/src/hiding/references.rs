//! The foreign keys that a table declares.

use turso_parser::ast::{
    ColumnConstraint, CreateTableBody, ForeignKeyClause, Stmt, TableConstraint,
};

use crate::{parse_statement, with_enclosed_defaults};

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
    let Ok(Stmt::CreateTable {
        body: CreateTableBody::ColumnsAndConstraints { columns, constraints, .. },
        ..
    }) = parse_statement(&with_enclosed_defaults(sql))
    else {
        return Vec::new();
    };
    let reference = |column: &str, clause: &ForeignKeyClause, place: usize| Reference {
        column: column.to_ascii_lowercase(),
        parent: clause.tbl_name.as_str().to_ascii_lowercase(),
        parent_column: clause
            .columns
            .get(place)
            .map(|named| named.col_name.as_str().to_ascii_lowercase()),
        place,
    };
    let mut found = Vec::new();
    for column in &columns {
        for named in &column.constraints {
            if let ColumnConstraint::ForeignKey { clause, .. } = &named.constraint {
                found.push(reference(column.col_name.as_str(), clause, 0));
            }
        }
    }
    for named in &constraints {
        if let TableConstraint::ForeignKey { columns, clause, .. } = &named.constraint {
            found.extend(
                columns
                    .iter()
                    .zip(0..)
                    .map(|(column, place)| reference(column.col_name.as_str(), clause, place)),
            );
        }
    }
    found
}
