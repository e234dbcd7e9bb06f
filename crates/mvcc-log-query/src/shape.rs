//! A table's columns as SQLite is to see them.

use std::sync::Arc;

use mvcc_log_cdc::{
    Affinity, Column, CustomType, SchemaObject, Table, parse_table_statement, quoted,
};
use turso_parser::ast::{ColumnConstraint, ColumnDefinition, CreateTableBody, Stmt};

/// The collation of a column that SQLite must not compare.
pub(crate) const TURSO_ONLY: &str = "only Turso can compare it";

pub(crate) struct Shape {
    pub(crate) table: Arc<Table>,
    /// In declared order.
    pub(crate) fields: Vec<Field>,
}

pub(crate) struct Field {
    pub(crate) name: String,
    pub(crate) origin: Origin,
    /// Whether SQLite turns a text into a number before it compares it to this column.
    pub(crate) is_numeric: bool,
    /// Its name, type and collation.
    pub(crate) declaration: String,
    is_turso_only: bool,
}

pub(crate) enum Origin {
    /// Its place among the stored columns.
    Stored(usize),
    /// The expression of a virtual column.
    Generated(String),
}

impl Shape {
    /// The error says why the table cannot be read.
    pub(crate) fn of(object: &SchemaObject) -> Result<Self, String> {
        let (Some(table), Some(sql)) = (object.table(), object.sql()) else {
            return Err("it is a virtual table".into());
        };
        let statement = parse_table_statement(sql)?;
        let (
            Stmt::CreateTable {
                body: CreateTableBody::ColumnsAndConstraints { columns, .. }, ..
            },
            Some(stored),
        ) = (statement, table.columns())
        else {
            return Err("its columns are unknown".into());
        };
        if table.is_without_rowid() {
            return Err("it is WITHOUT ROWID".into());
        }
        let fields = columns.iter().map(|definition| Field::of(definition, stored));
        Ok(Self { table: table.clone(), fields: fields.collect() })
    }

    /// The names of the columns that can only be selected.
    pub(crate) fn turso_only(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(|field| field.is_turso_only).map(|field| field.name.as_str())
    }

    pub(crate) fn declaration(&self) -> String {
        let fields = Vec::from_iter(self.fields.iter().map(|field| field.declaration.as_str()));
        format!("CREATE TABLE x({})", fields.join(", "))
    }
}

impl Field {
    fn of(definition: &ColumnDefinition, stored: &[Column]) -> Self {
        let name = definition.col_name.as_str().to_owned();
        let (mut collation, mut expression) = ("BINARY", String::new());
        for named in &definition.constraints {
            match &named.constraint {
                ColumnConstraint::Collate { collation_name } => collation = collation_name.as_str(),
                ColumnConstraint::Generated { expr, .. } => expression = expr.to_string(),
                _ => {}
            }
        }
        let slot = stored.iter().position(|column| column.name() == name);
        let column = slot.map(|slot| &stored[slot]);
        let (kind, is_turso_only) = match column {
            Some(column) => type_of(column),
            None => (definition.col_type.as_ref().map_or("BLOB", |it| &it.name), false),
        };
        let collation = quoted(match column.and_then(Column::custom_type) {
            _ if is_turso_only => TURSO_ONLY,
            // Turso compares the bytes that the digits stand for.
            Some(CustomType::Uuid) => "NOCASE",
            _ => collation,
        });
        Self {
            declaration: format!("{} {} COLLATE {collation}", quoted(&name), quoted(kind)),
            origin: slot.map_or(Origin::Generated(expression), Origin::Stored),
            is_numeric: !matches!(kind, "TEXT" | "BLOB"),
            is_turso_only,
            name,
        }
    }
}

/// The name of a column's affinity, and whether its type has operators of its own.
fn type_of(column: &Column) -> (&'static str, bool) {
    use CustomType::{Bigint, Boolean, Bytea, Numeric, Smallint, UserDefined};
    match (column.custom_type(), column.affinity()) {
        _ if column.array_dimensions() > 0 => ("TEXT", true),
        (Some(Numeric | UserDefined), _) => ("TEXT", true),
        (Some(Bigint | Boolean | Smallint), _) | (None, Affinity::Integer) => ("INTEGER", false),
        (Some(Bytea), _) | (None, Affinity::Blob) => ("BLOB", false),
        (Some(_), _) | (None, Affinity::Text) => ("TEXT", false),
        (None, Affinity::Real) => ("REAL", false),
        (None, Affinity::Numeric) => ("NUMERIC", false),
    }
}
