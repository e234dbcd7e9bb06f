//! Tables that are wanted under names that the filter leaves out, since a later commit renames them into it.

use std::collections::HashMap;

use mvcc_log_format::{Position as LogPosition, TableId};

use crate::schema::Catalog;
use crate::{CdcError, ChangeStream, Position, SchemaChange, SchemaObject, Step};

/// Where a table enters a stream that starts from a snapshot.
#[derive(Debug, Clone)]
struct Origin {
    /// The end of the frame that creates it; `None` if the snapshot has it.
    frame: Option<LogPosition>,
    /// The table's name where it enters the stream.
    name: String,
}

#[derive(Debug, Clone)]
struct CarriedTable {
    origin: Origin,
    /// The end of the frame that renames it into the filter.
    renamed_at: Option<LogPosition>,
    /// The table's id in the present generation, until it is renamed into the filter.
    id: Option<TableId>,
    has_arrived: bool,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Carried {
    /// The position of the snapshot that the origins go by.
    start: Option<Position>,
    tables: Vec<CarriedTable>,
}

impl Carried {
    pub(crate) fn contains(&self, id: TableId) -> bool {
        self.tables.iter().any(|table| table.id == Some(id))
    }

    /// Adds the tables that have `names` at `renamed_at`, for a stream that starts anew at `start`.
    ///
    /// `history` has to run from `start` to `renamed_at` with no filter. Ids change at each checkpoint and names at
    /// each rename, so only that shows where the tables came from.
    pub(crate) fn adding(
        &self,
        names: &[String],
        (start, renamed_at): (Position, Position),
        mut history: ChangeStream,
    ) -> Result<Self, CdcError> {
        let mut origins = HashMap::new();
        while let Some(step) = history.next_step()? {
            let Step::Transaction(transaction) = step else { continue };
            let frame = transaction.position().log();
            let changes = transaction.schema_changes().iter();
            // Two tables can swap names, so all old names go before any new one comes.
            let traced: Vec<_> = changes
                .filter(|change| change.object().table().is_some())
                .filter_map(|change| trace(change, frame, &mut origins))
                .collect();
            origins.extend(traced);
        }
        let mut tables = if self.start == Some(start) { self.tables.clone() } else { Vec::new() };
        tables.extend(names.iter().filter_map(|name| origins.remove(name)).map(|origin| {
            CarriedTable { origin, renamed_at: renamed_at.log(), id: None, has_arrived: false }
        }));
        tables.iter_mut().for_each(|table| (table.id, table.has_arrived) = (None, false));
        Ok(Self { start: Some(start), tables })
    }

    /// Takes note of the catalog after a frame with schema ops, or with `None` after the snapshot.
    pub(crate) fn follow(&mut self, frame: Option<LogPosition>, catalog: &Catalog) {
        for table in &mut self.tables {
            if table.origin.frame == frame {
                table.id = catalog.objects.named(&table.origin.name).and_then(SchemaObject::id);
            }
            table.has_arrived |= frame == table.renamed_at;
        }
    }

    /// After the frame that renames a table into the filter, the filter alone decides.
    pub(crate) fn drop_arrived(&mut self) {
        self.tables.iter_mut().filter(|table| table.has_arrived).for_each(|table| table.id = None);
    }

    /// Translates the ids of the carried tables into those that a checkpoint has given them.
    pub(crate) fn translated(&self, before: &Catalog, after: &Catalog) -> Self {
        let mut carried = self.clone();
        carried.drop_arrived();
        for table in &mut carried.tables {
            let object = table.id.and_then(|id| before.objects.with_id(id));
            table.id = object.and_then(|object| after.objects.named(object.name())?.id());
        }
        carried
    }
}

/// Takes a changed table's old name out of `origins`, and returns its new name with its origin.
fn trace(
    change: &SchemaChange,
    frame: Option<LogPosition>,
    origins: &mut HashMap<String, Origin>,
) -> Option<(String, Origin)> {
    let origin = match change.before() {
        Some(old) => origins
            .remove(old.name())
            .unwrap_or(Origin { frame: None, name: old.name().to_owned() }),
        None => Origin { frame, name: change.object().name().to_owned() },
    };
    Some((change.after()?.name().to_owned(), origin))
}
