//! Finds the CHECK by which a text column says that it holds JSON.

use turso_parser::ast::{ColumnConstraint, ColumnDefinition, Expr, Literal, Operator};

use super::parse::{listed_name, lower_case};

pub(super) fn is_on(column: &ColumnDefinition) -> bool {
    let name = lower_case(&column.col_name);
    column.constraints.iter().any(|named| {
        matches!(&named.constraint, ColumnConstraint::Check { expr, .. } if admits_only_json(expr, &name))
    })
}

fn admits_only_json(check: &Expr, column: &str) -> bool {
    let is_column = |operand: &Expr| listed_name(operand).is_some_and(|name| name == column);
    let tests_null = |test: &Expr| match test {
        Expr::IsNull(operand) => is_column(operand),
        Expr::Binary(operand, Operator::Is, null) => {
            is_column(operand) && matches!(**null, Expr::Literal(Literal::Null))
        }
        _ => false,
    };
    match check {
        Expr::Parenthesized(inner) => {
            matches!(&inner[..], [only] if admits_only_json(only, column))
        }
        Expr::FunctionCall { name, args, .. } => {
            name.as_str().eq_ignore_ascii_case("json_valid")
                && matches!(&args[..], [only] if is_column(only))
        }
        Expr::Binary(left, Operator::Or, right) => [(left, right), (right, left)]
            .iter()
            .any(|(null, json)| tests_null(null) && admits_only_json(json, column)),
        _ => false,
    }
}
