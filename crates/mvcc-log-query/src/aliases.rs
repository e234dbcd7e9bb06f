//! Follows a column through aliases, subqueries and views, of whose uses SQLite's authorizer does not tell.

use std::collections::HashSet;

use mvcc_log_cdc::{name_in_token, sql_tokens};
use turso_parser::token::TokenType::{self, *};

pub(crate) struct Word {
    kind: TokenType,
    name: String,
    /// How many parentheses it is in.
    depth: usize,
    /// Whether it is in a list of results, and in no parentheses there.
    is_result: bool,
}

/// Whether the SQL may do more than select `column`, once that has become a result. It goes by names alone, so it can
/// take another column of the same name for it.
pub(crate) fn is_used_as_result(words: &[Word], column: &str) -> bool {
    // The places where it gets a name. A list of column names may give it any of them.
    let mut namings = HashSet::from_iter(listed_names(words));
    let has_subquery = words.iter().filter(|word| word.kind == TK_SELECT).count() > 1;
    let column = column.to_ascii_lowercase();
    loop {
        let known = namings.len();
        for (at, word) in words.iter().enumerate().skip(1) {
            let is_alias = namings.iter().any(|&it| words[it].name == word.name);
            let is_column = word.kind != TK_STRING
                && !matches!(words[at - 1].kind, TK_AS | TK_FROM | TK_JOIN)
                && kind_at(words, at + 1) != TK_LP;
            if !is_column || namings.contains(&at) || !(is_alias || word.name == column) {
                continue;
            }
            let is_computed = !note_if_result(words, at, &mut namings);
            if is_computed && (has_subquery || word.name != column) {
                return true;
            }
        }
        if namings.len() == known {
            return false;
        }
    }
}

/// Whether the word at `at` is a result by itself. If so, notes its alias, and that of a subquery which stands for it.
fn note_if_result(words: &[Word], at: usize, namings: &mut HashSet<usize>) -> bool {
    let ends = |at| matches!(kind_at(words, at), TK_COMMA | TK_FROM | TK_RP | TK_SEMI);
    let alias_after = |at: usize| {
        let alias = at + 1 + usize::from(kind_at(words, at + 1) == TK_AS);
        (words[at].is_result && !ends(alias) && ends(alias + 1)).then_some(alias)
    };
    let begins = matches!(words[at - 1].kind, TK_SELECT | TK_DISTINCT | TK_ALL | TK_COMMA);
    if !(words[at].is_result && begins && (ends(at + 1) || alias_after(at).is_some())) {
        return false;
    }
    let close = (at..words.len()).find(|&later| words[later].depth < words[at].depth);
    namings.extend([Some(at), close].into_iter().flatten().filter_map(alias_after));
    true
}

/// The places of the names in `name(a, b) AS …`, which begins a view or a WITH clause.
fn listed_names(words: &[Word]) -> impl Iterator<Item = usize> {
    let ends_list = |&at: &usize| {
        [kind_at(words, at), kind_at(words, at + 1)] == [TK_RP, TK_AS]
            && matches!(
                kind_at(words, at + 2),
                TK_LP | TK_NOT | TK_MATERIALIZED | TK_SELECT | TK_WITH
            )
    };
    (0..words.len()).filter(ends_list).flat_map(|close| {
        let inside = (0..close).rev().take_while(|&at| words[at].kind != TK_LP);
        inside.filter(|&at| words[at].kind != TK_COMMA)
    })
}

fn kind_at(words: &[Word], at: usize) -> TokenType {
    words.get(at).map_or(TK_SEMI, |word| word.kind)
}

/// The tokens, without spaces, comments and the table's name before a column's.
pub(crate) fn words(sql: &str) -> Vec<Word> {
    let (mut words, mut is_result, mut outer) = (Vec::new(), false, Vec::new());
    for (kind, span) in sql_tokens(sql) {
        match kind {
            TK_NONE => continue,
            TK_DOT => {
                words.pop();
                continue;
            }
            TK_SELECT => is_result = true,
            TK_FROM | TK_WHERE | TK_GROUP | TK_ORDER | TK_LIMIT => is_result = false,
            TK_LP => outer.push(std::mem::take(&mut is_result)),
            TK_RP => is_result = outer.pop().unwrap_or_default(),
            _ => {}
        }
        words.push(Word { kind, name: name_in_token(&sql[span]), depth: outer.len(), is_result });
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_is_followed_through_every_way_to_name_it() {
        for sql in [
            "SELECT fee, fee * 2 FROM (SELECT fee FROM t)",
            "SELECT -s.\"Fee\", * FROM (SELECT * FROM t) s",
            "SELECT fee AS key FROM t WHERE key + 0 > 3",
            "SELECT t.fee 'f' FROM t ORDER BY id, length([f])",
            "SELECT b, b || '' FROM (SELECT a b FROM (SELECT fee AS a FROM t))",
            "SELECT x AS y, max(1, x, 2) FROM (SELECT (SELECT fee FROM t) x)",
            "WITH c(n, p) AS (SELECT id, fee FROM t) SELECT p, sum(p) FROM c",
            "SELECT p, CAST(p AS REAL) FROM v; CREATE VIEW v(p) AS SELECT fee FROM t",
        ] {
            assert!(is_used_as_result(&words(sql), "fee"), "{sql}");
        }
    }

    #[test]
    fn selecting_it_is_no_use() {
        for sql in [
            "SELECT * FROM (SELECT * FROM t ORDER BY id DESC LIMIT 5) ORDER BY id",
            "SELECT t.fee, other.fee * 2 FROM t JOIN other USING (id)",
            "SELECT f, n + 1 FROM (SELECT fee f, id AS n FROM fee WHERE kind = 'fee')",
            "SELECT fee AS fee, (SELECT count(*) FROM t) AS n FROM t ORDER BY n",
            "SELECT id, (SELECT fee FROM t) AS paid FROM other",
            "WITH c(p) AS (SELECT fee FROM t) SELECT c.p FROM c",
        ] {
            assert!(!is_used_as_result(&words(sql), "fee"), "{sql}");
        }
    }
}
