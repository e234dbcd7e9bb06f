//! Finds the columns that turn out to be hidden when the consumer already has rows of their table.

use std::collections::HashMap;

use super::filter::Treatment;
use super::lineage::Link;
use super::tracker::News;
use super::view::View;
use super::{Hiding, HidingNotice, kinship};
use crate::decoder::Decoder;
use crate::{CdcError, Remedy, SchemaChange, SchemaObject};

impl Hiding {
    /// Reports each column that is more hidden than in `before`. It is an error if the consumer cannot take it out.
    pub(super) fn check_late(
        &mut self,
        before: &View,
        news: &News,
        decoder: &Decoder,
    ) -> Result<(), CdcError> {
        let old_of = |link: &Link| {
            decoder.schema_changes.iter().filter_map(SchemaChange::before).find(|old| {
                old.table().is_some() && old.name().eq_ignore_ascii_case(&link.old.version.name)
            })
        };
        let announced: HashMap<_, _> = (self.changes.iter())
            .filter_map(|change| Some((change.after()?.rowid(), change.before().is_some())))
            .collect();
        // Hashing a text column leaves its table's definition as it was, so tables with no change count too.
        for object in decoder.catalog.objects.iter() {
            let masked = object.table().filter(|table| self.view.mask_of(table).is_some());
            let (Some(new), Some(shown)) = (masked, self.view.object(object)) else { continue };
            let name = kinship::name_of(new);
            let was_there = announced.get(&object.rowid()).copied();
            if !was_there.unwrap_or_else(|| !news.met.contains(&name)) {
                continue;
            }
            let link = news.links.iter().find(|link| link.is_alter && link.new.name == name);
            let old = link
                .and_then(old_of)
                .filter(|old| decoder.keeps(old))
                .and_then(SchemaObject::table);
            let was_empty = news.first_filled.contains(&name)
                || self.tracker.contents.get(&name).is_some_and(|contents| contents.is_empty);
            if was_empty || !decoder.keeps(shown) || link.is_some() != old.is_some() {
                continue;
            }
            // A frame may write a table's definition again, unchanged.
            let rewritten = decoder.catalog.superseded.get(&new.id()).map(|it| &it.table);
            let (was, is) =
                (before.treatments(old.or(rewritten).unwrap_or(new)), self.view.treatments(new));
            let pairs = link.map_or_else(
                || (0..is.len()).map(|slot| (slot, slot)).collect(),
                |link| link.pairs.clone(),
            );
            // Of several columns that it may have been, the most hidden counts.
            let had = |place| {
                if link.is_some_and(|link| link.keeps_values_to_hash(place, is[place])) {
                    return Some(was[place]);
                }
                pairs.iter().filter(|&&(_, other)| other == place).map(|&(slot, _)| was[slot]).max()
            };
            for place in
                (0..is.len()).filter(|&place| had(place).is_some_and(|had| had < is[place]))
            {
                let (table, column) =
                    (new.name().to_owned(), new.known_columns()[place].name().to_owned());
                let moves_others = is[place] == Some(Treatment::Exclude)
                    && is[place..].iter().any(|&later| later != Some(Treatment::Exclude));
                if moves_others && !self.restarts {
                    let cause = format!(
                        "column {column:?} of table {table:?} has to be hidden from here on, and the rows that were passed on have it"
                    );
                    return Err(CdcError::unsupported(&decoder.path, cause, Remedy::StartOver)
                        .in_table(&table));
                }
                self.is_late = true;
                self.told.tell(HidingNotice::ColumnHiddenLate { table, column });
            }
        }
        Ok(())
    }
}
