//! Changes to how a statement is spelled, which leave its meaning as it is.

use mvcc_log_cdc::{SchemaObject, quoted, sql_tokens, with_enclosed_defaults};
use turso_parser::token::TokenType;

/// The object's SQL with its name as `sqlite_schema` spells it, and with no schema before that.
///
/// Turso lets the two spellings differ in case. SQLite takes the name from the SQL and finds its own schema rows by
/// exact comparison, so with two spellings a DROP or ALTER would corrupt the file.
pub(super) fn respelled(object: &SchemaObject) -> String {
    let sql = &without_digit_separators(&with_enclosed_defaults(object.sql().unwrap_or_default()));
    let words: Vec<_> = sql_tokens(sql)
        .filter(|(kind, _)| *kind != TokenType::TK_NONE)
        .map(|(_, span)| span)
        .take(10)
        .collect();
    let is = |at: usize, text: &str| {
        words.get(at).is_some_and(|word| sql[word.clone()].eq_ignore_ascii_case(text))
    };
    let Some(kind) = (0..words.len()).find(|&at| is(at, object.kind().as_str())) else {
        return sql.to_owned();
    };
    let first = if is(kind + 1, "IF") && is(kind + 2, "NOT") { kind + 4 } else { kind + 1 };
    let (Some(start), Some(name)) =
        (words.get(first), words.get(if is(first + 1, ".") { first + 2 } else { first }))
    else {
        return sql.to_owned();
    };
    let written = &sql[name.clone()];
    // Only letter case can differ, so the name may stay in whatever quotes it has.
    let bare = written
        .get(1..written.len() - 1)
        .filter(|_| written.starts_with(['"', '\'', '`', '[']))
        .unwrap_or(written);
    let spelled = if bare.eq_ignore_ascii_case(object.name()) {
        written.replacen(bare, object.name(), 1)
    } else {
        quoted(object.name())
    };
    format!("{}{spelled}{}", &sql[..start.start], &sql[name.end..])
}

/// Before 3.46, SQLite cannot open a file that has `1_000` anywhere in its schema.
fn without_digit_separators(sql: &str) -> String {
    let (mut out, mut copied) = (String::new(), 0);
    for (_, span) in sql_tokens(sql)
        .filter(|(kind, _)| matches!(kind, TokenType::TK_INTEGER | TokenType::TK_FLOAT))
    {
        out.push_str(&sql[copied..span.start]);
        out.extend(sql[span.clone()].chars().filter(|&character| character != '_'));
        copied = span.end;
    }
    out + &sql[copied..]
}
