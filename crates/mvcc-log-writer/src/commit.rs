use std::ops::Range;

use mvcc_log_format::{
    CommitTs, DeleteIdentity, FormatError, ObjectKind, Op, OpBody, Record, Rowid, SchemaRow,
    TableId, Value, is_reserved_name,
};

use crate::{KeyLayout, SchemaContext, WriteError};

/// A table that the commit's own `sqlite_schema` ops name.
#[derive(Debug)]
pub(crate) struct NamedTable {
    pub(crate) id: TableId,
    /// Whether the name is from a deleted row, which a new row outranks.
    pub(crate) is_old: bool,
    pub(crate) name: Range<usize>,
}

/// One transaction's ops and metadata, ready to be framed. Reuse it with [`restart`](Self::restart).
///
/// Give the ops in the engine's order: schema rows first, an update as a delete directly followed by an upsert,
/// a header op last. Recovery builds no index entries, so a log meant for the engine needs the index ops too.
///
/// Once an op is refused the commit cannot be framed, so an ignored error loses nothing silently.
#[derive(Debug, Default)]
pub struct Commit {
    pub(crate) commit_ts: CommitTs,
    pub(crate) portable: bool,
    pub(crate) refused_an_op: bool,
    pub(crate) payload: Vec<u8>,
    pub(crate) op_count: u32,
    has_header: bool,
    /// The ids that have row ops. An id may be listed more than once.
    pub(crate) row_tables: Vec<TableId>,
    pub(crate) named_tables: Vec<NamedTable>,
    /// Sorted by key.
    pub(crate) meta: Vec<(Range<usize>, Range<usize>)>,
    /// The text that the ranges in the other fields index.
    pub(crate) text: String,
    key: Vec<u8>,
    extension: Vec<u8>,
}

impl Commit {
    /// An empty commit that will get an extension frame, with names, metadata and delete keys.
    pub fn portable(commit_ts: CommitTs) -> Self {
        Self { commit_ts, portable: true, ..Self::default() }
    }

    /// An empty commit that will get a plain frame, as stock Turso writes them. Its metadata is not stored.
    pub fn plain(commit_ts: CommitTs) -> Self {
        Self { commit_ts, ..Self::default() }
    }

    /// Forgets ops and metadata for the next transaction, and keeps the buffers.
    #[inline]
    pub fn restart(&mut self, commit_ts: CommitTs) {
        self.commit_ts = commit_ts;
        (self.refused_an_op, self.has_header, self.op_count) = (false, false, 0);
        self.payload.clear();
        self.row_tables.clear();
        self.named_tables.clear();
        self.meta.clear();
        self.text.clear();
    }

    /// Sets one key of the transaction's metadata. No key is special.
    #[inline]
    pub fn set_meta(&mut self, key: &str, value: &str) {
        let found = self.meta.binary_search_by(|(known, _)| self.text[known.clone()].cmp(key));
        let entry = (self.keep(key), self.keep(value));
        match found {
            Ok(index) => self.meta[index] = entry,
            Err(index) => self.meta.insert(index, entry),
        }
    }

    /// Writes a row.
    #[inline]
    pub fn upsert_row(
        &mut self,
        table: TableId,
        rowid: Rowid,
        record: Record<'_>,
    ) -> Result<(), WriteError> {
        self.push(Op::new(table, OpBody::UpsertRow { rowid, record }))
    }

    /// Deletes a row whose stored columns were `old_row`. See [`push_delete`](Self::push_delete).
    pub fn delete_row(
        &mut self,
        table: TableId,
        rowid: Rowid,
        old_row: Record<'_>,
        schema: &(impl SchemaContext + ?Sized),
    ) -> Result<(), WriteError> {
        self.push_delete(Op::new(table, OpBody::DeleteRow { rowid }), old_row, schema)
    }

    /// Adds a row delete and, in a portable commit, attaches its identity: the key projected from `old_row` and the
    /// rowid, or for `sqlite_schema` the whole of `old_row`.
    pub fn push_delete(
        &mut self,
        op: Op<'_>,
        old_row: Record<'_>,
        schema: &(impl SchemaContext + ?Sized),
    ) -> Result<(), WriteError> {
        let mut extension = std::mem::take(&mut self.extension);
        extension.clear();
        let result = self.identify(&op, old_row, schema, &mut extension).and_then(|()| {
            let mut op = op;
            op.extension = &extension;
            self.push(op)
        });
        self.extension = extension;
        self.refused_an_op |= result.is_err();
        result
    }

    /// Adds any op as it is, with its flags and extension.
    #[inline(always)]
    pub fn push(&mut self, op: Op<'_>) -> Result<(), WriteError> {
        self.note(&op).inspect_err(|_| self.refused_an_op = true)?;
        op.encode(&mut self.payload);
        Ok(())
    }

    /// Adds `op_count` ops that the engine has serialized already. They go through the recovery parser and are
    /// stored unchanged, so deletes must carry their extensions.
    pub fn extend_serialized(&mut self, payload: &[u8], op_count: u32) -> Result<(), WriteError> {
        self.note_serialized(payload, op_count).inspect_err(|_| self.refused_an_op = true)?;
        self.payload.extend_from_slice(payload);
        Ok(())
    }

    #[inline]
    pub(crate) fn meta(&self) -> impl Iterator<Item = (&str, &str)> {
        self.meta.iter().map(|(key, value)| (&self.text[key.clone()], &self.text[value.clone()]))
    }

    fn identify(
        &mut self,
        op: &Op<'_>,
        old_row: Record<'_>,
        schema: &(impl SchemaContext + ?Sized),
        extension: &mut Vec<u8>,
    ) -> Result<(), WriteError> {
        let OpBody::DeleteRow { rowid } = op.body else { return Err(FormatError::OpFields.into()) };
        if !self.portable {
            return Ok(());
        }
        let mut identity = DeleteIdentity::default();
        identity.rowid = Some(rowid);
        if op.table == TableId::SCHEMA {
            identity.old_record = Some(old_row);
        } else {
            // An unknown table may yet be named by this commit's schema rows; framing decides.
            let Some(table) = schema.table(op.table).filter(|table| !is_reserved_name(table.name))
            else {
                return Ok(());
            };
            self.key.clear();
            identity.key = match table.key {
                KeyLayout::None | KeyLayout::Slots([]) => None,
                KeyLayout::RowidAlias => {
                    Some(Record::encode([Value::Integer(rowid.0)], &mut self.key))
                }
                KeyLayout::Slots(slots) => {
                    if let Some(&slot) = slots.iter().find(|&&slot| slot >= old_row.len()) {
                        return Err(WriteError::MissingKeyValue { table: op.table, rowid, slot });
                    }
                    Some(Record::encode(
                        slots.iter().filter_map(|&slot| old_row.get(slot)),
                        &mut self.key,
                    ))
                }
            };
        }
        identity.encode(extension);
        Ok(())
    }

    fn note_serialized(&mut self, mut payload: &[u8], op_count: u32) -> Result<(), WriteError> {
        for _ in 0..op_count {
            let op;
            (op, payload) = Op::parse(payload)?;
            self.note(&op)?;
        }
        if payload.is_empty() { Ok(()) } else { Err(FormatError::OpCount.into()) }
    }

    /// Refuses what a reader would refuse, and notes the ids that need names.
    #[inline(always)]
    fn note(&mut self, op: &Op<'_>) -> Result<(), WriteError> {
        match op.body {
            OpBody::Header(_) => {
                let is_bare =
                    op.table == TableId::NONE && !op.btree_resident && op.extension.is_empty();
                if !is_bare || std::mem::replace(&mut self.has_header, true) {
                    return Err(FormatError::DatabaseHeader.into());
                }
            }
            _ if op.table == TableId::NONE => return Err(FormatError::OpFields.into()),
            OpBody::UpsertIndex(_) | OpBody::DeleteIndex(_) => {}
            _ if op.table == TableId::SCHEMA => self.note_schema_op(*op)?,
            body => {
                if matches!(body, OpBody::DeleteRow { .. }) {
                    op.delete_identity()?;
                }
                if !self.row_tables.iter().rev().take(8).any(|&id| id == op.table) {
                    self.row_tables.push(op.table);
                }
            }
        }
        self.op_count = self.op_count.checked_add(1).ok_or(FormatError::OpCount)?;
        Ok(())
    }

    #[cold]
    fn note_schema_op(&mut self, op: Op<'_>) -> Result<(), WriteError> {
        let (record, is_old) = match (op.body, op.delete_identity()?.old_record) {
            (OpBody::UpsertRow { record, .. }, _) => (record, false),
            (_, Some(record)) => (record, true),
            (OpBody::DeleteRow { rowid }, None) if self.portable => {
                return Err(WriteError::MissingSchemaRecord(rowid));
            }
            _ => return Ok(()),
        };
        let row = SchemaRow::parse(record)?;
        if let (ObjectKind::Table, Some(id)) = (row.kind, row.id()) {
            let name = self.keep(row.name);
            self.named_tables.push(NamedTable { id, is_old, name });
        }
        Ok(())
    }

    #[inline]
    fn keep(&mut self, string: &str) -> Range<usize> {
        self.text.push_str(string);
        self.text.len() - string.len()..self.text.len()
    }
}
