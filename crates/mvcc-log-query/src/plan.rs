//! Chooses the constraints that narrow a scan. SQLite checks each again, so a plan may only find too many rows.
//!
//! A rowid or an index narrows `=`, `IN` and ranges. An index with a condition, an expression or a custom type is not
//! used, and no index gives an order.

use mvcc_log_cdc::{Collation, Comparison, Condition, Direction, Rowid, Term, Value};
use rusqlite::vtab::{IndexConstraintOp as Op, IndexInfo};

use crate::shape::{Origin, Shape};

/// What a table is taken to hold, for SQLite's choice of an order of joins.
const ROWS: f64 = 1e6;

/// What one of the values that a scan gets is compared to.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Argument {
    Rowid(Comparison),
    Column { term: Term, is_numeric: bool },
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Plan {
    arguments: Vec<Argument>,
    pub(crate) direction: Direction,
}

/// What a scan has to look at.
pub(crate) struct Search<'v> {
    /// The lowest and the highest rowid.
    pub(crate) rowids: [Rowid; 2],
    pub(crate) conditions: Vec<Condition<'v>>,
}

impl Plan {
    /// Takes the usable constraints of `info`, and says whether rows will come in the order that it wants.
    pub(crate) fn choose(shape: &Shape, info: &mut IndexInfo) -> rusqlite::Result<Self> {
        let field = |column: i32| shape.fields.get(usize::try_from(column).ok()?);
        let is_rowid = |column: i32| match field(column).map(|field| &field.origin) {
            Some(&Origin::Stored(slot)) => shape.table.rowid_alias() == Some(slot),
            Some(Origin::Generated(_)) => false,
            None => true,
        };
        let constraints = info.constraints().map(|it| (it.column(), it.operator(), it.is_usable()));
        let (constraints, mut arguments) = (Vec::from_iter(constraints), Vec::new());
        for (index, (column, operator, is_usable)) in constraints.into_iter().enumerate() {
            let comparison = match operator {
                _ if !is_usable => continue,
                Op::SQLITE_INDEX_CONSTRAINT_EQ => Comparison::Equal,
                Op::SQLITE_INDEX_CONSTRAINT_GE | Op::SQLITE_INDEX_CONSTRAINT_GT => {
                    Comparison::AtLeast
                }
                Op::SQLITE_INDEX_CONSTRAINT_LE | Op::SQLITE_INDEX_CONSTRAINT_LT => {
                    Comparison::AtMost
                }
                _ => continue,
            };
            arguments.push(match (field(column), Collation::named(info.collation(index)?)) {
                _ if is_rowid(column) => Argument::Rowid(comparison),
                (Some(field), Some(collation)) => {
                    let Origin::Stored(slot) = field.origin else { continue };
                    // Against a numeric column of another table, texts may be compared as numbers, which sort lower.
                    let may_be_converted = comparison == Comparison::AtMost
                        && !field.is_numeric
                        && info.rhs_value(index)?.is_none();
                    if may_be_converted {
                        continue;
                    }
                    let term = Term { slot, comparison, collation };
                    Argument::Column { term, is_numeric: field.is_numeric }
                }
                _ => continue,
            });
            info.constraint_usage(index).set_argv_index(arguments.len() as i32);
        }
        let order = info.order_bys().next().filter(|first| is_rowid(first.column()));
        let is_descending = order.map(|order| order.is_order_by_desc());
        info.set_order_by_consumed(is_descending.is_some() && info.num_of_order_by() == 1);
        let direction = if is_descending == Some(true) { Direction::Down } else { Direction::Up };
        Ok(Self { arguments, direction })
    }

    pub(crate) fn terms(&self) -> Vec<Term> {
        let terms = self.arguments.iter().filter_map(|argument| match argument {
            Argument::Column { term, .. } => Some(*term),
            Argument::Rowid(_) => None,
        });
        terms.collect()
    }

    /// How many rows it may read, given how far an index reaches.
    pub(crate) fn cost(&self, (fixed, is_bounded): (usize, bool)) -> f64 {
        let by_rowid = self.arguments.iter().map(|argument| match argument {
            Argument::Rowid(Comparison::Equal) => 1.0 / ROWS,
            Argument::Rowid(_) => 0.05,
            Argument::Column { .. } => 1.0,
        });
        let is_digested = self.terms().iter().any(|term| term.comparison == Comparison::Equal);
        let by_values = match (fixed, is_bounded) {
            (1.., _) => 20.0 / fixed as f64,
            (0, true) => ROWS / 20.0,
            (0, false) if is_digested => ROWS / 10.0,
            (0, false) => ROWS,
        };
        (ROWS * by_rowid.product::<f64>()).min(by_values).max(1.0)
    }

    /// What to scan, given the arguments' values. One that SQLite might convert in a way unknown here narrows nothing.
    pub(crate) fn search<'v>(&self, values: impl Iterator<Item = Value<'v>>) -> Search<'v> {
        let ([mut lowest, mut highest], mut conditions) = ([i64::MIN, i64::MAX], Vec::new());
        for (&argument, value) in self.arguments.iter().zip(values) {
            match (argument, as_number(value)) {
                // NULL compares to nothing, so the range is empty.
                (_, Some(Value::Null)) => [lowest, highest] = [1, 0],
                (Argument::Rowid(comparison), Some(Value::Integer(rowid))) => {
                    if comparison != Comparison::AtMost {
                        lowest = lowest.max(rowid);
                    }
                    if comparison != Comparison::AtLeast {
                        highest = highest.min(rowid);
                    }
                }
                (Argument::Column { term, is_numeric: true }, Some(value)) => {
                    conditions.push((term, value))
                }
                (Argument::Column { term, is_numeric: false }, _)
                    if matches!(value, Value::Text(_) | Value::Blob(_)) =>
                {
                    conditions.push((term, value));
                }
                _ => {}
            }
        }
        Search { rowids: [Rowid(lowest), Rowid(highest)], conditions }
    }
}

/// What numeric affinity makes of a value; `None` for a text that may become a real.
fn as_number(value: Value<'_>) -> Option<Value<'_>> {
    let Value::Text(bytes) = value else { return Some(value) };
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))?;
    match (text.parse(), text.trim().parse::<f64>()) {
        (Ok(integer), _) => Some(Value::Integer(integer)),
        (_, Ok(_)) => None,
        _ => Some(value),
    }
}
