//! Reads a table's columns and key from its CREATE statement, by the engine's rules.

use mvcc_log_format::TableId;
use turso_parser::ast::{
    Cmd, ColumnConstraint, ColumnDefinition, Expr, GeneratedColumnType, Literal, Name, Stmt,
    TypeSize,
};
use turso_parser::lexer::Lexer;
use turso_parser::parser::Parser;
use turso_parser::token::TokenType;

use super::constant::Constant;
use super::{Affinity, Column, CustomType, Table, TableDefinition, UserTypes};
use crate::selected::{value_of_default, value_of_user_default};

/// The parser bounds expressions but recurses freely on nested subqueries. It allows 100 levels of expression.
const MAX_NESTING: usize = 110;
/// The parser's frames are large, so a statement that may nest deeper than this gets a stack of its own.
const SHALLOW: usize = 6;
const PARSER_STACK: usize = 64 << 20;
pub(super) const TOO_DEEP: &str = "it is nested too deeply";

/// Parses one statement of a schema with Turso's parser, guarded against input that would overflow its stack.
#[doc(hidden)]
pub fn parse_statement(sql: &str) -> Result<Stmt, String> {
    let (mut depth, mut deepest, mut prefixes) = (0usize, 0, 0);
    for (kind, span) in sql_tokens(sql) {
        // Brackets may hold an expression as well as a name.
        if kind == TokenType::TK_LBRACKET {
            depth += sql[span.clone()].matches('(').count();
            prefixes += span.len() / 4;
        }
        match kind {
            _ if depth > MAX_NESTING => return Err(TOO_DEEP.into()),

            TokenType::TK_LP => depth += 1,
            TokenType::TK_RP => depth = depth.saturating_sub(1),
            TokenType::TK_NOT
            | TokenType::TK_MINUS
            | TokenType::TK_PLUS
            | TokenType::TK_BITNOT
            | TokenType::TK_CASE
            | TokenType::TK_BETWEEN => prefixes += 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    let parse =
        || match Parser::new(sql.as_bytes()).next_cmd().map_err(|error| error.to_string())? {
            Some(Cmd::Stmt(statement)) => Ok(statement),
            _ => Err("it is not a statement".to_owned()),
        };
    let parsed = if deepest + prefixes <= SHALLOW {
        std::panic::catch_unwind(parse)
    } else {
        std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(PARSER_STACK).spawn_scoped(scope, parse);
            thread.map_or_else(|cause| Ok(Err(cause.to_string())), |thread| thread.join())
        })
    };
    parsed.unwrap_or_else(|_| Err("the parser failed on it".into()))
}

/// Each token's type and place, white space and comments included, up to any that is malformed. The lexer leaves
/// `[bracketed names]` to the parser; here each is one token of type `TK_LBRACKET`.
#[doc(hidden)]
pub fn sql_tokens(sql: &str) -> impl Iterator<Item = (TokenType, std::ops::Range<usize>)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let (start, rest) = (end, sql.get(end..)?);
        let mut lexer = Lexer::new(rest.as_bytes());
        let kind = lexer.next()?.ok()?.token_type;
        end = match kind {
            TokenType::TK_LBRACKET => rest.find(']').map_or(sql.len(), |close| start + close + 1),
            _ => sql.len() - lexer.remaining().len(),
        };
        sql.get(start..end).map(|_| (kind, start..end))
    })
}

/// A name as SQLite and PostgreSQL take it, whatever it holds.
#[doc(hidden)]
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// ADD COLUMN reprints a type's default, such as `uuid`'s, as a bare call, which no parser takes.
#[doc(hidden)]
pub fn with_enclosed_defaults(sql: &str) -> String {
    use TokenType::{TK_DEFAULT, TK_ID, TK_LP, TK_NONE, TK_RP};
    let (mut out, mut earlier, mut open) = (String::new(), [(TK_NONE, 0); 2], 0);
    let mut copied = 0;
    for (kind, span) in sql_tokens(sql).filter(|(kind, _)| *kind != TK_NONE) {
        match (earlier, kind, open) {
            ([(TK_DEFAULT, _), (TK_ID, call)], TK_LP, 0) => {
                out.extend([&sql[copied..call], "("]);
                (copied, open) = (call, 1);
            }
            (_, TK_RP, 1) => {
                out.extend([&sql[copied..span.end], ")"]);
                (copied, open) = (span.end, 0);
            }
            (_, TK_LP, 1..) => open += 1,
            (_, TK_RP, 2..) => open -= 1,
            _ => {}
        }
        earlier = [earlier[1], (kind, span.start)];
    }
    out + &sql[copied..]
}

/// Parses a CREATE TABLE statement, even one with [bare calls](with_enclosed_defaults) as defaults.
#[doc(hidden)]
pub fn parse_table_statement(sql: &str) -> Result<Stmt, String> {
    parse_statement(sql)
        .or_else(|cause| parse_statement(&with_enclosed_defaults(sql)).or(Err(cause)))
}

/// A name without its quotes, in the form in which names are compared.
pub(crate) fn lower_case(name: &Name) -> String {
    name.as_str().to_ascii_lowercase()
}

/// Every word and quoted name in some SQL, in lower case. Any of them may be a column.
pub(crate) fn names_in(sql: &str) -> impl Iterator<Item = String> {
    let words = sql_tokens(sql).filter(|(kind, _)| *kind != TokenType::TK_STRING);
    words.map(|(_, span)| name_in_token(&sql[span]))
}

/// One of the [`sql_tokens`] as a name: without its quotes, and in lower case.
#[doc(hidden)]
pub fn name_in_token(token: &str) -> String {
    unquoted(token).to_ascii_lowercase()
}

/// The text without the quotes that enclose it, if any do. A type such as `"big" int` only begins with a quote, on which
/// `Name::from_string` panics.
pub(super) fn unquoted(text: &str) -> String {
    match text.as_bytes() {
        [b'"', .., b'"'] | [b'\'', .., b'\''] | [b'`', .., b'`'] | [b'[', .., b']'] => {
            Name::from_string(text).as_str().to_owned()
        }
        _ => text.to_owned(),
    }
}

pub(super) fn parse_table(
    id: TableId,
    name: &str,
    sql: &str,
    types: &UserTypes,
) -> Result<Table, String> {
    let statement = parse_table_statement(sql)?;
    let definition =
        TableDefinition::of(statement).ok_or("it is not a CREATE TABLE statement with columns")?;
    let TableDefinition { columns, options, .. } = &definition;
    let sets: Option<Vec<_>> = definition.unique_sets().map(|set| set.columns).collect();
    let sets = sets.ok_or("a key is not a list of columns")?;

    let strict = options.contains_strict();
    let stored: Vec<Column> = columns
        .iter()
        .filter(|column| !is_virtual(column))
        .map(|column| stored_column(column, strict, types))
        .collect();
    let key_names =
        definition.unique_sets().position(|set| set.is_key).map_or(&[][..], |at| &sets[at]);
    let slot =
        |name: &String| stored.iter().position(|column| column.name.eq_ignore_ascii_case(name));

    let mut table = Table::named(id, name);
    table.key = key_names
        .iter()
        .map(slot)
        .collect::<Option<_>>()
        .ok_or("the key is not made of stored columns")?;
    table.without_rowid = options.contains_without_rowid();
    // Unlike SQLite, Turso takes INTEGER(5) for an alias and a quoted "INTEGER" for none.
    if let [only] = table.key[..]
        && stored[only].declared_type.eq_ignore_ascii_case("INTEGER")
        && !(definition.has_descending_key() || table.without_rowid)
    {
        table.rowid_alias = Some(only);
    } else if !table.key.is_empty() {
        table.key_index_number = Some(index_number(&sets, key_names));
    }
    table.has_stored_forms = !stored.iter().all(Column::is_selected_as_stored);
    if stored.iter().any(|column| column.custom_type == Some(CustomType::UserDefined)) {
        table.types = types.clone();
    }
    table.columns = Some(stored);
    Ok(table)
}

/// Constraints get their indexes in order of declaration, and those on the same columns share one.
fn index_number(sets: &[Vec<String>], key: &[String]) -> usize {
    let before = sets.iter().take_while(|&columns| columns != key);
    before.collect::<std::collections::HashSet<_>>().len() + 1
}

/// The column that a key or an index lists, in lower case; `None` for an expression.
pub(crate) fn listed_name(expression: &Expr) -> Option<String> {
    match expression {
        Expr::Id(name) | Expr::Name(name) => Some(lower_case(name)),
        Expr::Literal(Literal::String(quoted)) => Some(lower_case(&Name::from_string(quoted))),
        Expr::Collate(inner, _) => listed_name(inner),
        Expr::Parenthesized(inner) if inner.len() == 1 => listed_name(&inner[0]),
        _ => None,
    }
}

fn is_virtual(column: &ColumnDefinition) -> bool {
    column.constraints.iter().any(|named| {
        matches!(&named.constraint, ColumnConstraint::Generated { typ, .. } if *typ != Some(GeneratedColumnType::Stored))
    })
}

fn stored_column(definition: &ColumnDefinition, strict: bool, types: &UserTypes) -> Column {
    let declared = definition.col_type.as_ref();
    let declared_type = declared.map(|declared| declared.name.clone()).unwrap_or_default();
    let affinity = Affinity::of(&declared_type, strict);
    let custom_type = CustomType::named(&declared_type).filter(|_| strict);
    let array_dimensions =
        declared.filter(|_| strict).map_or(0, |declared| declared.array_dimensions);
    let applied =
        if custom_type.is_some() || array_dimensions > 0 { Affinity::Blob } else { affinity };
    let reading = (custom_type == Some(CustomType::UserDefined))
        .then(|| types.reading(&declared_type, array_dimensions > 0));
    // The engine does not hold an array's elements to their type's base.
    let base_type =
        reading.filter(|_| array_dimensions == 0).and_then(|_| types.base(&declared_type));
    let mut column = Column {
        name: definition.col_name.as_str().to_owned(),
        declared_type,
        affinity,
        not_null: false,
        is_checked_as_json: super::json_check::is_on(definition),
        is_strict: strict,
        default: Constant::Null,
        has_raw_default: false,
        custom_type,
        decoded_as: reading.map_or(custom_type, |reading| reading.ok()?.built_in),
        undecodable: reading.and_then(Result::err),
        base_type: base_type.map(str::to_owned),
        type_parameters: declared
            .and_then(|declared| parameters(declared.size.as_ref()?))
            .unwrap_or_default(),
        array_dimensions,
        is_real: applied == Affinity::Real,
    };
    for named in &definition.constraints {
        match &named.constraint {
            ColumnConstraint::Default(default) => {
                let written = Constant::of_default(default, applied);
                let selected = match reading {
                    Some(Ok(reading)) => {
                        value_of_user_default(&column, reading.older_rows, &written)
                    }
                    _ => value_of_default(&column, &written),
                };
                (column.has_raw_default, column.default) =
                    (selected.is_none(), selected.unwrap_or(written));
            }
            ColumnConstraint::NotNull { nullable, .. } => column.not_null = !nullable,
            _ => {}
        }
    }
    column
}

fn parameters(size: &TypeSize) -> Option<Vec<i64>> {
    let whole = |written: &Expr| match Constant::of_default(written, Affinity::Blob) {
        Constant::Integer(number) => Some(number),
        _ => None,
    };
    Some(match size {
        TypeSize::MaxSize(only) => vec![whole(only)?],
        TypeSize::TypeSize(first, second) => vec![whole(first)?, whole(second)?],
    })
}
