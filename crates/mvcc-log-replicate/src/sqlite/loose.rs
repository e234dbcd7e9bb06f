//! A table whose rows break its own definition is held without the constraints.
//!
//! Turso can leave such rows: ALTER reprints a UNIQUE without its collation, and ALTER COLUMN adds NOT NULL without
//! looking. Nothing but a refused row shows it, so the batch is rolled back and tried again with the table loosened.

use mvcc_log_cdc::{ObjectKind, parse_statement, sql_tokens};
use turso_parser::ast::{ColumnConstraint, CreateTableBody, Stmt, TableConstraint};
use turso_parser::token::TokenType;

use super::adapt::keep_values_without_strict;
use super::sql::{count, words};
use crate::Event;

/// Stands in the SQL of a loosened table, which stays so for as long as the source keeps it.
const MARK: &str = "/* loosened by mvcc-log */ ";
pub(super) const CAUSE: &str = "the source has rows that SQLite refuses under its constraints";

pub(super) fn is_loose(sql: &str) -> bool {
    body_start(sql).is_some_and(|start| sql[start..].starts_with(MARK))
}

/// The table without NOT NULL, UNIQUE, STRICT, and a primary key that is not the rowid.
pub(super) fn loosened(sql: &str, has_rowid_alias: bool) -> String {
    let Ok(mut statement) = parse_statement(sql) else { return sql.to_owned() };
    if let Stmt::CreateTable {
        body: CreateTableBody::ColumnsAndConstraints { columns, constraints, options },
        ..
    } = &mut statement
    {
        if options.strict_text.take().is_some() {
            columns.iter_mut().for_each(keep_values_without_strict);
        }
        for column in columns {
            column.constraints.retain(|named| match named.constraint {
                ColumnConstraint::PrimaryKey { .. } => has_rowid_alias,
                ColumnConstraint::NotNull { .. } | ColumnConstraint::Unique(_) => false,
                _ => true,
            });
        }
        constraints.retain(|named| match named.constraint {
            TableConstraint::PrimaryKey { .. } => has_rowid_alias,
            TableConstraint::Unique { .. } => false,
            _ => true,
        });
    }
    let mut sql = statement.to_string();
    sql.insert_str(body_start(&sql).unwrap_or(0), MARK);
    sql
}

pub(super) fn event(table: &str) -> Event {
    let part = Some("NOT NULL, UNIQUE, STRICT and any key but the rowid".into());
    Event::LeftOut { kind: ObjectKind::Table, name: table.to_owned(), part, cause: CAUSE.into() }
}

/// Whether an index can refuse a row: by being unique, or through a function that fails.
pub(super) fn can_refuse(index: &str) -> bool {
    count(index, TokenType::TK_UNIQUE) > 0 || computes(index)
}

/// Whether an index has a function or a JSON operator.
pub(super) fn computes(index: &str) -> bool {
    count(index, TokenType::TK_PTR) > 0 || count(index, TokenType::TK_LP) > 1
}

/// Whether Turso may hold rows that clash in SQLite: it compares them otherwise, or has mixed up the table's indexes.
pub(super) fn may_hold_clashes(source_sql: &str) -> bool {
    count(source_sql, TokenType::TK_COLLATE) > 0
        || count(source_sql, TokenType::TK_UNIQUE) + count(source_sql, TokenType::TK_PRIMARY) > 1
        || words(source_sql).iter().any(|(_, word)| word == "jsonb")
}

fn body_start(sql: &str) -> Option<usize> {
    sql_tokens(sql).find(|(kind, _)| *kind == TokenType::TK_LP).map(|(_, span)| span.end)
}
