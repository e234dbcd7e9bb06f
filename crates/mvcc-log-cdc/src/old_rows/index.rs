//! A map of any size from a table and a rowid to a number: a B+ tree in [`Scratch`] pages.

use std::io;

use mvcc_log_history::Direction;

use super::scratch::{PAGE_LEN, Page, Scratch};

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
}

/// The least key of a page that a split has made, and its number.
type Sibling = Option<(u128, u64)>;

impl RowIndex {
    pub(crate) fn new(memory: usize) -> Self {
        Self { pages: Scratch::new(memory), root: None }
    }

    pub(super) fn shrink(&mut self) -> io::Result<()> {
        self.pages.shrink()
    }

    #[inline]
    pub(crate) fn get(&mut self, key: RowKey) -> io::Result<Option<u64>> {
        let (Some((mut number, height)), key) = (self.root, packed(key)) else { return Ok(None) };
        for _ in 0..height {
            number = child(self.pages.page(number)?, key).1;
        }
        let page = self.pages.page(number)?;
        Ok(search(page, key).ok().map(|at| entry(page, at).1))
    }

    /// Returns the value that the key had.
    #[inline]
    pub(crate) fn replace(&mut self, key: RowKey, value: u64) -> io::Result<Option<u64>> {
        let (root, height) = match self.root {
            Some(root) => root,
            None => {
                let leaf = self.add_page(&[])?;
                *self.root.insert((leaf, 0))
            }
        };
        let (earlier, sibling) = self.replace_below(root, height, (packed(key), value))?;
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
    ) -> io::Result<Option<(RowKey, u64)>> {
        let Some(root) = self.root else { return Ok(None) };
        let found = self.nearest_below(root, packed(from), direction == Direction::Up)?;
        Ok(found.map(|(key, value)| (unpacked(key), value)).filter(|(key, _)| key.0 == from.0))
    }

    fn nearest_below(
        &mut self,
        (number, height): (u64, u32),
        key: u128,
        is_upward: bool,
    ) -> io::Result<Option<(u128, u64)>> {
        let page = self.pages.page(number)?;
        let Some(below) = height.checked_sub(1) else {
            let beside = |after: usize| if is_upward { after } else { after.wrapping_sub(1) };
            let at = search(page, key).unwrap_or_else(beside);
            return Ok((at < count(page)).then(|| entry(page, at)));
        };
        let (mut at, count) = (child(page, key).0, count(page));
        while at < count {
            let child = entry(self.pages.page(number)?, at).1;
            if let found @ Some(_) = self.nearest_below((child, below), key, is_upward)? {
                return Ok(found);
            }
            at = if is_upward { at + 1 } else { at.wrapping_sub(1) };
        }
        Ok(None)
    }

    /// Visits every entry.
    pub(super) fn for_each(
        &mut self,
        mut visit: impl FnMut(RowKey, u64) -> io::Result<()>,
    ) -> io::Result<()> {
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
    ) -> io::Result<(Option<u64>, Sibling)> {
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

    fn insert(&mut self, number: u64, at: usize, new: (u128, u64)) -> io::Result<Sibling> {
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
        Ok(Some((least, self.add_page(&moved)?)))
    }

    fn add_page(&mut self, entries: &[[u8; ENTRY_LEN]]) -> io::Result<u64> {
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
