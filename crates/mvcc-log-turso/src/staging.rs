//! A transaction's ops on their way from the engine to the writer.
//!
//! The engine hands ops over while other transactions commit, so they wait in its record, deleted rows and all, and
//! are resolved in log order. Before that, the engine parses the record to build an object map of its own, and
//! fails the commit if it cannot. So the record shows it one index op, which needs no name, with ours inside.

use std::cell::Cell;
use std::sync::Arc;

use mvcc_log_format::portable::Field;
use mvcc_log_format::{
    CommitTs, DatabaseHeader, FormatError, FrameHeader, LogHeader, Op, OpBody, Record, Rowid,
    TableId,
};
use mvcc_log_writer::{Commit, WriteError};
use turso_core::mvcc::database::{LogRecord, RowKey, RowVersion, TxTimestampOrID};
use turso_core::mvcc::persistent_storage::{DurableStorage, Storage};
use turso_core::storage::sqlite3_ondisk::DatabaseHeader as EngineHeader;
use turso_core::{File, IO, LimboError, MemoryIO, OpenFlags, SharedBufferData};

use crate::catalog::{Catalog, SchemaEdit};

/// The room that the engine leaves for its framing. The commit timestamp waits at its start.
const PREFIX_LEN: usize = 80;
/// An index upsert on id -1, and its length as a varint of fixed width.
const ENVELOPE: [u8; 14] = [2, 0, 255, 255, 255, 255, 128, 128, 128, 128, 128, 128, 128, 0];
const OPS_AT: usize = PREFIX_LEN + ENVELOPE.len();
/// Kind, b-tree flag, table id, rowid and length.
const ENTRY_LEN: usize = 1 + 1 + 4 + 8 + 8;

const UPSERT_ROW: u8 = 0;
const DELETE_ROW: u8 = 1;
const UPSERT_INDEX: u8 = 2;
const DELETE_INDEX: u8 = 3;
const HEADER: u8 = 4;

#[derive(Default)]
struct Entry<'a> {
    kind: u8,
    btree_resident: bool,
    table: i32,
    rowid: i64,
    /// The row, the deleted row, the index key or the header.
    bytes: &'a [u8],
}

impl<'a> Entry<'a> {
    #[inline]
    fn stage(&self, record: &mut LogRecord) -> turso_core::Result<()> {
        let buffer = &mut record.buf;
        buffer.try_reserve(ENVELOPE.len() + ENTRY_LEN + self.bytes.len())?;
        if buffer.len() == PREFIX_LEN {
            buffer.extend_from_slice(&ENVELOPE);
        }
        buffer.extend_from_slice(&[self.kind, self.btree_resident.into()]);
        buffer.extend_from_slice(&self.table.to_le_bytes());
        buffer.extend_from_slice(&self.rowid.to_le_bytes());
        buffer.extend_from_slice(&(self.bytes.len() as u64).to_le_bytes());
        buffer.extend_from_slice(self.bytes);
        let length = (buffer.len() - OPS_AT) as u64;
        for (index, byte) in buffer[OPS_AT - 8..OPS_AT].iter_mut().rev().enumerate() {
            *byte = *byte & 128 | (length >> (7 * index)) as u8 & 127;
        }
        record.op_count = 1;
        Ok(())
    }

    #[inline]
    fn take(staged: &mut &'a [u8]) -> Option<Self> {
        let (&[kind, btree_resident], rest) = staged.split_first_chunk()?;
        let (&table, rest) = rest.split_first_chunk()?;
        let (&rowid, rest) = rest.split_first_chunk()?;
        let (&length, rest) = rest.split_first_chunk()?;
        let bytes;
        (bytes, *staged) = rest.split_at_checked(u64::from_le_bytes(length) as usize)?;
        let (table, rowid) = (i32::from_le_bytes(table), i64::from_le_bytes(rowid));
        Some(Self { kind, btree_resident: btree_resident != 0, table, rowid, bytes })
    }

    #[inline]
    fn op(&self) -> Result<Op<'a>, FormatError> {
        let rowid = Rowid(self.rowid);
        let body = match self.kind {
            UPSERT_ROW => OpBody::UpsertRow { rowid, record: Record::parse(self.bytes)? },
            DELETE_ROW => OpBody::DeleteRow { rowid },
            UPSERT_INDEX => OpBody::UpsertIndex(Record::parse(self.bytes)?),
            DELETE_INDEX => OpBody::DeleteIndex(Record::parse(self.bytes)?),
            _ => OpBody::Header(DatabaseHeader::parse(self.bytes)?),
        };
        let mut op = Op::new(TableId::new(self.table).unwrap_or(TableId::NONE), body);
        op.btree_resident = self.btree_resident;
        Ok(op)
    }
}

#[inline]
pub(crate) fn stage_row(record: &mut LogRecord, version: &RowVersion) -> turso_core::Result<()> {
    let is_delete = version.end().is_some();
    if let Some(TxTimestampOrID::Timestamp(commit_ts)) = version.end().or(version.begin()) {
        record.buf[..8].copy_from_slice(&commit_ts.to_le_bytes());
    }
    let (kind, rowid) = match version.row.id.row_id {
        RowKey::Int(rowid) => (if is_delete { DELETE_ROW } else { UPSERT_ROW }, rowid),
        RowKey::Record(_) => (if is_delete { DELETE_INDEX } else { UPSERT_INDEX }, 0),
    };
    // An id out of range becomes 0, which the writer refuses.
    let table = i32::try_from(i64::from(version.row.id.table_id)).unwrap_or(0);
    let (btree_resident, bytes) = (version.btree_resident, version.row.payload());
    Entry { kind, btree_resident, table, rowid, bytes }.stage(record)
}

/// The header's bytes are private to the engine, so its own storage spells them out.
pub(crate) fn stage_header(
    record: &mut LogRecord,
    header: &EngineHeader,
) -> turso_core::Result<()> {
    let start = record.buf.len();
    scratch_storage()?.serialize_database_header(record, header)?;
    let bytes = record.buf[record.buf.len() - DatabaseHeader::LEN..].to_vec();
    record.buf.truncate(start);
    Entry { kind: HEADER, bytes: &bytes, ..Entry::default() }.stage(record)
}

/// A transaction that is ready to be resolved.
pub(crate) enum Staged {
    Rows(LogRecord),
    HeaderOnly { commit_ts: CommitTs, ops: Vec<u8>, metadata: Vec<u8> },
}

impl Staged {
    /// With no row to tell it, a record shows its timestamp only in a frame that the engine makes of it.
    #[inline]
    pub(crate) fn new(record: LogRecord) -> turso_core::Result<Self> {
        if commit_ts(&record) != CommitTs(0) {
            return Ok(Self::Rows(record));
        }
        let (ops, metadata) = (ops(&record).to_vec(), record.portable_changes.to_vec());
        let framed = Cell::new(None);
        let note = |log: SharedBufferData, _| {
            let frame = log.as_slice().get(LogHeader::LEN..).unwrap_or_default();
            framed.set(FrameHeader::parse(frame).ok().flatten());
            Ok(())
        };
        let (_written, _) = scratch_storage()?.log_tx(record, Some(&note))?;
        let header = framed
            .get()
            .ok_or_else(|| LimboError::InternalError("a commit has no timestamp".into()))?;
        Ok(Self::HeaderOnly { commit_ts: header.commit_ts, ops, metadata })
    }

    /// Fills `commit`, and lists in `edits` what the transaction does to the catalog.
    #[inline]
    pub(crate) fn resolve(
        &self,
        catalog: &Catalog,
        commit: &mut Commit,
        edits: &mut Vec<SchemaEdit>,
    ) -> Result<(), WriteError> {
        let (commit_ts, mut staged, metadata) = match self {
            Self::Rows(record) => (commit_ts(record), ops(record), &record.portable_changes[..]),
            Self::HeaderOnly { commit_ts, ops, metadata } => (*commit_ts, &ops[..], &metadata[..]),
        };
        commit.restart(commit_ts);
        edits.clear();
        copy_meta(metadata, commit)?;
        while !staged.is_empty() {
            let entry = Entry::take(&mut staged).ok_or(FormatError::OpLength)?;
            let op = entry.op()?;
            edits.extend(SchemaEdit::of(&op)?);
            match entry.kind {
                DELETE_ROW => commit.push_delete(op, Record::parse(entry.bytes)?, catalog)?,
                _ => commit.push(op)?,
            }
        }
        Ok(())
    }
}

fn commit_ts(record: &LogRecord) -> CommitTs {
    CommitTs(record.buf.first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes)))
}

fn ops(record: &LogRecord) -> &[u8] {
    record.buf.get(OPS_AT..).unwrap_or_default()
}

/// The engine gives a connection's metadata as the fields of a `PortableTxn`, strings first.
fn copy_meta(mut fields: &[u8], commit: &mut Commit) -> Result<(), FormatError> {
    let mut strings = Vec::new();
    while let Some(field) = Field::take(&mut fields)? {
        match field {
            Field::String(bytes) => strings.push(bytes),
            Field::Meta { key_ref, value_ref } => {
                let text = |index: u64| {
                    let bytes = strings.get(index as usize);
                    bytes
                        .and_then(|bytes| str::from_utf8(bytes).ok())
                        .ok_or(FormatError::ExtensionBlock)
                };
                commit.set_meta(text(key_ref)?, text(value_ref)?);
            }
            _ => {}
        }
    }
    Ok(())
}

pub(crate) fn empty_file() -> turso_core::Result<Arc<dyn File>> {
    MemoryIO::new().open_file("empty", OpenFlags::Create, false)
}

fn scratch_storage() -> turso_core::Result<Storage> {
    Ok(Storage::new(empty_file()?, Arc::new(MemoryIO::new()), None))
}
