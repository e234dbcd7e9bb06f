//! Tells the source's part of a table's CREATE statement from what the user has added to it.

use std::ops::Range;

use mvcc_log_cdc::sql_tokens;
use turso_parser::token::TokenType;

use crate::sqlite::sql::{count, unquoted, words};

/// Each begins a clause that a table gains only by being made anew.
const CLAUSES: [TokenType; 6] = [
    TokenType::TK_CHECK,
    TokenType::TK_COLLATE,
    TokenType::TK_DEFAULT,
    TokenType::TK_NOT,
    TokenType::TK_REFERENCES,
    TokenType::TK_UNIQUE,
];

#[derive(Default)]
pub(in crate::sqlite) struct Definition {
    /// The statement without the user's columns and foreign keys.
    pub(in crate::sqlite) base: String,
    /// The user's columns and foreign keys, each with its place among the statement's parts. Only a column has a name.
    pub(super) added: Vec<(usize, Option<String>)>,
    /// Whether `base` still has clauses that the source's statement lacks.
    pub(super) has_other_clauses: bool,
}

impl Definition {
    pub(in crate::sqlite) fn of(held: &str, source: &str) -> Self {
        let mut definition = Self::default();
        if held == source {
            return Self { base: held.to_owned(), ..definition };
        }
        let theirs: Vec<_> = parts(source).into_iter().map(|part| words(&source[part])).collect();
        let has_more = |sql: &str, clause| count(sql, clause) > count(source, clause);
        let mut copied = 0;
        for (place, part) in parts(held).into_iter().enumerate().skip(1) {
            let (text, words) = (held[part.clone()].trim(), words(&held[part.clone()]));
            let Some((kind, name)) = words.first() else { continue };
            let is_same = |other: &Vec<(_, String)>| {
                other.iter().map(|word| &word.1).eq(words.iter().map(|word| &word.1))
            };
            if !is_constraint(*kind) {
                if theirs.iter().filter_map(|other| other.first()).any(|first| first.1 == *name) {
                    continue;
                }
                let name = sql_tokens(text).find(|(kind, _)| *kind != TokenType::TK_NONE);
                definition.added.push((place, name.map(|(_, span)| unquoted(&text[span]))));
            } else if count(text, TokenType::TK_FOREIGN) > 0
                && has_more(held, TokenType::TK_FOREIGN)
                && !theirs.iter().any(is_same)
            {
                definition.added.push((place, None));
            } else {
                continue;
            }
            // The comma before it goes too.
            definition.base += &held[copied..part.start - 1];
            copied = part.end;
        }
        definition.base += &held[copied..];
        definition.has_other_clauses =
            CLAUSES.iter().any(|&clause| has_more(&definition.base, clause));
        definition
    }
}

/// The text of a column or table constraint.
pub(super) fn part_at(sql: &str, place: usize) -> Option<String> {
    parts(sql).get(place).map(|part| sql[part.clone()].trim().to_owned())
}

/// The statement with another text for that column or table constraint.
pub(super) fn with_part(sql: &str, place: usize, text: &str) -> String {
    let Some(part) = parts(sql).into_iter().nth(place) else { return sql.to_owned() };
    format!("{} {text}\n{}", &sql[..part.start], &sql[part.end..])
}

/// The statement with one more table constraint.
pub(super) fn with_constraint(sql: &str, constraint: &str) -> String {
    let (before, after) = sql.split_at(parts(sql).last().map_or(sql.len(), |last| last.end));
    format!("{before}, {constraint}\n{after}")
}

/// Where each column and table constraint is, between its commas.
fn parts(sql: &str) -> Vec<Range<usize>> {
    let (mut parts, mut depth, mut start) = (Vec::new(), 0, 0);
    for (kind, span) in sql_tokens(sql) {
        match (kind, depth) {
            (TokenType::TK_LP, 0) => (depth, start) = (1, span.end),
            (TokenType::TK_LP, _) => depth += 1,
            (TokenType::TK_COMMA, 1) => {
                parts.push(std::mem::replace(&mut start, span.end)..span.start)
            }
            (TokenType::TK_RP, 1) => {
                parts.push(start..span.start);
                break;
            }
            (TokenType::TK_RP, _) => depth -= 1,
            _ => {}
        }
    }
    parts
}

fn is_constraint(first: TokenType) -> bool {
    use TokenType::{TK_CHECK, TK_CONSTRAINT, TK_FOREIGN, TK_PRIMARY, TK_UNIQUE};
    matches!(first, TK_CHECK | TK_CONSTRAINT | TK_FOREIGN | TK_PRIMARY | TK_UNIQUE)
}
