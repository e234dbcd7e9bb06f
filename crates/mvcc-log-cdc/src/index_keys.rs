//! Finds the keys of deletes that carry none, in the frame's deletes on the key's index.
//!
//! An index op may stand anywhere in its frame. So the next stretch of deletes is listed first, and then one pass
//! over the frame picks out their keys. A stretch is as long as the memory limit allows.

use mvcc_log_format::{OpBody, Record, Rowid, TableId, Value};
use mvcc_log_reader::{ReadError, Transaction};

use crate::decoder::{KeySource, TablePlan};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Nothing,
    /// A range of [`IndexKeys::bytes`].
    Key {
        start: usize,
        end: usize,
        btree_resident: bool,
    },
    /// Two index entries went for this rowid, and nothing says which was the row's.
    Ambiguous,
}

#[derive(Clone, Copy)]
struct Wanted {
    index: TableId,
    rowid: Rowid,
    found: Found,
}

pub(crate) struct IndexKeys<'a> {
    transaction: Transaction<'a>,
    plans: &'a [TablePlan],
    memory: usize,
    /// The most deletes in a stretch.
    stretch: usize,
    /// How many deletes have been asked for, and how many the stretches so far cover.
    asked: usize,
    covered: usize,
    /// Sorted by index and rowid.
    wanted: Vec<Wanted>,
    bytes: Vec<u8>,
}

impl<'a> IndexKeys<'a> {
    #[inline]
    pub(crate) fn new(transaction: Transaction<'a>, plans: &'a [TablePlan], memory: usize) -> Self {
        let stretch = (memory / 2 / size_of::<Wanted>()).max(1);
        Self {
            transaction,
            plans,
            memory,
            stretch,
            asked: 0,
            covered: 0,
            wanted: Vec::new(),
            bytes: Vec::new(),
        }
    }

    /// The index entry of the next delete whose plan says [`KeySource::Index`]. Ask for each of them, in log order.
    pub(crate) fn next_key(&mut self, index: TableId, rowid: Rowid) -> Result<&[u8], ReadError> {
        while self.asked == self.covered {
            let listed = self.list_stretch()?;
            if self.collect_keys()? {
                self.covered += listed.max(1);
            } else {
                self.stretch = listed.div_ceil(2);
            }
        }
        self.asked += 1;
        Ok(match self.find(index, rowid).map(|at| self.wanted[at].found) {
            Some(Found::Key { start, end, .. }) => &self.bytes[start..end],
            _ => &[],
        })
    }

    fn list_stretch(&mut self) -> Result<usize, ReadError> {
        self.wanted.clear();
        let (mut ops, mut seen) = (self.transaction.ops(), 0);
        while self.wanted.len() < self.stretch
            && let Some(op) = ops.next_op()?
        {
            if let OpBody::DeleteRow { rowid } = op.body
                && let Ok(at) = self.plans.binary_search_by_key(&op.table, |plan| plan.id)
                && let TablePlan { wanted: true, keys: KeySource::Index(index), .. } =
                    self.plans[at]
            {
                seen += 1;
                if seen > self.covered {
                    self.wanted.push(Wanted { index, rowid, found: Found::Nothing });
                }
            }
        }
        let listed = self.wanted.len();
        self.wanted.sort_unstable_by_key(|wanted| (wanted.index, wanted.rowid));
        self.wanted.dedup_by_key(|wanted| (wanted.index, wanted.rowid));
        Ok(listed)
    }

    /// `false` if the keys of this stretch do not fit in memory.
    fn collect_keys(&mut self) -> Result<bool, ReadError> {
        self.bytes.clear();
        let mut ops = self.transaction.ops();
        while let Some(op) = ops.next_op()? {
            let OpBody::DeleteIndex(entry) = op.body else { continue };
            let Some(at) = entry_rowid(entry).and_then(|rowid| self.find(op.table, rowid)) else {
                continue;
            };
            if self.bytes.len() > self.memory / 2 && self.wanted.len() > 1 {
                return Ok(false);
            }
            self.wanted[at].found = match self.wanted[at].found {
                Found::Nothing => self.keep(entry, op.btree_resident),
                known @ Found::Key { start, end, .. }
                    if self.bytes[start..end] == *entry.as_bytes() =>
                {
                    known
                }
                // An entry that came and went in this transaction is logged only if it shadows one in the b-tree.
                Found::Key { btree_resident: true, .. } if !op.btree_resident => {
                    self.keep(entry, false)
                }
                known @ Found::Key { btree_resident: false, .. } if op.btree_resident => known,
                _ => Found::Ambiguous,
            };
        }
        Ok(true)
    }

    fn keep(&mut self, entry: Record<'_>, btree_resident: bool) -> Found {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(entry.as_bytes());
        Found::Key { start, end: self.bytes.len(), btree_resident }
    }

    fn find(&self, index: TableId, rowid: Rowid) -> Option<usize> {
        self.wanted
            .binary_search_by_key(&(index, rowid), |wanted| (wanted.index, wanted.rowid))
            .ok()
    }
}

fn entry_rowid(entry: Record<'_>) -> Option<Rowid> {
    match entry.values().last()? {
        Value::Integer(rowid) => Some(Rowid(rowid)),
        _ => None,
    }
}
