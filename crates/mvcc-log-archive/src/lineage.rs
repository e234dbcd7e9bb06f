//! Checks that a checkpoint left the schema as the log did. Turso 0.8.3 can bring back a dropped trigger or view
//! there, and its VACUUM can respell an object's SQL. No frame shows either.

use std::collections::BTreeMap;

use mvcc_log_cdc::archive::{ArchiveFolder, Manifest, Part};
use mvcc_log_cdc::reader::{Input, Reader, ReaderOptions};
use mvcc_log_cdc::{Base, CdcError, SchemaObject};
use mvcc_log_format::{ObjectKind, OpBody, SchemaRow, TableId, is_reserved_name};

use crate::ArchiveError;

/// All of a user's object that a checkpoint has to leave alone: kind, name, table and SQL.
type Definition = (ObjectKind, String, String, Option<String>);

/// Whether a sealed generation's schema and log lead to the user's objects in `base`.
pub(crate) fn leads_to(
    folder: &ArchiveFolder,
    sealed: &Manifest,
    options: &ReaderOptions,
    base: &Base,
) -> Result<bool, ArchiveError> {
    let (start, options) = folder.schema(sealed, options)?;
    let mut rows: BTreeMap<_, _> = start.iter().map(|row| (row.rowid(), of_object(row))).collect();
    let path = folder.file(sealed.sequence, Part::Log);
    let unreadable = |error| CdcError::from_read(&path, error);
    let mut reader = Reader::new(Input::open(&path).map_err(ArchiveError::io(&path))?, options);
    while let Some(frame) = reader.next_transaction().map_err(unreadable)? {
        if frame.commit_ts().0 <= sealed.boundary || !frame.has_schema_ops() {
            continue;
        }
        let mut ops = frame.ops();
        while let Some(op) = ops.next_op().map_err(unreadable)? {
            match op.body {
                _ if op.table != TableId::SCHEMA => {}
                OpBody::DeleteRow { rowid } => drop(rows.remove(&rowid)),
                OpBody::UpsertRow { rowid, record } => {
                    let Ok(row) = SchemaRow::parse(record) else { return Ok(false) };
                    rows.insert(rowid, definition(row.kind, row.name, row.table_name, row.sql));
                }
                _ => {}
            }
        }
    }
    Ok(sorted(rows.into_values()) == sorted(base.objects().iter().map(of_object)))
}

fn of_object(object: &SchemaObject) -> Option<Definition> {
    definition(object.kind(), object.name(), object.table_name(), object.sql())
}

fn definition(kind: ObjectKind, name: &str, table: &str, sql: Option<&str>) -> Option<Definition> {
    let is_users = !is_reserved_name(name) && !is_reserved_name(table);
    is_users.then(|| (kind, name.into(), table.into(), sql.map(Into::into)))
}

fn sorted(definitions: impl Iterator<Item = Option<Definition>>) -> Vec<Definition> {
    let mut all: Vec<_> = definitions.flatten().collect();
    all.sort_unstable();
    all
}
