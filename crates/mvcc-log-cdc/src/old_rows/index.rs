//! A map of any size from a table and a rowid to a number: a B+ tree in [`Scratch`] pages.

use mvcc_log_history::Direction;

use super::scratch::Scratch;
use super::spill::{PAGE_LEN, Page};
use crate::CdcError;

/// A key of 16 bytes, and a value or a child's page number of 8.
const ENTRY_LEN: usize = 24;
/// The last two bytes of a page count its entries.
const CAPACITY: usize = (PAGE_LEN - 2) / ENTRY_LEN;

/// Any number that stands for a table, and a rowid.
pub(crate) type RowKey = (u64, i64);

pub(crate) struct RowIndex {
    pages: Scratch,
    /// The root's page, and how many levels lie below it.
    root: Option<(u64, u32)>,
    /// The leaves that were used last, by the low bits of the table's number. Scans and appends mostly stay in one.
    recent: [Option<Leaf>; 8],
}

/// A page of values, and the first and the last key that belong there.
#[derive(Clone, Copy)]
struct Leaf {
    number: u64,
    first: u128,
    last: u128,
}

/// The least key of a page that a split has made, and its number.
type Sibling = Option<(u128, u64)>;

impl RowIndex {
    pub(crate) fn new(memory: usize) -> Self {
        Self { pages: Scratch::new(memory), root: None, recent: [None; 8] }
    }

    pub(super) fn shrink(&mut self) -> Result<(), CdcError> {
        self.pages.shrink()
    }

    #[inline]
    pub(crate) fn get(&mut self, key: RowKey) -> Result<Option<u64>, CdcError> {
        let key = packed(key);
        let Some(leaf) = self.leaf_of(key)? else { return Ok(None) };
        let page = self.pages.page(leaf.number)?;
        Ok(search(page, key).ok().map(|at| entry(page, at).1))
    }

    /// Returns the value that the key had.
    #[inline]
    pub(crate) fn replace(&mut self, key: RowKey, value: u64) -> Result<Option<u64>, CdcError> {
        let (root, height) = match self.root {
            Some(root) => root,
            None => {
                let leaf = self.add_page(&[])?;
                *self.root.insert((leaf, 0))
            }
        };
        // A leaf that cannot split needs none of the pages above it.
        let (top, below) = match self.leaf_of(packed(key))? {
            Some(leaf) if count(self.pages.page(leaf.number)?) + 1 < CAPACITY => (leaf.number, 0),
            _ => (root, height),
        };
        let (earlier, sibling) = self.replace_below(top, below, (packed(key), value))?;
        if let Some(sibling) = sibling {
            self.root = Some((self.add_page(&[(0, root), sibling].map(encoded))?, height + 1));
        }
        Ok(earlier)
    }

    /// The first entry of the key's table from its rowid on.
    pub(crate) fn nearest(
        &mut self,
        from: RowKey,
        direction: Direction,
    ) -> Result<Option<(RowKey, u64)>, CdcError> {
        let (mut next, is_upward) = (Some(packed(from)), direction == Direction::Up);
        while let Some(key) = next
            && let Some(leaf) = self.leaf_of(key)?
        {
            let page = self.pages.page(leaf.number)?;
            let beside = |after: usize| if is_upward { after } else { after.wrapping_sub(1) };
            let at = search(page, key).unwrap_or_else(beside);
            if let Some((key, value)) = (at < count(page)).then(|| entry(page, at)) {
                return Ok(Some((unpacked(key), value)).filter(|(key, _)| key.0 == from.0));
            }
            next = if is_upward { leaf.last.checked_add(1) } else { leaf.first.checked_sub(1) };
        }
        Ok(None)
    }

    #[inline]
    fn leaf_of(&mut self, key: u128) -> Result<Option<Leaf>, CdcError> {
        let Some((number, height)) = self.root else { return Ok(None) };
        let recent = &mut self.recent[(key >> 64) as usize % self.recent.len()];
        if recent.is_none_or(|leaf| key < leaf.first || key > leaf.last) {
            let mut leaf = Leaf { number, first: 0, last: u128::MAX };
            for _ in 0..height {
                let page = self.pages.page(leaf.number)?;
                let at = child(page, key).0;
                (leaf.first, leaf.number) = entry(page, at);
                if at + 1 < count(page) {
                    leaf.last = entry(page, at + 1).0 - 1;
                }
            }
            *recent = Some(leaf);
        }
        Ok(*recent)
    }

    /// Visits every entry, in the order of the keys.
    pub(crate) fn for_each(
        &mut self,
        mut visit: impl FnMut(RowKey, u64) -> Result<(), CdcError>,
    ) -> Result<(), CdcError> {
        let mut pending = Vec::from_iter(self.root);
        while let Some((number, height)) = pending.pop() {
            let page = self.pages.page(number)?;
            let mut entries = (0..count(page)).map(|at| entry(page, at));
            match height.checked_sub(1) {
                Some(below) => pending.extend(entries.rev().map(|(_, child)| (child, below))),
                None => entries.try_for_each(|(key, value)| visit(unpacked(key), value))?,
            }
        }
        Ok(())
    }

    fn replace_below(
        &mut self,
        number: u64,
        height: u32,
        new: (u128, u64),
    ) -> Result<(Option<u64>, Sibling), CdcError> {
        if let Some(below) = height.checked_sub(1) {
            let (at, child) = child(self.pages.page(number)?, new.0);
            return match self.replace_below(child, below, new)? {
                (earlier, Some(sibling)) => Ok((earlier, self.insert(number, at + 1, sibling)?)),
                unsplit => Ok(unsplit),
            };
        }
        let page = self.pages.page_mut(number)?;
        match search(page, new.0) {
            Ok(at) => {
                let earlier = entry(page, at).1;
                page.as_chunks_mut().0[at] = encoded(new);
                Ok((Some(earlier), None))
            }
            Err(at) => Ok((None, self.insert(number, at, new)?)),
        }
    }

    fn insert(&mut self, number: u64, at: usize, new: (u128, u64)) -> Result<Sibling, CdcError> {
        let page = self.pages.page_mut(number)?;
        let len = count(page) + 1;
        let entries = page.as_chunks_mut().0;
        entries.copy_within(at..len - 1, at + 1);
        entries[at] = encoded(new);
        if len < CAPACITY {
            set_count(page, len);
            return Ok(None);
        }
        // Rowids mostly ascend, so a split at the end leaves the old page nearly full.
        let kept = if at + 1 == len { len * 9 / 10 } else { len / 2 };
        let (least, moved) = (entry(page, kept).0, page.as_chunks().0[kept..len].to_vec());
        set_count(page, kept);
        self.recent.fill(None);
        Ok(Some((least, self.add_page(&moved)?)))
    }

    fn add_page(&mut self, entries: &[[u8; ENTRY_LEN]]) -> Result<u64, CdcError> {
        let number = self.pages.add_page()?;
        let page = self.pages.page_mut(number)?;
        page.as_chunks_mut().0[..entries.len()].copy_from_slice(entries);
        set_count(page, entries.len());
        Ok(number)
    }
}

#[inline]
fn packed((table, rowid): RowKey) -> u128 {
    u128::from(table) << 64 | u128::from((rowid ^ i64::MIN) as u64)
}

fn unpacked(key: u128) -> RowKey {
    ((key >> 64) as u64, key as i64 ^ i64::MIN)
}

#[inline]
fn count(page: &Page) -> usize {
    u16::from_le_bytes([page[PAGE_LEN - 2], page[PAGE_LEN - 1]]).into()
}

#[inline]
fn set_count(page: &mut Page, count: usize) {
    page[PAGE_LEN - 2..].copy_from_slice(&(count as u16).to_le_bytes());
}

#[inline]
fn encoded((key, value): (u128, u64)) -> [u8; ENTRY_LEN] {
    let mut bytes = [0; ENTRY_LEN];
    bytes[..16].copy_from_slice(&key.to_le_bytes());
    bytes[16..].copy_from_slice(&value.to_le_bytes());
    bytes
}

#[inline]
fn decoded(bytes: &[u8; ENTRY_LEN]) -> (u128, u64) {
    (u128::from_le_bytes(bytes.as_chunks().0[0]), u64::from_le_bytes(bytes.as_chunks().0[2]))
}

#[inline]
fn entry(page: &Page, at: usize) -> (u128, u64) {
    decoded(&page.as_chunks().0[at])
}

#[inline]
fn search(page: &Page, key: u128) -> Result<usize, usize> {
    let (entries, key_of) = (&page.as_chunks().0[..count(page)], |bytes| decoded(bytes).0);
    // Rowids are mostly consecutive, so a guess usually saves the binary search and its cache misses.
    let guess = entries.first().map_or(0, |first| key.wrapping_sub(key_of(first)) as usize);
    match (entries.get(guess), entries.last()) {
        (Some(found), _) if key_of(found) == key => Ok(guess),
        (_, Some(last)) if key_of(last) < key => Err(entries.len()),
        _ => entries.binary_search_by_key(&key, key_of),
    }
}

/// The place and the page number of the child that covers `key`.
#[inline]
fn child(page: &Page, key: u128) -> (usize, u64) {
    let at = search(page, key).unwrap_or_else(|after| after.saturating_sub(1));
    (at, entry(page, at).1)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_in_memory() {
        let (mut random, mut model) = (fastrand::Rng::with_seed(2), BTreeMap::new());
        let mut index = RowIndex::new(64 * PAGE_LEN);
        for step in 0..60_000 {
            let rowid = [step, -step, random.i64(-3000..3000), random.i64(..)][random.usize(..4)];
            let key = (random.u64(..3), rowid);
            assert_eq!(index.get(key).unwrap(), model.get(&key).copied());
            let of_table =
                |(&found, &value): (&RowKey, &u64)| (found.0 == key.0).then_some((found, value));
            let (above, below) = (model.range(key..).next(), model.range(..=key).next_back());
            assert_eq!(index.nearest(key, Direction::Up).unwrap(), above.and_then(of_table));
            assert_eq!(index.nearest(key, Direction::Down).unwrap(), below.and_then(of_table));
            assert_eq!(index.replace(key, step as u64).unwrap(), model.insert(key, step as u64));
        }
        assert_eq!(index.root.unwrap().1, 2);
        let remove = |key, value| {
            assert_eq!(model.remove(&key), Some(value));
            Ok(())
        };
        index.for_each(remove).unwrap();
        assert!(model.is_empty());
    }
}
