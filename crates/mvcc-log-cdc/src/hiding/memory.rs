//! Stores what a stream has hidden for the next run: in a target's state, or in a position's tag.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::str::FromStr;

use mvcc_log_format::CommitTs;
use xxhash_rust::xxh3::xxh3_64;

use super::filter::{HiddenColumn, HiddenColumns};
use super::imprint::{Imprint, name_digest};
use super::kinship::{self, columns_of, name_of};
use super::lineage::Lineage;
use super::rules::{RuleSet, Rules};
use super::samples::Contents;
use super::tracked::{Marks, Tracked};
use crate::{ParsePositionError, Position, Table};

/// The most hidden names that a state lists. With more, a gap is crossed only if no new column is visible.
const SPELLED_IN_STATE: usize = 1024;
const SPELLED_IN_TAG: usize = 8;
/// How many of the newest empty tables and columns a state lists, which saves fetching an archive's pages to find them.
const UNFILLED: usize = 16;

fn pattern_digest(text: &str) -> u16 {
    xxh3_64(text.as_bytes()) as u16
}

fn rules_with_digest(digest: u16, rules: &Rules) -> RuleSet {
    (0..rules.all.len()).filter(|&rule| pattern_digest(rules.all[rule].text()) == digest).collect()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// The pattern names it.
    Spelled,
    /// It is hidden on suspicion, or under another name than the pattern's.
    Followed,
    /// The pattern has matched a column that is gone now.
    Spent,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Entry {
    standing: Standing,
    pattern: u16,
    name: u32,
    /// The table and the column, which a tag does not have.
    words: Option<(String, String)>,
}

impl Entry {
    fn rules(&self, lineage: &Lineage) -> RuleSet {
        rules_with_digest(self.pattern, &lineage.rules)
    }
}

/// What an earlier run had hidden at its position.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Memory {
    pub(super) commit_ts: CommitTs,
    entries: Vec<Entry>,
    is_abridged: bool,
    /// Digests of the names of the tables and of the columns that were in sight.
    in_sight: Option<[u32; 2]>,
    unfilled: Option<Vec<u32>>,
    departed: Vec<Imprint<u16>>,
    /// Whether a `showing` pattern overrides this memory, as it does when the consumer starts anew.
    pub(super) yields_to_shown: bool,
}

impl Memory {
    pub(super) fn of_state(stored: &HiddenColumns, commit_ts: CommitTs) -> Self {
        let entry = |name: &HiddenColumn| Entry {
            standing: match name.is_present {
                false => Standing::Spent,
                // A state without digests does not say which names were followed.
                true if name.is_followed || stored.in_sight.is_none() => Standing::Followed,
                true => Standing::Spelled,
            },
            pattern: pattern_digest(&name.pattern),
            name: name_digest(&name.table, &name.column),
            words: Some((name.table.clone(), name.column.clone())),
        };
        Self {
            commit_ts,
            entries: stored.names.iter().map(entry).collect(),
            is_abridged: stored.is_abridged,
            in_sight: stored.in_sight,
            unfilled: stored.unfilled.clone(),
            departed: stored.departed.clone(),
            yields_to_shown: false,
        }
    }

    /// Whether the run that stored this memory compared the tables' rows.
    pub(super) fn has_compared(&self) -> bool {
        self.in_sight.is_some()
    }

    pub(super) fn knows_unfilled(&self) -> bool {
        self.unfilled.is_some()
    }

    pub(super) fn contents_of(&self, table: &Table) -> Contents {
        let name = name_of(table);
        let is_unfilled = |column: &str| {
            self.unfilled.iter().flatten().any(|&known| known == name_digest(&name, column))
        };
        let is_empty = is_unfilled("");
        let unfilled =
            columns_of(table).into_iter().filter(|column| is_empty || is_unfilled(column));
        Contents {
            value_counts: unfilled.map(|column| (column, 0)).collect(),
            is_empty,
            ..Contents::default()
        }
    }

    /// The rules that have matched a column at some time.
    pub(super) fn matched(&self, lineage: &Lineage) -> RuleSet {
        self.entries.iter().flat_map(|entry| entry.rules(lineage)).collect()
    }

    fn followed(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.standing == Standing::Followed)
    }

    /// Whether anything of this table was followed.
    pub(super) fn follows(&self, table: &Table) -> bool {
        let name = name_of(table);
        self.followed().any(|entry| {
            let is_it = |column: &str| name_digest(&name, column) == entry.name;
            is_it("") || columns_of(table).iter().any(|column| is_it(column))
        })
    }

    /// Hides again what was followed.
    pub(super) fn mark(&self, lineage: &mut Lineage) {
        let (places, rules) = (places_in(lineage), lineage.rules.clone());
        for entry in self.followed() {
            let added = entry.rules(lineage);
            let Some((table, slot)) = places.get(&entry.name) else { continue };
            let Some(tracked) = lineage.tables.get_mut(table) else { continue };
            match (*slot, self.yields_to_shown) {
                (None, true) => tracked.suspect_table(&added, &rules),
                (None, false) => tracked.mark_table(&added, &rules),
                (Some(slot), true) => tracked.suspect_column(slot, &added),
                (Some(slot), false) => tracked.marks.columns[slot].extend(added),
            }
        }
        for imprint in &self.departed {
            lineage.recall_departed(imprint.with_rules(|digest| rules_with_digest(digest, &rules)));
        }
    }

    /// Refuses to show what a pattern had been followed to, only because that pattern is now worded otherwise.
    pub(super) fn check_patterns(&self, lineage: &Lineage) -> Result<(), String> {
        if !self.has_compared() {
            return Ok(());
        }
        let places = places_in(lineage);
        for entry in self.followed().filter(|entry| entry.rules(lineage).is_empty()) {
            let Some((name, slot)) = places.get(&entry.name) else { continue };
            let tracked = &lineage.tables[name];
            let is_settled = match *slot {
                Some(slot) => {
                    tracked.cleared.columns[slot] || !tracked.marks.columns[slot].is_empty()
                }
                None => tracked.cleared.table || !tracked.marks.table.is_empty(),
            };
            if !is_settled && !tracked.is_excluded(&lineage.rules) {
                let column = slot
                    .map(|slot| columns_of(&tracked.table).swap_remove(slot))
                    .unwrap_or_default();
                return Err(format!(
                    "{} was hidden by a pattern that is not given now, and no other hides or shows it",
                    describe(name, &column)
                ));
            }
        }
        Ok(())
    }

    /// After missed commits, refuses a schema in which something hidden is gone and something new is in sight.
    pub(super) fn check_gap(&self, lineage: &Lineage) -> Result<(), String> {
        let (places, now, rules) = (places_in(lineage), in_sight(lineage), &lineage.rules);
        let has_news = |is_table: bool| {
            self.in_sight
                .is_none_or(|then| then[usize::from(!is_table)] != now[usize::from(!is_table)])
        };
        let known = self.matched(lineage);
        let has_new_rule = |tracked: &Tracked| {
            let Marks { table, columns } = &tracked.spelled;
            columns.iter().chain([table]).any(|rules| !rules.is_subset(&known))
        };
        let gone = self
            .entries
            .iter()
            .filter(|entry| entry.standing != Standing::Spent && !places.contains_key(&entry.name));
        for entry in gone {
            let Some(&rule) = entry.rules(lineage).first() else { continue };
            let is_explained = entry.words.as_ref().is_some_and(|(table, column)| {
                let has_rejoined = |(name, other): (&String, &Tracked)| {
                    kinship::is_named_after(table, name)
                        && (other.has_marks() || rules.excludes_tables(rule))
                };
                let is_named_anew = match lineage.tables.get(table) {
                    Some(same) => has_new_rule(same),
                    None => lineage.tables.values().any(has_new_rule),
                };
                let is_scratch = rules.excludes_tables(rule)
                    && entry.standing == Standing::Spelled
                    && kinship::is_all_scratch(table);
                rules.shows(table, column)
                    || is_named_anew
                    || is_scratch
                    || lineage.tables.iter().any(has_rejoined)
            });
            if !is_explained && has_news(rules.excludes_tables(rule)) {
                let what = match &entry.words {
                    Some((table, column)) => format!("the hidden {}", describe(table, column)),
                    None => format!("something that {:?} hid", rules.all[rule].text()),
                };
                return Err(format!(
                    "{what} is gone, and the commits that would show whether it was renamed were missed"
                ));
            }
        }
        match self.is_abridged && has_news(rules.patterns().next().is_none()) {
            true => Err("the schema has changed, and the commits that would show whether something hidden was renamed were missed".into()),
            false => Ok(()),
        }
    }
}

fn describe(table: &str, column: &str) -> String {
    if column.is_empty() {
        format!("table {table:?}")
    } else {
        format!("column {column:?} of table {table:?}")
    }
}

/// Each table and column by its digest.
fn places_in(lineage: &Lineage) -> HashMap<u32, (String, Option<usize>)> {
    let mut places = HashMap::new();
    for (name, tracked) in &lineage.tables {
        places.insert(name_digest(name, ""), (name.clone(), None));
        let columns = columns_of(&tracked.table).into_iter().zip(0..);
        places.extend(
            columns.map(|(column, slot)| (name_digest(name, &column), (name.clone(), Some(slot)))),
        );
    }
    places
}

/// The sums of the digests of the tables and of the columns that are not hidden.
fn in_sight(lineage: &Lineage) -> [u32; 2] {
    let (mut tables, mut columns) = (0u32, 0u32);
    for (name, tracked) in lineage.tables.iter().filter(|(_, it)| !it.is_excluded(&lineage.rules)) {
        tables = tables.wrapping_add(name_digest(name, ""));
        for (column, marks) in columns_of(&tracked.table).iter().zip(&tracked.marks.columns) {
            if marks.is_empty() {
                columns = columns.wrapping_add(name_digest(name, column));
            }
        }
    }
    [tables, columns]
}

/// Adds to `stored` what a later run has to know. `contents` is given for a source with an archive.
pub(super) fn remember(
    mut stored: HiddenColumns,
    lineage: &Lineage,
    matched: &RuleSet,
    contents: Option<&HashMap<String, Contents>>,
) -> HiddenColumns {
    let (mut spent, mut spelled_count) = (matched.clone(), 0);
    for (table, tracked) in lineage.tables.iter().filter(|(_, tracked)| tracked.has_marks()) {
        let columns = columns_of(&tracked.table)
            .into_iter()
            .zip(tracked.marks.columns.iter().zip(&tracked.spelled.columns));
        for (column, (marks, spelled)) in
            columns.chain([(String::new(), (&tracked.marks.table, &tracked.spelled.table))])
        {
            for rule in marks {
                let is_followed = !spelled.contains(rule);
                spelled_count += usize::from(!is_followed);
                spent.remove(rule);
                if is_followed || spelled_count <= SPELLED_IN_STATE {
                    stored.names.push(HiddenColumn {
                        pattern: lineage.rules.all[*rule].text().to_owned(),
                        table: table.clone(),
                        column: column.clone(),
                        is_present: true,
                        is_followed,
                    });
                }
            }
        }
    }
    stored.names.extend(spent.into_iter().map(|rule| HiddenColumn {
        pattern: lineage.rules.all[rule].text().to_owned(),
        ..HiddenColumn::default()
    }));
    stored.is_abridged = spelled_count > SPELLED_IN_STATE;
    stored.in_sight = Some(in_sight(lineage));
    let digest_of = |rule: usize| [pattern_digest(lineage.rules.all[rule].text())];
    stored.departed = lineage.departed.iter().map(|it| it.with_rules(digest_of)).collect();
    stored.unfilled = contents.map(|contents| unfilled(lineage, contents));
    stored
}

/// The digests of the newest tables and columns that have had no value.
fn unfilled(lineage: &Lineage, contents: &HashMap<String, Contents>) -> Vec<u32> {
    let mut found = Vec::new();
    for (name, tracked) in &lineage.tables {
        let Some(contents) = contents.get(name) else { continue };
        let columns = columns_of(&tracked.table)
            .into_iter()
            .filter(|column| contents.value_counts.get(column) == Some(&0));
        let columns: Vec<_> =
            if contents.is_empty { vec![String::new()] } else { columns.collect() };
        found.extend(columns.iter().zip(0..).map(|(column, slot)| {
            ((tracked.version.since, tracked.rowid, slot), name_digest(name, column))
        }));
    }
    found.sort_unstable();
    let mut newest: Vec<_> =
        found.into_iter().rev().take(UNFILLED).map(|(_, digest)| digest).collect();
    newest.sort_unstable();
    newest
}

/// The text that follows a position: `-h` and two digests, and then a letter and hex digits for each further fact.
pub(super) fn tag(stored: &HiddenColumns) -> String {
    let memory = Memory::of_state(stored, CommitTs(0));
    let [tables, columns] = memory.in_sight.unwrap_or_default();
    let mut tag = format!("{}{tables:08x}{columns:08x}", Position::TAG_START);
    let is_abridged = memory.is_abridged
        || memory.entries.iter().filter(|entry| entry.standing == Standing::Spelled).count()
            > SPELLED_IN_TAG;
    for Entry { standing, pattern, name, .. } in &memory.entries {
        // Writing to a string cannot fail.
        let _ = match standing {
            Standing::Spelled if is_abridged => Ok(()),
            Standing::Spelled => write!(tag, "S{pattern:04x}{name:08x}"),
            Standing::Followed => write!(tag, "F{pattern:04x}{name:08x}"),
            Standing::Spent => write!(tag, "P{pattern:04x}"),
        };
    }
    tag.extend(is_abridged.then_some('A'));
    let marked_name = |name: &u32, patterns: &BTreeSet<u16>| {
        let marks: String = patterns.iter().map(|pattern| format!("M{pattern:04x}")).collect();
        format!("{name:08x}{marks}")
    };
    for Imprint { table, table_rules, columns } in &memory.departed {
        tag += &format!("T{}", marked_name(table, table_rules));
        tag.extend(columns.iter().map(|(name, patterns)| marked_name(name, patterns)));
    }
    if let Some(unfilled) = &memory.unfilled {
        tag.push('U');
        tag.extend(unfilled.iter().map(|digest| format!("{digest:08x}")));
    }
    // A final letter, so that a tag that was cut short is noticed.
    tag + "Z"
}

/// A position as `mvcc-log changes` prints it, which also says what was hidden there.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TaggedPosition {
    /// The position itself.
    pub position: Position,
    pub(super) memory: Option<Memory>,
}

impl FromStr for TaggedPosition {
    type Err = ParsePositionError;

    fn from_str(text: &str) -> Result<Self, ParsePositionError> {
        let position: Position = text.parse()?;
        let tag = text.trim().trim_matches('"').split_once(Position::TAG_START);
        let memory = tag.map(|(_, tag)| {
            parse_tag(tag, position.commit_ts()).ok_or_else(ParsePositionError::default)
        });
        Ok(Self { position, memory: memory.transpose()? })
    }
}

fn parse_tag(tag: &str, commit_ts: CommitTs) -> Option<Memory> {
    fn digits(rest: &mut &str, len: usize) -> Option<u32> {
        let (digits, after) = rest.split_at_checked(len)?;
        let number = u32::from_str_radix(digits, 16).ok()?;
        *rest = after;
        Some(number)
    }
    fn marked_name(rest: &mut &str) -> Option<(u32, BTreeSet<u16>)> {
        let (name, mut patterns, mut after) = (digits(rest, 8)?, BTreeSet::new(), *rest);
        while let Some(mut marked) = after.strip_prefix('M') {
            patterns.insert(digits(&mut marked, 4)? as u16);
            after = marked;
        }
        *rest = after;
        Some((name, patterns))
    }
    let rest = &mut tag.strip_suffix('Z')?;
    let in_sight = Some([digits(rest, 8)?, digits(rest, 8)?]);
    let mut memory = Memory { commit_ts, in_sight, yields_to_shown: true, ..Memory::default() };
    while let Some((letter, after)) = rest.split_at_checked(1) {
        *rest = after;
        let standing = match letter {
            "S" => Standing::Spelled,
            "F" => Standing::Followed,
            "P" => Standing::Spent,
            "A" => {
                memory.is_abridged = true;
                continue;
            }
            "T" => {
                let mut names = std::iter::from_fn(|| marked_name(rest));
                let (table, table_rules) = names.next()?;
                memory.departed.push(Imprint { table, table_rules, columns: names.collect() });
                continue;
            }
            "U" => {
                memory.unfilled = Some(std::iter::from_fn(|| digits(rest, 8)).collect());
                continue;
            }
            _ => return None,
        };
        let pattern = digits(rest, 4)? as u16;
        let name = if standing == Standing::Spent { 0 } else { digits(rest, 8)? };
        memory.entries.push(Entry { standing, pattern, name, words: None });
    }
    rest.is_empty().then_some(memory)
}
