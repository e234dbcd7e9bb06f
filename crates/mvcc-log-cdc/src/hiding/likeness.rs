//! Tells from rows whether one table holds another's values. It works on digests, and keeps no value.

use std::collections::{BTreeSet, HashMap};

use mvcc_log_format::{Record, Rowid, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::Table;

/// Only this many bytes of a value go into its digest.
const DIGESTED_LEN: usize = 256;
/// The weight that equal values need to rule out chance: in any two rows, and in two rows with one rowid.
const TELLING_ANYWHERE: u32 = 6;
const TELLING_IN_PLACE: u32 = 4;
/// The weight that is enough when something else agrees too, such as the columns' names.
const TELLING_WITH_SUPPORT: u32 = 3;
/// A value that more rows than this share is a category, and identifies no row.
pub(super) const COMMON: u32 = 8;

/// A value's digest, with its weight: roughly the number of characters that would have to agree by chance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Cell(u64);

impl Cell {
    /// NULL, an empty value or the column's default, none of which tells anything.
    pub(super) const BLANK: Self = Self(0);
    /// Set for a short number or a time, which unrelated rows share all the time.
    const ORDINARY: u64 = 0x80;

    /// Letter case, punctuation and type do not count, since a migration may change those.
    pub(super) fn of(value: Value<'_>) -> Self {
        let is_time = |number: i64| {
            [1, 1000].iter().any(|unit| (1_000_000_000..2_200_000_000).contains(&(number / unit)))
        };
        match value {
            Value::Null => Self::BLANK,
            Value::Integer(number) => {
                Self::of_text(itoa::Buffer::new().format(number).as_bytes(), is_time(number))
            }
            Value::Real(real) if real.fract() == 0.0 => Self::of(Value::Integer(real as i64)),
            Value::Real(real) => Self::of_text(zmij::Buffer::new().format(real).as_bytes(), false),
            Value::Text(bytes) | Value::Blob(bytes) => Self::of_text(
                bytes,
                matches!(bytes, [b'1' | b'2', _, _, _, b'-', _, _, b'-', _, _, ..]),
            ),
        }
    }

    fn of_text(bytes: &[u8], is_time: bool) -> Self {
        let (mut kept, mut len) = ([0; DIGESTED_LEN], 0);
        for byte in bytes
            .iter()
            .take(DIGESTED_LEN)
            .filter(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii())
        {
            kept[len] = byte.to_ascii_lowercase();
            len += 1;
        }
        let kept = &kept[..len];
        let is_word = bytes.iter().all(u8::is_ascii_alphabetic);
        let traits = match len {
            0 => return Self::BLANK,
            _ if is_time => 1 | Self::ORDINARY,
            1..=4 if kept.iter().all(u8::is_ascii_digit) => len as u64 | Self::ORDINARY,
            _ if is_word => len.min(3) as u64,
            _ => len.min(64) as u64,
        };
        Self(xxh3_64(kept) << 8 | traits)
    }

    fn weight(self) -> u32 {
        (self.0 & (Self::ORDINARY - 1)) as u32
    }

    pub(super) fn can_point_to_a_row(self) -> bool {
        self != Self::BLANK && self.0 & Self::ORDINARY == 0
    }
}

/// A cell for each column.
pub(super) type Row = Box<[Cell]>;

pub(super) fn row_of(table: &Table, rowid: Rowid, record: Record<'_>) -> Row {
    let (columns, mut values) = (table.known_columns(), record.values());
    let cells = columns.iter().enumerate().map(|(slot, column)| match values.next() {
        _ if table.rowid_alias() == Some(slot) => Cell::of(Value::Integer(rowid.0)),
        Some(value) if value != column.value_in_older_rows() => Cell::of(value),
        _ => Cell::BLANK,
    });
    cells.collect()
}

fn total_weight(cells: BTreeSet<Cell>) -> u32 {
    cells.into_iter().map(Cell::weight).sum()
}

fn cell(row: &Row, slot: usize) -> Cell {
    row.get(slot).copied().unwrap_or(Cell::BLANK)
}

/// Keys and references agree between related tables, so they are no sign of a copy.
fn telling_slots(table: &Table) -> Vec<usize> {
    let is_key = |slot, name: &str| {
        table.key().contains(&slot) || name == "id" || name.ends_with("_id") || name.ends_with("Id")
    };
    let columns = table.known_columns().iter().enumerate();
    columns.filter(|(slot, column)| !is_key(*slot, column.name())).map(|(slot, _)| slot).collect()
}

/// How some rows of a suspect compare with the rows of an original.
pub(super) struct Likeness<'a> {
    suspect: &'a Table,
    original: &'a Table,
    rows: &'a [(Rowid, Row)],
    /// For each of `rows`, the original's versions of its rowid.
    in_place: Vec<Vec<&'a Row>>,
    /// For each telling value of `rows`, how often the original has it, and the first few rows that do.
    elsewhere: HashMap<Cell, (u32, Vec<&'a Row>)>,
}

impl<'a> Likeness<'a> {
    pub(super) fn new(
        (suspect, rows): (&'a Table, &'a [(Rowid, Row)]),
        (original, originals): (&'a Table, impl Iterator<Item = (Rowid, &'a Row)>),
    ) -> Self {
        let places: HashMap<_, _> = rows.iter().map(|(rowid, _)| *rowid).zip(0..).collect();
        let cells = rows.iter().flat_map(|(_, row)| row.iter().copied());
        let mut elsewhere: HashMap<_, (u32, Vec<_>)> = cells
            .filter(|cell| cell.can_point_to_a_row())
            .map(|cell| (cell, Default::default()))
            .collect();
        let mut in_place = vec![Vec::new(); rows.len()];
        for (rowid, row) in originals {
            places.get(&rowid).into_iter().for_each(|&place: &usize| in_place[place].push(row));
            for cell in row.iter().filter(|cell| cell.can_point_to_a_row()) {
                if let Some((count, holders)) = elsewhere.get_mut(cell) {
                    *count += 1;
                    holders.extend((*count <= COMMON).then_some(row));
                }
            }
        }
        Self { suspect, original, rows, in_place, elsewhere }
    }

    fn holders(&self, value: Cell) -> &[&'a Row] {
        self.elsewhere
            .get(&value)
            .filter(|(count, _)| *count <= COMMON)
            .map_or(&[], |(_, rows)| rows)
    }

    /// Counts the rows in which the suspect's column has a value of the original's; `None` if they are under half, or
    /// may be chance.
    pub(super) fn shared_values(
        &self,
        place: usize,
        slot: usize,
        is_same_table: bool,
    ) -> Option<usize> {
        let (mut valued, mut found) = (0, 0);
        let (mut in_place, mut anywhere) = (BTreeSet::new(), BTreeSet::new());
        for ((_, row), versions) in self.rows.iter().zip(&self.in_place) {
            let value = cell(row, place);
            if value == Cell::BLANK {
                continue;
            }
            let has_it = |rows: &[&Row]| rows.iter().any(|other| cell(other, slot) == value);
            let (is_in_place, is_anywhere) =
                (has_it(versions), !is_same_table && has_it(self.holders(value)));
            in_place.extend(is_in_place.then_some(value));
            anywhere.extend(is_anywhere.then_some(value));
            (valued, found) = (valued + 1, found + usize::from(is_in_place || is_anywhere));
        }
        let name = |table: &'a Table, slot: usize| table.known_columns()[slot].name();
        let has_support = is_same_table
            || name(self.suspect, place).eq_ignore_ascii_case(name(self.original, slot));
        let tells = |cells: BTreeSet<Cell>, needed| {
            total_weight(cells) >= if has_support { TELLING_WITH_SUPPORT } else { needed }
        };
        // Unrelated tables have equal rowids, so those prove nothing.
        let is_rowid = self.suspect.rowid_alias() == Some(place);
        let is_telling =
            (!is_rowid && tells(in_place, TELLING_IN_PLACE)) || tells(anywhere, TELLING_ANYWHERE);
        (is_telling && 2 * found >= valued).then_some(found)
    }

    /// Each row with the original's row that it was made from, if most have one. With `is_strict`, a row has to have
    /// more than half of that row's values, or no others, or its rowid and as many values.
    pub(super) fn copied_rows(&self, is_strict: bool) -> Option<Vec<(&'a Row, &'a Row)>> {
        let (slots, places) = (telling_slots(self.original), telling_slots(self.suspect));
        let (mut pairs, mut valued) = (Vec::new(), 0);
        let (mut in_place, mut anywhere) = (BTreeSet::new(), BTreeSet::new());
        for ((rowid, row), versions) in self.rows.iter().zip(&self.in_place) {
            // `CREATE TABLE … AS SELECT` makes an ordinary column of the key.
            let key = Cell::of(Value::Integer(rowid.0));
            let values = |row: &Row, slots: &[usize]| -> BTreeSet<Cell> {
                let cells = slots.iter().map(|&slot| cell(row, slot));
                cells.filter(|&value| value != Cell::BLANK && value != key).collect()
            };
            let own = values(row, &places);
            valued += usize::from(!own.is_empty());
            let others =
                own.iter().flat_map(|&value| self.holders(value)).map(|other| (*other, false));
            let found = versions.iter().map(|other| (*other, true)).chain(others).find_map(
                |(other, is_in_place)| {
                    // A flag or a time that a copy lacks is no sign against it.
                    let mut theirs = values(other, &slots);
                    theirs.retain(|value| value.weight() > 1 || own.contains(value));
                    let shared = &own & &theirs;
                    let is_enough = 2 * shared.len() >= theirs.len() + usize::from(is_strict)
                        || (is_strict && shared == own)
                        || (is_in_place
                            && own.len() == theirs.len()
                            && 2 * shared.len() == own.len());
                    (is_enough && !shared.is_empty()).then_some((other, is_in_place, shared))
                },
            );
            if let Some((other, is_in_place, shared)) = found {
                pairs.push((row, other));
                if is_in_place { &mut in_place } else { &mut anywhere }.extend(shared);
            }
        }
        let is_telling = total_weight(in_place) >= TELLING_WITH_SUPPORT
            || total_weight(anywhere) >= TELLING_ANYWHERE;
        (is_telling && 2 * pairs.len() >= valued).then_some(pairs)
    }
}

/// Whether in these copied rows the suspect's column has just the values of the original's.
pub(super) fn is_copied(pairs: &[(&Row, &Row)], place: usize, slot: usize) -> bool {
    let equal = pairs.iter().filter(|(row, other)| {
        cell(other, slot) != Cell::BLANK && cell(row, place) == cell(other, slot)
    });
    let valued = pairs.iter().filter(|(_, other)| cell(other, slot) != Cell::BLANK);
    2 * equal.count() > valued.count()
}
