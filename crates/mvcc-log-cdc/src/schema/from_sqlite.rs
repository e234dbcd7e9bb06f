//! Respells a table that SQLite has made, in the few cases where Turso's rules would read it otherwise.
//!
//! Everything else here, and a converted log's reader, can then go by Turso's rules alone.

use turso_parser::ast::{ColumnConstraint, CreateTableBody, Expr, Literal, Stmt, UnaryOperator};

use super::constant::{decimal, number};
use super::parse::unquoted;
use super::{Affinity, Constant, TableDefinition, lower_case, parse_statement};

/// `None` if the statement means the same in both.
pub(crate) fn respelled(sql: &str) -> Option<String> {
    let mut statement = parse_statement(sql).ok()?;
    let definition = TableDefinition::of(statement.clone())?;
    let key = definition.unique_sets().find(|set| set.is_key).and_then(|set| set.columns);
    let Stmt::CreateTable {
        body: CreateTableBody::ColumnsAndConstraints { columns, options, .. },
        ..
    } = &mut statement
    else {
        return None;
    };
    for column in columns.iter_mut() {
        let is_key = key.as_deref() == Some(&[lower_case(&column.col_name)]);
        // SQLite makes a key the rowid if its type is INTEGER, in quotes or not, and has no size.
        if let Some(declared) = column.col_type.as_mut().filter(|_| is_key)
            && unquoted(&declared.name).eq_ignore_ascii_case("INTEGER")
        {
            if declared.size.is_some() {
                declared.name = "INT".into();
            } else if !declared.name.eq_ignore_ascii_case("INTEGER") {
                declared.name = "INTEGER".into();
            }
        }
        let declared = column.col_type.as_ref().map_or("", |declared| &declared.name);
        let affinity = Affinity::of(declared, options.contains_strict());
        for named in &mut column.constraints {
            if let ColumnConstraint::Default(default) = &mut named.constraint
                && let Some(value) = in_older_rows(default, affinity)
                && value != Constant::of_default(default, affinity)
            {
                **default = literal(value);
            }
        }
    }
    let has_changed = *columns != definition.columns;
    has_changed.then(|| statement.to_string())
}

/// What SQLite reads in a row that is older than a column with this default; `None` if that is no constant.
fn in_older_rows(default: &Expr, affinity: Affinity) -> Option<Constant> {
    let written = |sign: &str, digits: &str| {
        let value = match number(&digits.replace('_', ""))? {
            Constant::Integer(integer) if sign.is_empty() => Constant::Integer(integer),
            Constant::Integer(integer) => Constant::Integer(integer.wrapping_neg()),
            // A text column keeps such a number as it is spelled.
            _ if affinity == Affinity::Text => Constant::Text(format!("{sign}{digits}")),
            _ => decimal(&format!("{sign}{}", digits.replace('_', "")))?,
        };
        Some(value)
    };
    let value = match default {
        Expr::Parenthesized(inner) if inner.len() == 1 => in_older_rows(&inner[0], affinity)?,
        Expr::Unary(UnaryOperator::Positive, inner) => in_older_rows(inner, affinity)?,
        Expr::Literal(Literal::Numeric(digits)) => written("", digits)?,
        Expr::Unary(UnaryOperator::Negative, inner) => match &**inner {
            Expr::Literal(Literal::Numeric(digits)) => written("-", digits)?,
            inner => cast(in_older_rows(inner, affinity)?, Affinity::Numeric).negated(),
        },
        Expr::Cast { expr, type_name } => {
            let to =
                type_name.as_ref().map_or(Affinity::Numeric, |it| Affinity::of(&it.name, false));
            cast(in_older_rows(expr, to)?, to)
        }
        Expr::Id(_) | Expr::Name(_) | Expr::Literal(Literal::String(_) | Literal::Blob(_)) => {
            Constant::of_default(default, Affinity::Blob)
        }
        Expr::Literal(Literal::True | Literal::False) => Constant::of_default(default, affinity),
        _ => return None,
    };
    Some(match value.with_affinity(affinity) {
        Constant::Real(real) if matches!(affinity, Affinity::Integer | Affinity::Numeric) => {
            whole_if_it_can_be(real)
        }
        value => value,
    })
}

fn whole_if_it_can_be(real: f64) -> Constant {
    let is_whole = real.fract() == 0.0 && real.abs() < i64::MAX as f64;
    if is_whole { Constant::Integer(real as i64) } else { Constant::Real(real) }
}

fn cast(value: Constant, to: Affinity) -> Constant {
    match (value, to) {
        (Constant::Blob(bytes), Affinity::Blob) => Constant::Blob(bytes),
        (Constant::Blob(bytes), _) => {
            cast(Constant::Text(String::from_utf8_lossy(&bytes).into()), to)
        }
        (value, Affinity::Text | Affinity::Blob) => match value.with_affinity(Affinity::Text) {
            Constant::Text(text) if to == Affinity::Blob => Constant::Blob(text.into()),
            value => value,
        },
        (Constant::Text(text), _) => {
            // The longest start that is a number counts.
            let text = text.trim_ascii();
            let found = (1..=text.len().min(400)).rev().find_map(|end| decimal(text.get(..end)?));
            match found.unwrap_or(Constant::Integer(0)) {
                Constant::Real(real) if to == Affinity::Numeric => whole_if_it_can_be(real),
                number => cast(number, to),
            }
        }
        (Constant::Real(real), Affinity::Integer) => Constant::Integer(real as i64),
        (value, _) => value.with_affinity(to),
    }
}

fn literal(value: Constant) -> Expr {
    let signed = |is_negative: bool, digits: String| match Expr::Literal(Literal::Numeric(digits)) {
        number if is_negative => Expr::Unary(UnaryOperator::Negative, Box::new(number)),
        number => number,
    };
    match value {
        Constant::Null => Expr::Literal(Literal::Null),
        // Its digits alone would be a real.
        Constant::Integer(i64::MIN) => signed(false, "0x8000000000000000".into()),
        Constant::Integer(integer) => signed(integer < 0, integer.unsigned_abs().to_string()),
        Constant::Real(real) => {
            signed(real < 0.0, format!("{:?}", real.abs()).replace("inf", "9e999"))
        }
        Constant::Text(text) => {
            Expr::Literal(Literal::String(format!("'{}'", text.replace('\'', "''"))))
        }
        Constant::Blob(bytes) => Expr::Literal(Literal::Blob(format!("x'{}'", hex::encode(bytes)))),
    }
}

#[cfg(test)]
mod tests {
    use crate::{Table, TableId};

    #[test]
    fn a_type_may_have_only_its_first_word_in_quotes() {
        assert_eq!(super::respelled(r#"CREATE TABLE t (id "big" int PRIMARY KEY)"#), None);
        assert!(
            Table::parse(TableId::SCHEMA, "t", r#"CREATE TABLE t (a "big" int) STRICT"#).is_ok()
        );
    }
}
