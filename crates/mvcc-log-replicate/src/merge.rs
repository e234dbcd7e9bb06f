//! Walks a replica's table beside the source's, both in rowid order. Comparing and reconciling build on it.

use mvcc_log_cdc::{Rowid, Value};

use crate::error::Fault;

/// How the replica's row and the source's row with one rowid compare.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Same,
    Changed,
    /// Only the source has it.
    Missing,
    /// Only the replica has it.
    Extra,
}

/// A cursor over a replica's table, in rowid order.
pub(crate) trait HeldRows {
    /// The current row's rowid; `None` after the last.
    fn rowid(&self) -> Result<Option<Rowid>, Fault>;

    /// Whether the current row has exactly these values.
    fn has_values<'v>(&self, values: impl Iterator<Item = Value<'v>>) -> Result<bool, Fault>;

    fn advance(&mut self) -> Result<(), Fault>;
}

/// Takes the source's next row. `found` gets a verdict on each replica row before it, and then on that row.
pub(crate) fn compare_up_to<'v>(
    held: &mut impl HeldRows,
    rowid: Rowid,
    values: impl Iterator<Item = Value<'v>>,
    mut found: impl FnMut(Verdict, Rowid) -> Result<(), Fault>,
) -> Result<(), Fault> {
    if pass_extra(held, Some(rowid), &mut found)? != Some(rowid) {
        return found(Verdict::Missing, rowid);
    }
    let verdict = if held.has_values(values)? { Verdict::Same } else { Verdict::Changed };
    held.advance()?;
    found(verdict, rowid)
}

/// Reports the replica's rows after the source's last one as extra.
pub(crate) fn compare_rest(
    held: &mut impl HeldRows,
    found: impl FnMut(Verdict, Rowid) -> Result<(), Fault>,
) -> Result<(), Fault> {
    pass_extra(held, None, found).map(drop)
}

/// Reports the rows before `end` as extra, and returns the rowid of the next one.
fn pass_extra(
    held: &mut impl HeldRows,
    end: Option<Rowid>,
    mut found: impl FnMut(Verdict, Rowid) -> Result<(), Fault>,
) -> Result<Option<Rowid>, Fault> {
    loop {
        match held.rowid()? {
            Some(rowid) if end.is_none_or(|end| rowid < end) => {
                held.advance()?;
                found(Verdict::Extra, rowid)?;
            }
            reached => return Ok(reached),
        }
    }
}
