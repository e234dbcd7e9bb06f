//! What to hide of a table whose rows are like those of a table with hidden columns.

use super::kinship;
use super::likeness::{self, Likeness, Row};
use super::rules::Rules;
use super::tracked::Tracked;

/// Hides each column that has the values of a hidden one, unless a column in sight has them too.
pub(super) fn mark_shared_values(
    suspect: &mut Tracked,
    original: &Tracked,
    likeness: &Likeness<'_>,
    places: &[usize],
    is_same: bool,
    rules: &Rules,
) {
    let (hidden, in_sight): (Vec<_>, Vec<_>) = (0..original.marks.columns.len())
        .partition(|&slot| !original.marks.columns[slot].is_empty());
    for &place in places {
        for &slot in hidden.iter().filter(|&&slot| !is_same || slot != place) {
            let Some(count) = likeness.shared_values(place, slot, is_same) else { continue };
            let is_public = !is_same
                && in_sight
                    .iter()
                    .any(|&other| likeness.shared_values(place, other, false) >= Some(count));
            // A column that a pattern names has the treatment that the user chose for it.
            if !is_public && rules.treatment(&suspect.spelled.columns[place]).is_none() {
                suspect.suspect_column(place, &original.marks.columns[slot]);
            }
        }
    }
}

/// Hides the copy's counterpart of each hidden column. If that is unclear, it hides every column that nothing else
/// explains.
pub(super) fn mark_copy(
    suspect: &mut Tracked,
    original: &Tracked,
    pairs: &[(&Row, &Row)],
    rules: &Rules,
) {
    suspect.suspect_copy_of(original, false, rules);
    let (slots, places) = (0..original.marks.columns.len(), 0..suspect.marks.columns.len());
    let same_names = kinship::same_names(&original.table, &suspect.table);
    let holds = |place, slot| {
        likeness::is_copied(pairs, place, slot) || same_names.contains(&(slot, place))
    };
    let is_in_sight = |slot: usize| original.marks.columns[slot].is_empty();
    let is_public = |place| slots.clone().any(|slot| is_in_sight(slot) && holds(place, slot));
    let is_unexplained = |place| !slots.clone().any(|slot| holds(place, slot));
    let table = suspect.table.clone();
    let places = || places.clone().filter(|&place| table.rowid_alias() != Some(place));
    for slot in slots.clone() {
        let mut marks = original.marks.columns[slot].clone();
        marks.retain(|&rule| !rules.is_list(rule));
        let is_marked = |place: usize| !suspect.marks.columns[place].is_disjoint(&marks);
        let has_home =
            places().any(|place| holds(place, slot) || (is_marked(place) && is_unexplained(place)));
        for place in places() {
            let is_suspect = if has_home {
                holds(place, slot) && !is_public(place)
            } else {
                is_unexplained(place)
            };
            if is_suspect {
                suspect.suspect_column(place, &marks);
            }
        }
    }
}
