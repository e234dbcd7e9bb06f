//! One source frame as a portable commit.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use mvcc_log_cdc::{RowChange, Table, Transaction};
use mvcc_log_format::{DeleteIdentity, Op, OpBody, Record, SchemaRow, TableId};
use mvcc_log_writer::{Commit, KeyLayout, SchemaContext, TableInfo, WriteError};

use super::identity::Identities;
use crate::ArchiveError;

/// The name for a table that the source does not name. The writer leaves such a reserved name out of the frame.
const UNNAMED: &str = "sqlite_unnamed";

/// The names of one frame's tables, under the output's ids.
#[derive(Default)]
pub(super) struct Names(HashMap<TableId, Option<Arc<Table>>>);

impl SchemaContext for Names {
    fn table(&self, id: TableId) -> Option<TableInfo<'_>> {
        self.0.get(&id).map(|table| {
            TableInfo::new(table.as_ref().map_or(UNNAMED, |table| table.name()), KeyLayout::None)
        })
    }
}

pub(super) struct Rewriter {
    pub(super) commit: Commit,
    pub(super) names: Names,
    identities: Identities,
    /// The tables whose CREATE statement is in the output.
    defined: HashSet<TableId>,
    record: Vec<u8>,
    extension: Vec<u8>,
}

impl Rewriter {
    pub(super) fn new() -> Self {
        Self {
            commit: Commit::portable(mvcc_log_format::CommitTs(0)),
            names: Names::default(),
            identities: Identities::default(),
            defined: HashSet::new(),
            record: Vec::new(),
            extension: Vec::new(),
        }
    }

    pub(super) fn rewrite(
        &mut self,
        transaction: &Transaction<'_>,
        out: &Path,
    ) -> Result<(), ArchiveError> {
        let failed = ArchiveError::write(out);
        self.identities.enter(transaction.base_schema()).map_err(|cause| failed(cause.into()))?;
        self.commit.restart(transaction.commit_ts());
        transaction.meta().for_each(|(key, value)| self.commit.set_meta(key, value));
        transaction.for_each_op(|op, row| self.add(*op, row).map_err(&failed))?;
        self.names.0.clear();
        for table in transaction.frame().map_or(&[][..], |frame| frame.tables()) {
            self.names.0.insert(self.identities.id(table.id), transaction.table(table.id).cloned());
        }
        Ok(())
    }

    fn add(&mut self, op: Op<'_>, row: Option<&RowChange<'_>>) -> Result<(), WriteError> {
        if op.table == TableId::SCHEMA {
            return self.add_schema_op(op);
        }
        // A local copy has a shorter lifetime, so it can borrow from the buffers.
        let mut op = op;
        if op.table != TableId::NONE {
            op.table = self.identities.id(op.table);
        }
        self.record.clear();
        match (op.body, row) {
            // Without the CREATE statement a reader cannot fill in the rowid alias, defaults or whole reals.
            (OpBody::UpsertRow { rowid, record }, Some(row))
                if !self.defined.contains(&op.table) =>
            {
                // The engine encodes a custom type's default as it reads, so a short record stays short from there on.
                let columns = row.table().columns().unwrap_or_default().iter().enumerate();
                let end = columns
                    .skip(record.len())
                    .find(|(_, column)| column.custom_type().is_some() || column.has_stored_form());
                let len = end.map_or(usize::MAX, |(slot, _)| slot);
                let values = row.values().into_iter().flatten().take(len);
                op.body =
                    OpBody::UpsertRow { rowid, record: Record::encode(values, &mut self.record) };
            }
            (OpBody::DeleteRow { rowid }, Some(row)) => {
                let mut identity = DeleteIdentity::default();
                identity.key = row.key().map(|key| Record::encode(key, &mut self.record));
                identity.rowid = Some(rowid);
                if op.delete_identity()? != identity {
                    self.extension.clear();
                    identity.encode(&mut self.extension);
                    op.extension = &self.extension;
                }
            }
            _ => {}
        }
        self.commit.push(op)
    }

    fn add_schema_op(&mut self, op: Op<'_>) -> Result<(), WriteError> {
        let mut op = op;
        match op.body {
            OpBody::UpsertRow { rowid, record } => {
                let (rowid, bytes) = self.identities.put(rowid, record)?;
                let record = Record::parse(&bytes)?;
                self.defined.extend(SchemaRow::parse(record)?.id());
                op.body = OpBody::UpsertRow { rowid, record };
                self.commit.push(op)
            }
            OpBody::DeleteRow { rowid } => {
                if let Some(logged) =
                    op.delete_identity()?.old_record.filter(|_| !self.identities.knows(rowid))
                {
                    self.identities.put(rowid, logged)?;
                }
                // The delete of a row that is not there does nothing, and has no record to carry.
                let Some((rowid, old)) = self.identities.remove(rowid) else { return Ok(()) };
                op.body = OpBody::DeleteRow { rowid };
                self.commit.push_delete(op, Record::parse(&old)?, &self.names)
            }
            _ => self.commit.push(op),
        }
    }
}
