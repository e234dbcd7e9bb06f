//! The statements that define a database's own types. They are rows of a table, and not of `sqlite_schema`.

use std::sync::Arc;

use mvcc_log_format::{Record, Value};

use crate::archive::Archive;
use crate::{DatabaseImage, HistoryError, HistoryOptions, SchemaEntry};

/// The table that has a row for each CREATE TYPE and CREATE DOMAIN.
pub const TYPES_TABLE: &str = "__turso_internal_types";

/// The statement in a row of [`TYPES_TABLE`].
pub fn type_statement(row: Record<'_>) -> Option<&str> {
    let Value::Text(sql) = row.get(1)? else { return None };
    str::from_utf8(sql).ok()
}

/// The types that a generation starts with.
pub enum BaseTypes {
    /// Their statements.
    Known(Arc<[String]>),
    /// They are in the pages of this archived generation, which are fetched only on demand.
    Archived(Archive, u64, Box<HistoryOptions>),
}

impl BaseTypes {
    /// The statements.
    pub fn load(self) -> Result<Arc<[String]>, HistoryError> {
        match self {
            Self::Known(statements) => Ok(statements),
            Self::Archived(archive, sequence, options) => archive.types(sequence, &options),
        }
    }
}

impl DatabaseImage {
    pub(crate) fn types(&self, schema: &[SchemaEntry]) -> Result<Arc<[String]>, HistoryError> {
        let mut statements = Vec::new();
        if let Some(table) = schema.iter().find(|entry| entry.name == TYPES_TABLE) {
            self.walk().for_each_record(table.root_page, |_, row| {
                statements.extend(type_statement(row).map(str::to_owned));
                Ok::<_, HistoryError>(())
            })?;
        }
        Ok(statements.into())
    }
}
