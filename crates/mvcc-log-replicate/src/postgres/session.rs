//! One write transaction, and how it takes each step of a source transaction.

use std::collections::HashSet;
use std::sync::Arc;

use mvcc_log_cdc::{HeaderValues, Position, RowChange, Rowid, SchemaObject, Table, Transaction};

use super::additions::{kept_tables, set_aside};
use super::link::{Link, Report};
use super::merge::Staged;
use super::rows::Writers;
use super::{indexes, own_tables, reconcile, schema, shape};
use crate::error::Fault;
use crate::steps::{self, Steps};
use crate::{Context, Event};

pub(super) struct Batch {
    link: Link,
    pub(super) epoch: u64,
    header: HeaderValues,
    /// The position that the replica had.
    start: Option<Position>,
    /// Whether the replica has other types or indexes than were asked for, so that only a snapshot may follow.
    needs_conversion: bool,
    writers: Writers,
    /// The source's objects, once the batch has changed any, and the names of those that it changed.
    objects: Option<Vec<SchemaObject>>,
    changed: Vec<String>,
    /// The columns that earlier batches reported as [`Event::NotNative`]. `None` until this batch may add others.
    reported_unparsed: Option<Vec<String>>,
    is_first_of_run: bool,
}

impl Batch {
    pub(super) fn new(
        link: Link,
        epoch: u64,
        stored: Option<own_tables::Stored>,
        is_first_of_run: bool,
    ) -> Self {
        Self {
            epoch,
            header: stored.as_ref().map(|stored| stored.header).unwrap_or_default(),
            start: stored.as_ref().map(|stored| stored.state.position),
            reported_unparsed: stored
                .as_ref()
                .is_some_and(|stored| stored.needs_upgrade)
                .then(Vec::new),
            is_first_of_run,
            needs_conversion: stored.is_some_and(|stored| stored.mapping != link.mapping),
            link,
            writers: Writers::default(),
            objects: None,
            changed: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn apply(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        if self.needs_conversion && transaction.is_snapshot() {
            self.needs_conversion = false;
            if !self.link.mapping.has_indexes {
                // The copies go first, since one of them may be what refuses a row.
                indexes::sync(&mut self.link, &[], &[])?;
            }
        }
        self.check_mapping()?;
        if self.writers.reuses_rowid(transaction)? {
            self.writers.finish(&mut self.link)?;
        }
        steps::apply(self, transaction)?;
        let is_behind = |start| transaction.position().order(&start).is_some_and(|to| to.is_lt());
        if self.link.is_scratch && !self.start.is_some_and(is_behind) {
            self.merge_scratch()?;
        }
        Ok(())
    }

    /// Commits, and returns the connection and the events to report.
    pub(super) fn commit(
        mut self,
        position: &Position,
        context: &Context,
    ) -> Result<(Link, Vec<Event>), Fault> {
        self.check_mapping()?;
        if self.link.is_scratch {
            self.merge_scratch()?;
        }
        self.writers.finish(&mut self.link)?;
        // An object of the user's that was set aside for lack of rows, such as a foreign key, may fit by now.
        if self.is_first_of_run || self.objects.is_some() {
            set_aside::restore(&mut self.link)?;
        }
        if let Some(objects) = self.objects.take() {
            indexes::sync(&mut self.link, &objects, &self.changed)?;
            kept_tables::report(&mut self.link)?;
            set_aside::report(&mut self.link)?;
        }
        self.report_types()?;
        own_tables::record(&mut self.link, position, context, self.epoch, self.header)?;
        self.link.run("COMMIT")?;
        let Report { mut events, parked, .. } = std::mem::take(&mut self.link.report);
        events.extend(self.link.assumptions.take_events());
        events.extend((parked > 0).then_some(Event::Parked { values: parked }));
        Ok((self.link, events))
    }

    fn check_mapping(&self) -> Result<(), Fault> {
        if self.needs_conversion { Err(Fault::moved()) } else { Ok(()) }
    }

    fn merge_scratch(&mut self) -> Result<(), Fault> {
        self.writers.finish(&mut self.link)?;
        reconcile::merge_scratch(&mut self.link, self.objects.as_deref().unwrap_or_default())?;
        set_aside::restore(&mut self.link)
    }

    fn note_objects(&mut self, transaction: &Transaction<'_>) {
        self.objects = Some(transaction.objects().cloned().collect());
        let changed = transaction.schema_changes().iter().filter_map(|change| change.after());
        self.changed.extend(changed.map(|object| object.name().to_owned()));
    }

    /// Notes which columns are unparsed before the tables change, so that only new ones are reported.
    fn note_unparsed(&mut self) -> Result<(), Fault> {
        if self.reported_unparsed.is_none() {
            let tables = own_tables::definitions(&mut self.link)?;
            self.reported_unparsed = Some(self.link.mapping.types.unparsed(&tables));
        }
        Ok(())
    }

    fn report_types(&mut self) -> Result<(), Fault> {
        let Some(known) = self.reported_unparsed.take() else { return Ok(()) };
        let (tables, types) = (own_tables::definitions(&mut self.link)?, &self.link.mapping.types);
        let unused = types.unused(&tables).into_iter();
        self.link.report.events.extend(unused.map(|pattern| Event::TypeForNoColumn { pattern }));
        let mut columns = types.unparsed(&tables);
        columns.retain(|column| !known.contains(column));
        if !columns.is_empty() && self.link.address.types.builds_on_stored {
            self.link.report.events.push(Event::NotNative { columns });
        }
        Ok(())
    }
}

impl Steps for Batch {
    const UPDATES_IN_PLACE: bool = true;

    fn reconcile(&mut self, snapshot: &Transaction<'_>) -> Result<(), Fault> {
        self.note_unparsed()?;
        let link = &mut self.link;
        self.writers.finish(link)?;
        if self.start.is_some() || self.objects.is_some() {
            reconcile::start_scratch(link)?;
        }
        snapshot.objects().try_for_each(|object| schema::create(link, object))?;
        snapshot.for_each_row(|row| self.writers.insert(link, row))?;
        self.note_objects(snapshot);
        Ok(())
    }

    #[inline]
    fn delete(&mut self, table: &Arc<Table>, rowid: Rowid) -> Result<(), Fault> {
        self.writers.delete(&mut self.link, table, rowid)
    }

    #[inline]
    fn insert(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        self.writers.insert(&mut self.link, row)
    }

    #[inline]
    fn update(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        self.writers.update(&mut self.link, row)
    }

    fn change_tables(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        self.note_unparsed()?;
        self.writers.finish(&mut self.link)?;
        schema::change_tables(&mut self.link, transaction)?;
        self.note_objects(transaction);
        Ok(())
    }

    /// Kept tables take their successors' places and rows, together with the transaction's other rows.
    fn complete_schema(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        let link = &mut self.link;
        if link.is_scratch {
            return Ok(());
        }
        let mut rebuilt = Vec::new();
        let mut waiting = kept_tables::list(link)?;
        // Of those that wait for one name, only the latest is brought back.
        let mut awaited = HashSet::new();
        waiting.retain(|kept| awaited.insert(kept.awaited.clone()));
        for kept in waiting {
            for object in transaction.objects() {
                let Some(table) = object.table() else { continue };
                let layout = Arc::new(link.layout(table)?);
                if layout.name != kept.awaited || !kept.can_displace(link)? {
                    continue;
                }
                self.writers.merge_one(link, table)?;
                let successor = kept.displace(link)?;
                let stage = link.qualified(&successor);
                shape::prepare_merge(link, &layout, object, &stage)
                    .map_err(|fault| fault.in_table(table.name()))?;
                rebuilt.push(Staged { layout, stage, is_whole: true });
            }
        }
        kept_tables::set_foreign_keys_aside(link)?;
        self.writers.finish_with(link, rebuilt)?;
        set_aside::restore(link)
    }

    fn set_header(&mut self, header: HeaderValues) -> Result<(), Fault> {
        self.header = header;
        Ok(())
    }

    #[inline]
    fn needs_deletes_first(&mut self, table: &Arc<Table>) -> Result<bool, Fault> {
        self.writers.needs_deletes_first(&mut self.link, table)
    }
}
