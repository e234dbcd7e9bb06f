//! Walks a replica's table beside the source's, both in rowid order. Comparing and reconciling build on it.

use mvcc_log_cdc::{Rowid, Value};

use crate::error::Fault;

/// How the replica's row with some rowid stands to the source's.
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

/// Judges the held rows up to the source's next row, and that row.
pub(crate) fn meet<'v>(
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

/// Judges the held rows that are left after the source's last.
pub(crate) fn finish(
    held: &mut impl HeldRows,
    found: impl FnMut(Verdict, Rowid) -> Result<(), Fault>,
) -> Result<(), Fault> {
    pass_extra(held, None, found).map(drop)
}

/// Moves to the first row at or after `end`, and returns its rowid.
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
