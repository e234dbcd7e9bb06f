//! Turns a frame's row ops into row changes: a delete directly followed by an upsert of its rowid is an update.

use std::sync::Arc;

use mvcc_log_format::{Op, OpBody, Record, Rowid, TableId};
use mvcc_log_reader::Transaction;

use crate::decoder::{Decoder, KeySource, TablePlan};
use crate::index_keys::IndexKeys;
use crate::{CdcError, RowAction, RowChange, Table};

/// Most keys are short enough to be held without an allocation.
const INLINE_KEY_LEN: usize = 64;

/// The key of the latest delete, which has to outlive its op.
struct HeldKey {
    inline: [u8; INLINE_KEY_LEN],
    spilled: Vec<u8>,
    len: usize,
}

impl HeldKey {
    #[inline]
    fn set(&mut self, bytes: &[u8]) {
        self.len = bytes.len();
        match self.inline.get_mut(..bytes.len()) {
            Some(inline) => inline.copy_from_slice(bytes),
            None => bytes.clone_into(&mut self.spilled),
        }
    }

    #[inline]
    fn get(&self) -> &[u8] {
        self.inline.get(..self.len).unwrap_or(&self.spilled)
    }
}

/// Discards a logged key whose length is not that of the table's key.
#[inline(always)]
pub(crate) fn checked_key<'k>(
    bytes: &'k [u8],
    table: &Table,
    source: KeySource,
) -> Option<Record<'k>> {
    let key = Record::parse(bytes).ok()?;
    let expected = table.key().len() + usize::from(matches!(source, KeySource::Index(_)));
    (table.columns().is_none() || key.len() == expected).then_some(key)
}

/// Finds the plan of an op's table, which mostly is that of the op before.
pub(crate) struct PlanFinder<'a> {
    plans: &'a [TablePlan],
    latest: usize,
}

impl<'a> PlanFinder<'a> {
    #[inline]
    pub(crate) fn new(plans: &'a [TablePlan]) -> Self {
        Self { plans, latest: 0 }
    }

    /// `None` for a table whose rows give no events.
    #[inline(always)]
    pub(crate) fn wanted(&mut self, id: TableId) -> Option<(&'a Arc<Table>, KeySource)> {
        if self.plans.get(self.latest)?.id != id {
            self.latest = self.plans.binary_search_by_key(&id, |plan| plan.id).ok()?;
        }
        let plan = &self.plans[self.latest];
        plan.named.as_ref().filter(|_| plan.wanted).map(|table| (table, plan.keys))
    }
}

/// The key of a row delete as the frame tells it, or nothing.
#[inline(always)]
pub(crate) fn logged_key<'k>(
    op: &Op<'k>,
    rowid: Rowid,
    source: KeySource,
    index_keys: &'k mut IndexKeys<'_>,
) -> Result<&'k [u8], mvcc_log_reader::ReadError> {
    Ok(match source {
        KeySource::None => &[],
        KeySource::Extension => op
            .delete_identity()
            .ok()
            .and_then(|identity| identity.key)
            .map_or(&[], |key| key.as_bytes()),
        KeySource::Index(index) => index_keys.next_key(index, rowid)?,
    })
}

#[inline]
pub(crate) fn for_each_row<E: From<CdcError>>(
    transaction: Transaction<'_>,
    decoder: &Decoder,
    has_old_rows: bool,
    mut visit: impl FnMut(&RowChange<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let failed = CdcError::reading(&decoder.path);
    let mut plans = PlanFinder::new(&decoder.plans);
    let mut index_keys = IndexKeys::new(transaction, &decoder.plans, decoder.key_memory);
    let mut key = HeldKey { inline: [0; INLINE_KEY_LEN], spilled: Vec::new(), len: 0 };
    let mut deleted: Option<(&Arc<Table>, KeySource, Rowid)> = None;
    let mut ops = transaction.ops();
    loop {
        let op = ops.next_op().map_err(&failed)?;
        if let Some((table, source, rowid)) = deleted.take() {
            let record =
                match op {
                    Some(Op {
                        table: id, body: OpBody::UpsertRow { rowid: next, record }, ..
                    }) if id == table.id() && next == rowid => Some(record),
                    _ => None,
                };
            let action = if record.is_some() { RowAction::Update } else { RowAction::Delete };
            let former_key = checked_key(key.get(), table, source);
            visit(&RowChange { action, table, rowid, record, former_key, old: None })?;
            if record.is_some() {
                continue;
            }
        }
        let Some(op) = op else { return Ok(()) };
        match op.body {
            OpBody::UpsertRow { rowid, record } => {
                if let Some((table, _)) = plans.wanted(op.table) {
                    visit(&RowChange::new(RowAction::Insert, table, rowid, record))?;
                }
            }
            OpBody::DeleteRow { rowid } => {
                if let Some((table, source)) = plans.wanted(op.table) {
                    // An old row has its key, which saves the search for it.
                    let source = if has_old_rows && matches!(source, KeySource::Index(_)) {
                        KeySource::None
                    } else {
                        source
                    };
                    key.set(logged_key(&op, rowid, source, &mut index_keys).map_err(&failed)?);
                    deleted = Some((table, source, rowid));
                }
            }
            _ => {}
        }
    }
}
