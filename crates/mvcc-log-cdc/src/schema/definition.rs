//! The parts of a CREATE TABLE statement. A key may be declared on a column or on the table, and here both look alike.

use std::fmt::Display;

use turso_parser::ast::{
    ColumnConstraint, ColumnDefinition, CreateTableBody, ForeignKeyClause, Name,
    NamedTableConstraint, SortOrder, Stmt, TableConstraint, TableOptions,
};

use super::{listed_name, lower_case, parse_table_statement};

pub(crate) struct TableDefinition {
    pub(crate) columns: Vec<ColumnDefinition>,
    constraints: Vec<NamedTableConstraint>,
    pub(super) options: TableOptions,
}

/// A PRIMARY KEY or UNIQUE constraint.
pub(crate) struct UniqueSet<'a> {
    /// Its columns' names in lower case; `None` if it lists an expression.
    pub(crate) columns: Option<Vec<String>>,
    pub(crate) is_key: bool,
    /// SQL that mentions each of its columns.
    pub(crate) sql: &'a dyn Display,
}

impl TableDefinition {
    /// `None` unless it is a CREATE TABLE statement with columns.
    pub(super) fn of(statement: Stmt) -> Option<Self> {
        let Stmt::CreateTable { body, .. } = statement else { return None };
        let CreateTableBody::ColumnsAndConstraints { columns, constraints, options } = body else {
            return None;
        };
        Some(Self { columns, constraints, options })
    }

    pub(crate) fn parse(sql: &str) -> Option<Self> {
        Self::of(parse_table_statement(sql).ok()?)
    }

    /// Each constraint that stands on a column, with that column's name.
    pub(crate) fn column_constraints(&self) -> impl Iterator<Item = (&Name, &ColumnConstraint)> {
        self.columns.iter().flat_map(|column| {
            column.constraints.iter().map(|named| (&column.col_name, &named.constraint))
        })
    }

    /// Whether a column is declared PRIMARY KEY DESC, which keeps it from being the rowid.
    pub(crate) fn has_descending_key(&self) -> bool {
        self.column_constraints().any(|(_, constraint)| {
            matches!(constraint, ColumnConstraint::PrimaryKey { order: Some(SortOrder::Desc), .. })
        })
    }

    /// The PRIMARY KEY and UNIQUE constraints, in order of declaration.
    pub(crate) fn unique_sets(&self) -> impl Iterator<Item = UniqueSet<'_>> {
        let of_columns = self.column_constraints().filter_map(|(name, constraint)| {
            let is_key = matches!(constraint, ColumnConstraint::PrimaryKey { .. });
            let is_unique = is_key || matches!(constraint, ColumnConstraint::Unique(_));
            let columns = Some(vec![lower_case(name)]);
            is_unique.then_some(UniqueSet { columns, is_key, sql: name })
        });
        of_columns.chain(self.constraints.iter().filter_map(|named| {
            let (listed, is_key) = match &named.constraint {
                TableConstraint::PrimaryKey { columns, .. } => (columns, true),
                TableConstraint::Unique { columns, .. } => (columns, false),
                _ => return None,
            };
            let columns = listed.iter().map(|column| listed_name(&column.expr)).collect();
            Some(UniqueSet { columns, is_key, sql: named })
        }))
    }

    /// Each foreign key's own columns, and what it refers to.
    pub(crate) fn foreign_keys(&self) -> impl Iterator<Item = (Vec<&Name>, &ForeignKeyClause)> {
        let of_columns = self.column_constraints().filter_map(|(name, constraint)| {
            let ColumnConstraint::ForeignKey { clause, .. } = constraint else { return None };
            Some((vec![name], clause))
        });
        of_columns.chain(self.constraints.iter().filter_map(|named| match &named.constraint {
            TableConstraint::ForeignKey { columns, clause, .. } => {
                Some((columns.iter().map(|column| &column.col_name).collect(), clause))
            }
            _ => None,
        }))
    }
}
