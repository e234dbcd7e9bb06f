//! Finds the rows that one commit has changed, from the pages that it wrote.
//!
//! A written page of a table is found by searching each table for a rowid that it has, which marks the way to it. What
//! both sides reach unmarked is the same, and the other leaves are compared by rowid.
//!
//! Both engines overwrite a long value's overflow pages in place, and such a page does not name its row. If that row has
//! not been met before, every table is read to find it, once.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::tree::{Cells, ChangedParts, Node, Side};
use crate::HistoryError;
use crate::database::header::{FIRST_FREE_TRUNK, FREE_PAGE_COUNT, is_pointer_map};
use crate::database::page::Cell;
use crate::database::wal::word;

/// From this size on, the first byte of an overflow page can be a b-tree page's.
const AMBIGUOUS_PAGE_COUNT: u32 = 1 << 25;

/// A table that has rowids.
pub(super) struct Table {
    /// The index of its object in the schema.
    pub(super) object: usize,
    /// Its root page before the commit, if it was there.
    pub(super) old_root: Option<u32>,
    pub(super) root: u32,
}

impl Table {
    /// Its root page on each side of the commit.
    fn roots(&self) -> [Option<u32>; 2] {
        [self.old_root, Some(self.root)]
    }
}

/// Takes a table's index, a rowid, and the row before and after.
pub(super) type Visit<'v> =
    dyn FnMut(usize, i64, Option<&[u8]>, Option<&[u8]>) -> Result<(), HistoryError> + 'v;

/// What is kept from one commit to the next, only to save searches.
#[derive(Default)]
pub(crate) struct Hints {
    /// The index of the table in which a page was last found.
    pub(super) tables: HashMap<u32, usize>,
    /// The rowid of the row that an overflow page last belonged to.
    owners: HashMap<u32, i64>,
    /// Whether `owners` has every table's overflow pages.
    has_all_owners: bool,
}

#[derive(Default)]
struct Marks {
    /// Written leaves, each with a rowid in it.
    leaves: Vec<(i64, u32)>,
    /// Whether the shape of the tree may have changed.
    is_reshaped: bool,
}

pub(super) struct Comparison<'a> {
    sides: [Side<'a>; 2],
    tables: &'a [Table],
    hints: &'a mut Hints,
    /// The written pages and those above them.
    marked: HashSet<u32>,
    /// Written pages that may be overflow pages of a row whose leaf was not written.
    suspects: HashSet<u32>,
    has_suspects: bool,
    /// Whether unchanged rows of the present table are visited too.
    takes_all: bool,
    rows: [Vec<u8>; 2],
}

impl<'a> Comparison<'a> {
    pub(super) fn new(sides: [Side<'a>; 2], tables: &'a [Table], hints: &'a mut Hints) -> Self {
        let marked = sides[1].written.into_iter().flat_map(|written| written.numbers()).collect();
        Self {
            sides,
            tables,
            hints,
            marked,
            suspects: HashSet::default(),
            has_suspects: false,
            takes_all: false,
            rows: Default::default(),
        }
    }

    /// `schema_pages` are the overflow pages of the schema, if that has changed. Every row of the `narrowed` tables, which
    /// have lost a column, is visited: consumers expect that even of a row that never had the column.
    pub(super) fn run(
        mut self,
        schema_pages: Option<&[u32]>,
        narrowed: &[usize],
        visit: &mut Visit<'_>,
    ) -> Result<(), HistoryError> {
        let (mut touched, mut indexes) = (BTreeMap::<usize, Marks>::new(), Vec::new());
        for number in Vec::from_iter(self.marked.iter().copied()) {
            self.classify(number, &mut touched, &mut indexes)?;
        }
        self.has_suspects = !self.suspects.is_empty();
        for (index, table) in self.tables.iter().enumerate().filter(|_| schema_pages.is_some()) {
            if table.old_root != Some(table.root) || narrowed.contains(&index) {
                touched.entry(index).or_default().is_reshaped = true;
            }
        }
        for (table, marks) in touched {
            self.takes_all = narrowed.contains(&table);
            let [old, new] = self.leaves(&self.tables[table], marks)?;
            self.compare(table, [&old, &new], visit)?;
        }
        self.takes_all = false;
        schema_pages.into_iter().flatten().for_each(|page| _ = self.suspects.remove(page));
        self.clear_suspects(&indexes)?;
        self.follow_suspects(visit)
    }

    fn classify(
        &mut self,
        number: u32,
        touched: &mut BTreeMap<usize, Marks>,
        indexes: &mut Vec<Node>,
    ) -> Result<(), HistoryError> {
        if number == 1 {
            return Ok(());
        }
        let [before, after] = self.sides;
        let old = (number <= before.page_count).then(|| before.page(number)).transpose()?;
        let new = after.page(number)?;
        let may_overflow = |page: &[u8]| page[0] == 0 || after.page_count >= AMBIGUOUS_PAGE_COUNT;
        if may_overflow(&new) && old.as_ref().is_some_and(|old| may_overflow(old) && *old != new) {
            self.suspects.insert(number);
        }
        let Some(node) = after.as_node(number, new) else { return Ok(()) };
        if !node.kind.is_table {
            indexes.push(node);
            return Ok(());
        }
        let old = old.and_then(|old| before.as_node(number, old)).filter(|old| old.kind.is_table);
        let key = node.key();
        let table = match (key, old.as_ref().and_then(Node::key)) {
            (Some(key), _) => self.mark(1, number, key)?,
            (None, old_key) => match self.tables.iter().position(|table| table.root == number) {
                None => old_key.map_or(Ok(None), |key| self.mark(0, number, key))?,
                root => root,
            },
        };
        if let Some(marks) = table.map(|table| touched.entry(table).or_default()) {
            match key.filter(|_| node.kind.is_leaf && old.is_some_and(|old| old.kind.is_leaf)) {
                Some(key) => marks.leaves.push((key, number)),
                None => marks.is_reshaped = true,
            }
        }
        Ok(())
    }

    /// Finds the table that has a page on one side, and marks the way to it. A free page is in none.
    fn mark(&mut self, side: usize, number: u32, key: i64) -> Result<Option<usize>, HistoryError> {
        let (hint, mut path) = (self.hints.tables.get(&number).copied(), Vec::new());
        for table in hint.into_iter().chain(0..self.tables.len()) {
            let Some(root) = self.tables[table].roots()[side] else { continue };
            self.sides[side].descend(root, key, number, &mut path)?;
            if path.last() == Some(&number) {
                self.marked.extend(path);
                self.hints.tables.insert(number, table);
                return Ok(Some(table));
            }
        }
        Ok(None)
    }

    /// The leaves of each side that the other may lack, in key order.
    fn leaves(&self, table: &Table, mut marks: Marks) -> Result<[Vec<u32>; 2], HistoryError> {
        if !marks.is_reshaped {
            marks.leaves.sort_unstable();
            return Ok([(); 2].map(|()| marks.leaves.iter().map(|&(_, number)| number).collect()));
        }
        let is_marked = |page| self.takes_all || self.marked.contains(&page);
        let (mut frontiers, mut leaves) = ([vec![], vec![]], [vec![], vec![]]);
        for side in [0, 1] {
            if let Some(root) = table.roots()[side] {
                self.sides[side].frontier(root, &is_marked, &mut frontiers[side])?;
            }
        }
        for side in [0, 1] {
            let other = HashSet::from_iter(frontiers[1 - side].iter().copied());
            for &page in
                frontiers[side].iter().filter(|&&page| is_marked(page) || !other.contains(&page))
            {
                self.sides[side].frontier(page, &|_| true, &mut leaves[side])?;
            }
        }
        Ok(leaves)
    }

    fn compare(
        &mut self,
        table: usize,
        [old, new]: [&[u32]; 2],
        visit: &mut Visit<'_>,
    ) -> Result<(), HistoryError> {
        let (mut old, mut new) = (Cells::of(self.sides[0], old), Cells::of(self.sides[1], new));
        let mut changed = ChangedParts::default();
        loop {
            let (before, after) = (old.peek()?, new.peek()?);
            let order = match (&before, &after) {
                (None, None) => return Ok(()),
                (Some((_, before)), Some((_, after))) => before.rowid.cmp(&after.rowid),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            let (before, after) =
                (before.filter(|_| order.is_le()), after.filter(|_| order.is_ge()));
            let is_same = before.zip(after).is_some_and(|((old, before), (new, after))| {
                let local = new.local(&after);
                !self.takes_all
                    && before.payload_len == after.payload_len
                    && old.local(&before) == local
                    && (local.1.is_none() || !self.has_suspects)
            });
            if !is_same {
                self.compare_row(table, [before, after], visit)?;
            }
            if order.is_le() {
                old.pass();
            }
            if order.is_ge() {
                new.pass();
            }
            if is_same && !self.has_suspects {
                old.pass_unchanged(&mut new, &mut changed);
            }
        }
    }

    fn compare_row(
        &mut self,
        table: usize,
        [before, after]: [Option<(&Node, Cell)>; 2],
        visit: &mut Visit<'_>,
    ) -> Result<(), HistoryError> {
        let Some((_, Cell { rowid, .. })) = before.or(after) else { return Ok(()) };
        let [old_row, new_row] = &mut self.rows;
        before.map_or(Ok(()), |(node, cell)| self.sides[0].gather(node, &cell, old_row, drop))?;
        let note = |page| {
            self.suspects.remove(&page);
            self.hints.owners.insert(page, rowid);
        };
        after.map_or(Ok(()), |(node, cell)| self.sides[1].gather(node, &cell, new_row, note))?;
        let (old, new) = (before.map(|_| &old_row[..]), after.map(|_| &new_row[..]));
        if old == new && !self.takes_all { Ok(()) } else { visit(table, rowid, old, new) }
    }

    /// Drops the suspects that are pointer maps, free, or overflow pages of a written index page.
    fn clear_suspects(&mut self, indexes: &[Node]) -> Result<(), HistoryError> {
        if self.suspects.is_empty() {
            return Ok(());
        }
        let after = self.sides[1];
        let header = after.page(1)?;
        self.suspects.retain(|&page| !is_pointer_map(&header, after.usable_len, page));
        // A page that was freed in this commit can point anywhere.
        let mut indexes = HashMap::from_iter(indexes.iter().map(|node| (node.number, node)));
        let mut trunk = word(&header, FIRST_FREE_TRUNK);
        let mut left = word(&header, FREE_PAGE_COUNT).min(after.page_count);
        while trunk != 0 && left > 0 && !self.suspects.is_empty() {
            let page = after.page(trunk)?;
            let leaves = (0..(word(&page, 4) as usize).min(page.len() / 4))
                .map(|leaf| word(&page, 8 + 4 * leaf));
            for free in leaves.chain([trunk]) {
                self.suspects.remove(&free);
                indexes.remove(&free);
            }
            (trunk, left) = (word(&page, 0), left - 1);
        }
        if self.suspects.is_empty() || after.page_count >= AMBIGUOUS_PAGE_COUNT {
            return Ok(());
        }
        for node in indexes.into_values() {
            for index in 0..node.len {
                let clear = |page| _ = self.suspects.remove(&page);
                after.gather(node, &after.cell(node, index)?, &mut self.rows[1], clear)?;
            }
        }
        Ok(())
    }

    /// Finds and compares the rows of the overflow pages that were overwritten in place.
    fn follow_suspects(&mut self, visit: &mut Visit<'_>) -> Result<(), HistoryError> {
        while let Some(&page) = self.suspects.iter().min() {
            let mut owner = self.owner_of(page)?;
            if owner.is_none() && !std::mem::replace(&mut self.hints.has_all_owners, true) {
                self.find_all_owners()?;
                owner = self.owner_of(page)?;
            }
            if let Some((table, leaf, cell)) = owner {
                let old_root = self.tables[table].old_root;
                let old = old_root.map_or(Ok(None), |root| self.sides[0].find(root, cell.rowid))?;
                let before = old.as_ref().map(|(leaf, cell)| (leaf, *cell));
                self.compare_row(table, [before, Some((&leaf, cell))], visit)?;
            }
            self.suspects.remove(&page);
        }
        Ok(())
    }

    fn owner_of(&mut self, page: u32) -> Result<Option<(usize, Node, Cell)>, HistoryError> {
        let Some(&rowid) = self.hints.owners.get(&page) else { return Ok(None) };
        for (table, &Table { root, .. }) in self.tables.iter().enumerate() {
            let Some((leaf, cell)) = self.sides[1].find(root, rowid)? else { continue };
            let mut has_it = false;
            self.sides[1].gather(&leaf, &cell, &mut self.rows[1], |it| has_it |= it == page)?;
            if has_it {
                return Ok(Some((table, leaf, cell)));
            }
        }
        Ok(None)
    }

    fn find_all_owners(&mut self) -> Result<(), HistoryError> {
        tracing::info!(
            "an overflow page was overwritten in place, so every table is searched for its row, once"
        );
        let (after, owners, row) = (self.sides[1], &mut self.hints.owners, &mut self.rows[1]);
        let mut note = |node: &Node, cell: &Cell| {
            after.gather(node, cell, row, |page| _ = owners.insert(page, cell.rowid))
        };
        self.tables.iter().try_for_each(|table| after.for_each_cell(table.root, &mut note))
    }
}
