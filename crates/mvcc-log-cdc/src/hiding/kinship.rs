//! Guesses from names alone whether a table is a copy of another, and which columns correspond.

use std::collections::{BTreeSet, HashMap};

use crate::Table;

/// The words that ORMs and people put around a table's name to name its copy.
const SCRATCH_WORDS: [&str; 25] = [
    "alembic",
    "alter",
    "backup",
    "bak",
    "bk",
    "bkp",
    "copy",
    "ef",
    "knex",
    "migrated",
    "migration",
    "new",
    "next",
    "old",
    "orig",
    "original",
    "prev",
    "rebuild",
    "scratch",
    "shadow",
    "staging",
    "temp",
    "temporary",
    "tmp",
    "v",
];

fn is_scratch_word(word: &str) -> bool {
    SCRATCH_WORDS.contains(&word.trim_end_matches(|letter: char| letter.is_ascii_digit()))
}

fn is_number(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether `text` has a scratch word, and nothing else but numbers and punctuation.
pub(super) fn is_all_scratch(text: &str) -> bool {
    let words = || text.split(|letter: char| !letter.is_alphanumeric());
    words().any(is_scratch_word) && words().all(|word| is_scratch_word(word) || is_number(word))
}

/// Whether `copy` is `original` with scratch words around it, like `__new_users`. Both are in lower case.
pub(super) fn is_named_after(copy: &str, original: &str) -> bool {
    copy.len() > original.len()
        && copy.match_indices(original).any(|(at, _)| {
            is_all_scratch(&format!("{}_{}", &copy[..at], &copy[at + original.len()..]))
        })
}

/// A name in lower case without the scratch words at its ends.
pub(super) fn stem(name: &str) -> String {
    let words: Vec<_> = name.split('_').collect();
    let is_own = |word: &&str| !is_scratch_word(word) && !is_number(word);
    match words.iter().position(is_own).zip(words.iter().rposition(is_own)) {
        Some((first, last)) if is_named_after(name, &words[first..=last].join("_")) => {
            words[first..=last].join("_")
        }
        _ => name.to_owned(),
    }
}

/// The table's name in lower case.
pub(super) fn name_of(table: &Table) -> String {
    table.name().to_ascii_lowercase()
}

/// The names of its columns in lower case.
pub(super) fn columns_of(table: &Table) -> Vec<String> {
    let columns = table.known_columns().iter();
    columns.map(|column| column.name().to_ascii_lowercase()).collect()
}

/// How many of the original's columns outside its key the copy has by name, and how many there are.
fn overlap(copy: &Table, original: &Table) -> (usize, usize) {
    let (theirs, names) = (columns_of(copy), columns_of(original));
    let own =
        || (0..names.len()).filter(|slot| !original.key().contains(slot) && names[*slot] != "id");
    (own().filter(|&slot| theirs.contains(&names[slot])).count(), own().count())
}

/// Whether the columns allow for a copy that is suspected by its name.
pub(super) fn could_be_copy(copy: &Table, original: &Table) -> bool {
    overlap(copy, original).0 > 0 || columns_of(copy).len() == columns_of(original).len()
}

/// Whether the columns' names are by themselves a reason to suspect a copy.
pub(super) fn resembles(copy: &Table, original: &Table) -> bool {
    let (shared, all) = overlap(copy, original);
    shared >= 2 && 2 * shared > all
}

/// The columns before and after an ALTER that may be the same, as pairs of places.
///
/// A rename keeps a column's place, and a drop moves later ones forward and rewrites every row. The log has only the
/// net change of a transaction, so where both could have happened, there is a pair for each.
pub(super) fn altered(old: &Table, new: &Table, is_rewritten: bool) -> Vec<(usize, usize)> {
    let (before, after) = (columns_of(old), columns_of(new));
    let (gone, fresh) = (missing(&before, &after), missing(&after, &before));
    let mut pairs = same_names(old, new);
    let is_by_place = !is_rewritten && after.len() >= before.len();
    for (slot, name) in before.iter().enumerate() {
        if after.get(slot).is_some_and(|now| now != name && (is_by_place || fresh.contains(&slot)))
        {
            pairs.push((slot, slot));
        }
    }
    for (dropped_before, &slot) in gone.iter().enumerate() {
        pairs.extend(fresh.range(slot - dropped_before..slot).map(|&place| (slot, place)));
    }
    // A column can be added and filled from another in the transaction that drops that one.
    if is_rewritten {
        pairs.extend(gone.iter().flat_map(|&slot| fresh.iter().map(move |&place| (slot, place))));
    }
    // No ALTER makes a column the rowid, or the rowid another column.
    pairs.retain(|&(slot, place)| {
        (old.rowid_alias() == Some(slot)) == (new.rowid_alias() == Some(place))
    });
    pairs
}

/// The places at which an ALTER may have done no more than to rename the column.
pub(super) fn renamed_in_place(old: &Table, new: &Table) -> BTreeSet<usize> {
    let (before, after) = (columns_of(old), columns_of(new));
    match after.len() >= before.len() {
        true => &missing(&before, &after) & &missing(&after, &before),
        false => BTreeSet::new(),
    }
}

/// The pairs of places whose columns have the same name.
pub(super) fn same_names(old: &Table, new: &Table) -> Vec<(usize, usize)> {
    let places: HashMap<_, _> = columns_of(new).into_iter().zip(0..).collect();
    columns_of(old)
        .iter()
        .zip(0..)
        .filter_map(|(name, slot)| Some((slot, *places.get(name)?)))
        .collect()
}

/// A copy may rename columns and put them in any order, so each that is gone may be each that is new.
pub(super) fn renamed_in_copy(old: &Table, new: &Table) -> Vec<(usize, usize)> {
    let (before, after) = (columns_of(old), columns_of(new));
    let mut fresh = missing(&after, &before);
    fresh.retain(|&place| new.rowid_alias() != Some(place));
    let gone = missing(&before, &after).into_iter();
    gone.flat_map(|slot| fresh.iter().map(move |&place| (slot, place))).collect()
}

/// The places of those among `these` that `others` lacks.
fn missing(these: &[String], others: &[String]) -> BTreeSet<usize> {
    let others: BTreeSet<_> = others.iter().collect();
    (0..these.len()).filter(|&slot| !others.contains(&these[slot])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scratch_names_are_told_from_other_tables() {
        for copy in [
            "_alembic_tmp_users",
            "__new_users",
            "new__users",
            "users_v2",
            "usersold",
            "users_backup_20240101",
        ] {
            assert!(is_named_after(copy, "users"), "{copy}");
        }
        for other in ["users", "users_roles", "superusers", "users_2020", "new_user"] {
            assert!(!is_named_after(other, "users"), "{other}");
        }
        assert_eq!(
            ["__new_auth_user", "orders_2020", "tmp"].map(stem),
            ["auth_user", "orders_2020", "tmp"]
        );
    }
}
