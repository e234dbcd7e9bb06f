//! Helpers for running queries, and for reading a statement's tokens.

use mvcc_log_cdc::{quoted, sql_tokens};
use rusqlite::{Connection, Params, Row};
use turso_parser::token::TokenType;

use crate::error::Fault;

pub(super) fn has_rows(db: &Connection, table: &str) -> Result<bool, Fault> {
    Ok(db.prepare(&format!("SELECT 1 FROM {}", quoted(table)))?.exists([])?)
}

/// All the rows of a query, each as a tuple.
pub(super) fn select<T>(db: &Connection, sql: &str, values: impl Params) -> rusqlite::Result<Vec<T>>
where
    T: for<'r> TryFrom<&'r Row<'r>, Error = rusqlite::Error>,
{
    db.prepare_cached(sql)?.query_map(values, |row| T::try_from(row))?.collect()
}

/// The statement's tokens in lower case and without quotes, apart from white space and comments.
pub(super) fn words(sql: &str) -> Vec<(TokenType, String)> {
    let tokens = sql_tokens(sql).filter(|(kind, _)| *kind != TokenType::TK_NONE);
    tokens.map(|(kind, span)| (kind, unquoted(&sql[span]).to_ascii_lowercase())).collect()
}

pub(super) fn count(sql: &str, wanted: TokenType) -> usize {
    sql_tokens(sql).filter(|(kind, _)| *kind == wanted).count()
}

pub(super) fn unquoted(token: &str) -> String {
    match token.chars().next().zip(token.get(1..token.len().saturating_sub(1))) {
        Some(('[', inner)) => inner.to_owned(),
        Some((quote @ ('"' | '\'' | '`'), inner)) => {
            inner.replace(&format!("{quote}{quote}"), &quote.to_string())
        }
        _ => token.to_owned(),
    }
}
