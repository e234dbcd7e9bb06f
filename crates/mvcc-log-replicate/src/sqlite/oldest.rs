//! What SQLite 3.40, which Debian 12 has, cannot read. The SQLite that we link is newer, and so is no judge of that.

use turso_parser::token::TokenType;

use super::sql::words;

/// The functions that came after 3.40, besides those that start with `jsonb`.
const NEWER_FUNCTIONS: [&str; 16] = [
    "concat",
    "concat_ws",
    "if",
    "json_array_insert",
    "json_error_position",
    "json_pretty",
    "median",
    "octet_length",
    "percentile",
    "percentile_cont",
    "percentile_disc",
    "string_agg",
    "timediff",
    "unhex",
    "unistr",
    "unistr_quote",
];
/// Functions that have since come to take other numbers of arguments.
const FIXED_ARGUMENTS: [(&str, usize); 2] = [("iif", 3), ("json_valid", 1)];
const DATE_FUNCTIONS: [&str; 6] =
    ["date", "datetime", "julianday", "strftime", "time", "unixepoch"];
const NEWER_MODIFIERS: [&str; 4] = ["ceiling", "floor", "subsec", "subsecond"];
/// A word after one of these names a table or the like, even with a parenthesis after it.
const BEFORE_NAMES: [&str; 7] = [".", "exists", "into", "references", "table", "view", "with"];

/// Parentheses that are open, and the function that they call, if any.
struct Group {
    function: Option<String>,
    /// The index of the first word inside.
    start: usize,
    arguments: usize,
}

/// The error says what in this CREATE statement needs a newer SQLite.
///
/// A trigger's functions are looked up only when it runs, so there only syntax counts.
pub(super) fn check(sql: &str) -> Result<(), String> {
    let words = words(sql);
    let word = |at: usize| words.get(at).map_or("", |(_, word)| word.as_str());
    let (is_trigger, is_index) = (word(1) == "trigger", word(1) == "index" || word(2) == "index");
    let too_new = |what: &str| Err(format!("{what} needs a newer SQLite than 3.40"));
    let (mut open, mut has_opened) = (Vec::<Group>::new(), false);
    for (at, (kind, text)) in words.iter().enumerate() {
        let function = open.last().and_then(|group| group.function.as_deref()).unwrap_or_default();
        match kind {
            TokenType::TK_LP => {
                let name = word(at.wrapping_sub(1));
                let is_call = !BEFORE_NAMES.contains(&word(at.wrapping_sub(2)))
                    && !["as", "over"].contains(&name)
                    && !["select", "values", "with"].contains(&word(at + 1))
                    && (has_opened || !is_index);
                open.push(Group {
                    function: is_call.then(|| name.to_owned()),
                    start: at + 1,
                    arguments: 1,
                });
                has_opened = true;
            }
            TokenType::TK_COMMA => {
                open.last_mut().into_iter().for_each(|group| group.arguments += 1)
            }
            TokenType::TK_ORDER if !function.is_empty() => {
                return too_new("ORDER BY in a function's arguments");
            }
            TokenType::TK_STRING
                if !is_trigger
                    && DATE_FUNCTIONS.contains(&function)
                    && NEWER_MODIFIERS.contains(&text.as_str()) =>
            {
                return too_new(&format!("the modifier '{text}'"));
            }
            TokenType::TK_RP => {
                let Some(Group { function: Some(name), start, arguments }) = open.pop() else {
                    continue;
                };
                // SQLite 3.40 takes at most the three tokens of `ABORT, 'message'`.
                let is_literal = matches!(words[at - 1].0, TokenType::TK_STRING | TokenType::TK_ID);
                if name == "raise" && arguments > 1 && (at - start > 3 || !is_literal) {
                    return too_new("an expression in RAISE");
                }
                let is_newer = NEWER_FUNCTIONS.contains(&name.as_str())
                    || name.starts_with("jsonb")
                    || FIXED_ARGUMENTS
                        .iter()
                        .any(|&(fixed, count)| name == fixed && arguments != count);
                if is_newer && !is_trigger {
                    return too_new(&format!("this use of {name}()"));
                }
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check;

    #[test]
    fn only_what_came_after_3_40_is_refused() {
        let trigger =
            |body: &str| format!("CREATE TRIGGER g BEFORE DELETE ON t BEGIN SELECT {body}; END");
        let view = |body: &str| format!("CREATE VIEW v AS SELECT {body} FROM t");
        let older = [
            trigger("RAISE(ABORT, 'a, b'), RAISE(IGNORE), concat(1)"),
            view(
                "iif(a, max(1, 2), 3), sum(a) OVER (ORDER BY a), a IN (SELECT a FROM t ORDER BY 1), 'floor'",
            ),
            "CREATE TABLE median(a REFERENCES concat(b))".into(),
            "CREATE UNIQUE INDEX i ON median(a)".into(),
        ];
        older.iter().for_each(|sql| assert_eq!(check(sql), Ok(()), "{sql}"));
        let newer = [
            trigger("RAISE(ABORT, 'keep ' || OLD.id)"),
            trigger("RAISE(FAIL, 1)"),
            trigger("group_concat(a ORDER BY a)"),
            view("IF(a, 1, 2)"),
            view("datetime(a, 'subsec')"),
            "CREATE TABLE t(a CHECK (json_valid(a, 6)))".into(),
            "CREATE INDEX i ON t(octet_length(a))".into(),
        ];
        newer.iter().for_each(|sql| assert!(check(sql).is_err(), "{sql}"));
    }
}
