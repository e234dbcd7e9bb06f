//! What verifying a frame's ops finds out on the way, so that consumers need no pass of their own.

use mvcc_log_format::{DatabaseHeader, FormatError, Op, OpBody, Record, SchemaRow, TableId};

/// How many of the latest entries are searched before a new one is added.
const RECENT: usize = 8;

/// The row ops of one transaction on one table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableUse {
    /// The table.
    pub id: TableId,
    /// Rows written.
    pub upserts: u32,
    /// Rows deleted, including the first half of each update.
    pub deletes: u32,
    /// The most values in any written row.
    pub widest_row: u32,
}

impl TableUse {
    const fn unused(id: TableId) -> Self {
        Self { id, upserts: 0, deletes: 0, widest_row: 0 }
    }

    fn add(&mut self, other: &Self) {
        self.upserts += other.upserts;
        self.deletes += other.deletes;
        self.widest_row = self.widest_row.max(other.widest_row);
    }
}

pub(crate) struct Summary {
    /// The latest run of ops on one table. Most frames have no other, and then never touch the list.
    run: TableUse,
    tables: Vec<TableUse>,
    pub(crate) has_schema_ops: bool,
    pub(crate) header: Option<[u8; DatabaseHeader::LEN]>,
    merged_len: usize,
}

impl Default for Summary {
    fn default() -> Self {
        let run = TableUse::unused(TableId::NONE);
        Self { run, tables: Vec::new(), has_schema_ops: false, header: None, merged_len: 0 }
    }
}

impl Summary {
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.run.id = TableId::NONE;
        self.tables.clear();
        self.has_schema_ops = false;
        self.header = None;
        self.merged_len = 0;
    }

    /// After [`finish`](Self::finish), one entry for each table, sorted by id.
    #[inline(always)]
    pub(crate) fn tables(&self) -> &[TableUse] {
        if self.run.id == TableId::NONE { &self.tables } else { std::slice::from_ref(&self.run) }
    }

    /// Checks and counts the ops of a frame that is in memory.
    #[inline(always)]
    pub(crate) fn add_payload(
        &mut self,
        mut payload: &[u8],
        op_count: u32,
    ) -> Result<(), FormatError> {
        for _ in 0..op_count {
            if payload.is_empty() {
                return Err(FormatError::OpCount);
            }
            let op;
            (op, payload) = Op::parse(payload)?;
            self.add(&op)?;
        }
        if payload.is_empty() { Ok(()) } else { Err(FormatError::OpCount) }
    }

    /// Checks what parsing the op did not, and counts it.
    #[inline(always)]
    pub(crate) fn add(&mut self, op: &Op<'_>) -> Result<(), FormatError> {
        match op.body {
            OpBody::UpsertRow { record, .. } if op.table == TableId::SCHEMA => {
                self.add_schema_op(Some(record.as_bytes()))?;
            }
            OpBody::UpsertRow { record, .. } => {
                let table = self.table(op.table);
                table.upserts += 1;
                table.widest_row = table.widest_row.max(record.len() as u32);
            }
            OpBody::DeleteRow { .. } => {
                let identity = op.delete_identity()?;
                if op.table == TableId::SCHEMA {
                    return self.add_schema_op(identity.old_record.map(|record| record.as_bytes()));
                }
                self.table(op.table).deletes += 1;
            }
            OpBody::Header(header) if self.header.replace(*header.as_bytes()).is_some() => {
                return Err(FormatError::DatabaseHeader);
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes bytes, not the op, so that the common ops never have to be stored for this call.
    #[cold]
    fn add_schema_op(&mut self, record: Option<&[u8]>) -> Result<(), FormatError> {
        self.has_schema_ops = true;
        record.map_or(Ok(()), |bytes| SchemaRow::parse(Record::parse(bytes)?).map(drop))
    }

    #[inline(always)]
    fn table(&mut self, id: TableId) -> &mut TableUse {
        if self.run.id != id {
            if self.run.id != TableId::NONE {
                self.end_run();
            }
            self.run = TableUse::unused(id);
        }
        &mut self.run
    }

    #[inline(never)]
    fn end_run(&mut self) {
        let run = std::mem::replace(&mut self.run, TableUse::unused(TableId::NONE));
        match self.tables.iter_mut().rev().take(RECENT).find(|table| table.id == run.id) {
            Some(table) => table.add(&run),
            None => self.tables.push(run),
        }
        // Repeats are merged each time that the list doubles, which keeps any mix of ids at n log n.
        if self.tables.len() > 2 * self.merged_len + 8 * RECENT {
            self.merge();
        }
    }

    #[inline(always)]
    pub(crate) fn finish(&mut self) {
        if !self.tables.is_empty() {
            self.end_run();
            self.merge();
        }
    }

    #[inline(never)]
    fn merge(&mut self) {
        self.tables.sort_unstable_by_key(|table| table.id);
        self.tables.dedup_by(|repeat, first| {
            let same = repeat.id == first.id;
            if same {
                first.add(repeat);
            }
            same
        });
        self.merged_len = self.tables.len();
    }
}
