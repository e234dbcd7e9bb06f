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
use crate::database::page::Cell;
use crate::database::wal::word;

/// From this size on, the first byte of an overflow page can be a b-tree page's.
const AMBIGUOUS_PAGE_COUNT: u32 = 1 << 25;

/// A table's root page before a commit, if it was there, and after it.
pub(super) type Roots = (Option<u32>, u32);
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
    /// Whether that has every table's overflow pages.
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
    tables: &'a [Roots],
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
    pub(super) fn new(sides: [Side<'a>; 2], tables: &'a [Roots], hints: &'a mut Hints) -> Self {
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

    /// `explained` are overflow pages of the schema, if that has changed. Of the `narrowed` tables, which have lost a
    /// column, every row is visited: consumers expect that, also of a row that was older than the column.
    pub(super) fn run(
        mut self,
        explained: Option<&[u32]>,
        narrowed: &[usize],
        visit: &mut Visit<'_>,
    ) -> Result<(), HistoryError> {
        let (mut touched, mut indexes) = (BTreeMap::<usize, Marks>::new(), Vec::new());
        for number in Vec::from_iter(self.marked.iter().copied()) {
            self.classify(number, &mut touched, &mut indexes)?;
        }
        self.has_suspects = !self.suspects.is_empty();
        for (table, &(old, new)) in self.tables.iter().enumerate().filter(|_| explained.is_some()) {
            if old != Some(new) || narrowed.contains(&table) {
                touched.entry(table).or_default().is_reshaped = true;
            }
        }
        for (table, marks) in touched {
            self.takes_all = narrowed.contains(&table);
            let [old, new] = self.leaves(self.tables[table], marks)?;
            self.compare(table, [&old, &new], visit)?;
        }
        self.takes_all = false;
        explained.into_iter().flatten().for_each(|page| _ = self.suspects.remove(page));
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
        let (old, new) = (
            (number <= before.page_count).then(|| before.page(number)).transpose()?,
            after.page(number)?,
        );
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
        let key = Side::key_in(&node);
        let table = match (key, old.as_ref().and_then(Side::key_in)) {
            (Some(key), _) => self.mark(1, (number, key))?,
            (None, old_key) => match self.tables.iter().position(|&(_, root)| root == number) {
                None => old_key.map_or(Ok(None), |key| self.mark(0, (number, key)))?,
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
    fn mark(
        &mut self,
        side: usize,
        (number, key): (u32, i64),
    ) -> Result<Option<usize>, HistoryError> {
        let (hint, mut path) = (self.hints.tables.get(&number).copied(), Vec::new());
        for table in hint.into_iter().chain(0..self.tables.len()) {
            let (old, new) = self.tables[table];
            let Some(root) = [old, Some(new)][side] else { continue };
            self.sides[side].descend((root, key), number, &mut path)?;
            if path.last() == Some(&number) {
                self.marked.extend(path);
                self.hints.tables.insert(number, table);
                return Ok(Some(table));
            }
        }
        Ok(None)
    }

    /// The leaves of each side that the other may lack, in key order.
    fn leaves(
        &self,
        (old_root, new_root): Roots,
        mut marks: Marks,
    ) -> Result<[Vec<u32>; 2], HistoryError> {
        if !marks.is_reshaped {
            marks.leaves.sort_unstable();
            return Ok([(); 2].map(|()| marks.leaves.iter().map(|&(_, number)| number).collect()));
        }
        let (is_marked, mut frontiers, mut leaves) = (
            |page| self.takes_all || self.marked.contains(&page),
            [vec![], vec![]],
            [vec![], vec![]],
        );
        for ((side, root), frontier) in
            self.sides.iter().zip([old_root, Some(new_root)]).zip(&mut frontiers)
        {
            root.map_or(Ok(()), |root| side.frontier(root, &is_marked, frontier))?;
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
        before.map_or(Ok(()), |(node, cell)| self.sides[0].gather((node, &cell), old_row, drop))?;
        let note = |page| {
            self.suspects.remove(&page);
            self.hints.owners.insert(page, rowid);
        };
        after.map_or(Ok(()), |(node, cell)| self.sides[1].gather((node, &cell), new_row, note))?;
        let (old, new) = (before.map(|_| &old_row[..]), after.map(|_| &new_row[..]));
        if old == new && !self.takes_all { Ok(()) } else { visit(table, rowid, old, new) }
    }

    /// Drops the suspects that are pointer maps, free, or overflow pages of a written index page.
    fn clear_suspects(&mut self, indexes: &[Node]) -> Result<(), HistoryError> {
        if self.suspects.is_empty() {
            return Ok(());
        }
        let after = self.sides[1];
        let (header, span) = (after.page(1)?, after.usable_len as u32 / 5 + 1);
        self.suspects.retain(|page| word(&header, 52) == 0 || !(page - 2).is_multiple_of(span));
        // A page that was freed in this commit can point anywhere.
        let mut indexes = HashMap::from_iter(indexes.iter().map(|node| (node.number, node)));
        let (mut trunk, mut left) = (word(&header, 32), word(&header, 36).min(after.page_count));
        while trunk != 0 && left > 0 && !self.suspects.is_empty() {
            let page = after.page(trunk)?;
            let leaves = (0..(word(&page, 4) as usize).min(page.len() / 4))
                .map(|leaf| word(&page, 8 + 4 * leaf));
            leaves
                .chain([trunk])
                .for_each(|free| _ = (self.suspects.remove(&free), indexes.remove(&free)));
            (trunk, left) = (word(&page, 0), left - 1);
        }
        if self.suspects.is_empty() || after.page_count >= AMBIGUOUS_PAGE_COUNT {
            return Ok(());
        }
        for (node, index) in
            indexes.into_values().flat_map(|node| (0..node.len).map(move |index| (node, index)))
        {
            after.gather((node, &after.cell(node, index)?), &mut self.rows[1], |page| {
                _ = self.suspects.remove(&page)
            })?;
        }
        Ok(())
    }

    /// Both engines overwrite overflow pages in place, and nothing in such a page says whose it is.
    fn follow_suspects(&mut self, visit: &mut Visit<'_>) -> Result<(), HistoryError> {
        while let Some(&page) = self.suspects.iter().min() {
            let mut owner = self.owner_of(page)?;
            if owner.is_none() && !std::mem::replace(&mut self.hints.has_all_owners, true) {
                self.find_all_owners()?;
                owner = self.owner_of(page)?;
            }
            if let Some((table, leaf, cell)) = owner {
                let before = self.tables[table]
                    .0
                    .map_or(Ok(None), |root| self.sides[0].find(root, cell.rowid))?;
                self.compare_row(
                    table,
                    [before.as_ref().map(|(leaf, cell)| (leaf, *cell)), Some((&leaf, cell))],
                    visit,
                )?;
            }
            self.suspects.remove(&page);
        }
        Ok(())
    }

    fn owner_of(&mut self, page: u32) -> Result<Option<(usize, Node, Cell)>, HistoryError> {
        let Some(&rowid) = self.hints.owners.get(&page) else { return Ok(None) };
        for (table, &(_, root)) in self.tables.iter().enumerate() {
            let (Some((leaf, cell)), mut has_it) = (self.sides[1].find(root, rowid)?, false) else {
                continue;
            };
            self.sides[1]
                .gather((&leaf, &cell), &mut self.rows[1], |other| has_it |= other == page)?;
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
            after.gather((node, cell), row, |page| _ = owners.insert(page, cell.rowid))
        };
        self.tables.iter().try_for_each(|&(_, root)| after.for_each_cell(root, &mut note))
    }
}
