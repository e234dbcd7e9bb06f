//! CREATE statements without the hidden columns, and without all that would tell their values or refuse their hashes.

use std::collections::HashMap;
use std::fmt::Display;

use turso_parser::ast::{
    ColumnConstraint, ColumnDefinition, CreateTableBody, Expr, Literal, NamedColumnConstraint,
    SortedColumn, Stmt, TableConstraint, Type,
};

use super::Treatment;
use crate::parse_statement;
use crate::schema::{listed_name, lower_case, names_in};

/// Columns by name in lower case.
type Touched = HashMap<String, Treatment>;

/// Adds the generated columns that follow from hidden ones to `touched`, as excluded.
pub(super) fn hide_in_table(
    sql: &str,
    touched: &mut Touched,
    hashed_default: impl Fn(&str) -> Option<String>,
) -> Result<String, String> {
    let mut statement = parse_statement(sql)?;
    let Stmt::CreateTable {
        body: CreateTableBody::ColumnsAndConstraints { columns, constraints, .. },
        ..
    } = &mut statement
    else {
        return Err("it is not a CREATE TABLE statement with columns".into());
    };
    let name_of = |column: &ColumnDefinition| lower_case(&column.col_name);
    let is_derived = |column: &ColumnDefinition, touched: &Touched| {
        let derives = |named: &NamedColumnConstraint| matches!(&named.constraint, ColumnConstraint::Generated { expr, .. } if mentions(expr, touched));
        !touched.contains_key(&name_of(column)) && column.constraints.iter().any(derives)
    };
    while let Some(derived) = columns.iter().find(|column| is_derived(column, touched)) {
        touched.insert(name_of(derived), Treatment::Exclude);
    }
    columns.retain(|column| touched.get(&name_of(column)) != Some(&Treatment::Exclude));
    for column in columns {
        let is_hashed = touched.contains_key(&name_of(column));
        column.constraints.retain(|named| match &named.constraint {
            ColumnConstraint::PrimaryKey { .. }
            | ColumnConstraint::NotNull { .. }
            | ColumnConstraint::Unique(_) => true,
            ColumnConstraint::Check { expr, .. } if mentions(expr, touched) => false,
            _ => !is_hashed,
        });
        if is_hashed {
            column.col_type = Some(Type { name: "TEXT".into(), size: None, array_dimensions: 0 });
            // Rows from before the column was added have this value.
            if let Some(hash) = hashed_default(column.col_name.as_str()) {
                let default = Expr::Literal(Literal::String(format!("'{hash}'")));
                let constraint = ColumnConstraint::Default(default.into());
                column.constraints.push(NamedColumnConstraint { name: None, constraint });
            }
        }
    }
    constraints.retain(|named| match &named.constraint {
        TableConstraint::PrimaryKey { columns, .. } | TableConstraint::Unique { columns, .. } => {
            columns.iter().all(|column| can_be_indexed(column, touched))
        }
        TableConstraint::Check { expr, .. } => !mentions(expr, touched),
        TableConstraint::ForeignKey { columns, .. } => {
            !columns.iter().any(|column| mentions(&column.col_name, touched))
        }
    });
    Ok(statement.to_string())
}

/// An index may list a hashed column. Anything else that it does with a hidden one would mean something else now.
pub(super) fn keeps_index(sql: &str, touched: &Touched) -> bool {
    match parse_statement(sql) {
        Ok(Stmt::CreateIndex { columns, where_clause, using: None, .. }) => {
            columns.iter().all(|column| can_be_indexed(column, touched))
                && !where_clause.is_some_and(|clause| mentions(&clause, touched))
        }
        _ => !mentions(&sql, touched),
    }
}

fn can_be_indexed(column: &SortedColumn, touched: &Touched) -> bool {
    match listed_name(&column.expr) {
        Some(name) => touched.get(&name) != Some(&Treatment::Exclude),
        None => !mentions(&column.expr, touched),
    }
}

fn mentions(sql: &impl Display, touched: &Touched) -> bool {
    names_in(&sql.to_string()).any(|name| touched.contains_key(&name))
}
