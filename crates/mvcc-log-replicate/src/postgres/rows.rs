//! Collects the net effect of many transactions on each table, and sends it as one DELETE and one COPY.
//!
//! Where the user could tell that from an update, as through a foreign key, a trigger or a column of their own, it goes
//! to a temporary table instead, and is merged from there.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use std::sync::Arc;

use mvcc_log_cdc::{RowAction, RowChange, Rowid, Table, Transaction, Value, quoted};
use tokio_postgres::Client;

use super::address::OnBadValue;
use super::copy::CopyText;
use super::layout::{Field, Layout, PREFIX};
use super::link::Link;
use super::merge::{self, Staged, lacking_row};
use super::own_tables::PARKED;
use super::shape;
use super::types::{Type, assumptions, value};
use crate::Remedy;
use crate::error::Fault;

/// Pending rows are sent at about this size, while the next ones are collected.
const FLUSH_BYTES: usize = 2 << 20;
/// What a pending row costs besides its text.
const ROW_OVERHEAD: usize = 64;

/// The tables that take a source table's rows and parked values.
#[derive(Clone)]
struct Destination {
    rows: String,
    parked: String,
    is_stage: bool,
}

#[derive(Default)]
pub(super) struct Writers {
    writers: Vec<Writer>,
    by_name: HashMap<String, usize>,
    latest: usize,
    bytes: usize,
    /// Whether any writer has `removed` rows.
    has_removed: bool,
}

struct Writer {
    table: Arc<Table>,
    layout: Arc<Layout>,
    destination: Destination,
    /// Whether rows go straight into a table with a unique index, where two may not hold one value for a moment.
    needs_deletes_first: bool,
    /// The rows that the source deleted, if they are staged.
    removed: HashSet<i64>,
    pending: Pending,
}

#[derive(Default)]
struct Pending {
    /// Rows that the server has, and that go before any is written.
    deleted: Vec<i64>,
    text: CopyText,
    parked_text: CopyText,
    /// Each row's ranges in `text` and `parked_text`; empty once the row is deleted again.
    lines: Vec<[Range<usize>; 2]>,
    line_of: HashMap<i64, usize>,
}

impl Writers {
    #[inline]
    pub(super) fn delete(
        &mut self,
        link: &mut Link,
        table: &Arc<Table>,
        rowid: Rowid,
    ) -> Result<(), Fault> {
        let writer = self.of(link, table)?;
        writer.pending.delete(rowid);
        if writer.destination.is_stage {
            writer.removed.insert(rowid.0);
            self.has_removed = true;
        }
        self.grow(link, 0)
    }

    #[inline]
    pub(super) fn update(&mut self, link: &mut Link, row: &RowChange<'_>) -> Result<(), Fault> {
        self.of(link, row.table())?.pending.delete(row.rowid());
        self.insert(link, row)
    }

    /// Whether a new row takes the rowid of a staged one that was deleted. Merged together, they would be an update.
    #[inline]
    pub(super) fn reuses_rowid(&self, transaction: &Transaction<'_>) -> Result<bool, Fault> {
        let mut reuses = false;
        if self.has_removed && !transaction.is_snapshot() {
            transaction.for_each_row(|row| {
                let writer = self.by_name.get(row.table().name()).map(|&at| &self.writers[at]);
                reuses |= row.action() == RowAction::Insert
                    && writer.is_some_and(|writer| writer.removed.contains(&row.rowid().0));
                Ok::<_, Fault>(())
            })?;
        }
        Ok(reuses)
    }

    #[inline]
    pub(super) fn needs_deletes_first(
        &mut self,
        link: &mut Link,
        table: &Arc<Table>,
    ) -> Result<bool, Fault> {
        self.of(link, table).map(|writer| writer.needs_deletes_first)
    }

    #[inline]
    pub(super) fn insert(&mut self, link: &mut Link, row: &RowChange<'_>) -> Result<(), Fault> {
        let Writer { layout, pending, .. } = self.of(link, row.table())?;
        let Pending { text, parked_text, .. } = pending;
        let (start, parked_start) = (text.bytes.len(), parked_text.bytes.len());
        if layout.first_stored > 0 {
            value::write_integer(row.rowid().0, &mut text.bytes);
            text.bytes.push(b'\t');
        }
        for (slot, (value, field)) in
            row.values().into_iter().flatten().zip(layout.stored()).enumerate()
        {
            if text.write(value, field.kind) {
                link.assumptions.note(row.table(), slot, value, field.kind);
            } else {
                park(link, layout, slot, row.rowid(), value, parked_text)?;
                text.bytes.extend_from_slice(value::NULL);
            }
            text.bytes.push(b'\t');
        }
        text.bytes.pop();
        text.bytes.push(b'\n');
        let line = [start..text.bytes.len(), parked_start..parked_text.bytes.len()];
        let bytes = line[0].len() + line[1].len();
        pending.line_of.insert(row.rowid().0, pending.lines.len());
        pending.lines.push(line);
        self.grow(link, bytes)
    }

    /// Sends what is left, and forgets the tables, whose definitions may change after this.
    pub(super) fn finish(&mut self, link: &mut Link) -> Result<(), Fault> {
        self.finish_with(link, Vec::new())
    }

    /// Sends what is left, merges it in one step with `staged`, and forgets the tables.
    pub(super) fn finish_with(
        &mut self,
        link: &mut Link,
        mut staged: Vec<Staged>,
    ) -> Result<(), Fault> {
        self.flush(link)?;
        staged.extend(self.writers.iter().filter_map(Writer::staged));
        merge::apply(link, &staged)?;
        *self = Self::default();
        Ok(())
    }

    /// Merges one table's staged rows now. It must have no foreign keys.
    pub(super) fn merge_one(&mut self, link: &mut Link, table: &Table) -> Result<(), Fault> {
        self.flush(link)?;
        let staged = self.by_name.get(table.name()).and_then(|&at| self.writers[at].staged());
        merge::apply(link, staged.as_slice()).map(drop)
    }

    #[inline]
    fn grow(&mut self, link: &mut Link, bytes: usize) -> Result<(), Fault> {
        self.bytes += bytes + ROW_OVERHEAD;
        if self.bytes < FLUSH_BYTES { Ok(()) } else { self.flush(link) }
    }

    fn flush(&mut self, link: &mut Link) -> Result<(), Fault> {
        self.bytes = 0;
        for writer in &mut self.writers {
            let pending = std::mem::take(&mut writer.pending);
            if !pending.deleted.is_empty() || !pending.line_of.is_empty() {
                let (layout, destination) = (writer.layout.clone(), writer.destination.clone());
                link.start(|client| async move {
                    let sent = pending.send(&client, &layout, &destination).await;
                    sent.map_err(|fault| fault.in_table(layout.source.name()))
                })?;
            }
        }
        Ok(())
    }

    #[inline]
    fn of(&mut self, link: &mut Link, table: &Arc<Table>) -> Result<&mut Writer, Fault> {
        if !self.writers.get(self.latest).is_some_and(|writer| Arc::ptr_eq(&writer.table, table)) {
            self.latest = match self.by_name.get(table.name()) {
                Some(&index) => index,
                None => self.add(link, table).map_err(|fault| fault.in_table(table.name()))?,
            };
        }
        Ok(&mut self.writers[self.latest])
    }

    fn add(&mut self, link: &mut Link, table: &Arc<Table>) -> Result<usize, Fault> {
        let layout = Arc::new(link.layout(table)?);
        shape::require_held_types(link, &layout)?;
        let mut rows = link.qualified(&layout.name);
        // Asks whether the user could tell a delete and an insert from an update, and whether there is a unique index.
        // `relhastriggers` covers foreign keys too. The lock keeps both answers true.
        let ask = "SELECT relhastriggers OR relhasrules OR EXISTS (SELECT FROM pg_publication)
                          OR (SELECT count(*) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) > $2,
                       EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion) AND NOT indisprimary)
                   FROM pg_class c WHERE oid = to_regclass($1)";
        link.run(&format!("LOCK {rows} IN ROW EXCLUSIVE MODE"))?;
        let facts = link.query_one(ask, &[&rows, &(layout.fields.len() as i64)])?;
        let is_stage = facts.try_get(0)? && !link.is_scratch;
        if is_stage {
            // It lasts as long as the connection, since a new table for each batch would bloat the catalog.
            let columns = layout.list(Field::definition);
            let hash = xxhash_rust::xxh3::xxh3_64(format!("{rows}{columns}").as_bytes());
            rows = format!("pg_temp.{PREFIX}stage_{hash:x}");
            link.run(&format!(
                "CREATE TABLE IF NOT EXISTS {rows} (
                     {columns}, {PREFIX}step bigint GENERATED ALWAYS AS IDENTITY, {PREFIX}gone boolean DEFAULT false)"
            ))?;
        }
        let destination = Destination { rows, parked: link.qualified(PARKED), is_stage };
        self.by_name.insert(table.name().to_owned(), self.writers.len());
        self.writers.push(Writer {
            table: table.clone(),
            layout,
            destination,
            needs_deletes_first: facts.try_get(1)? && !is_stage,
            removed: HashSet::new(),
            pending: Pending::default(),
        });
        Ok(self.writers.len() - 1)
    }
}

impl Writer {
    fn staged(&self) -> Option<Staged> {
        self.destination.is_stage.then(|| Staged {
            layout: self.layout.clone(),
            stage: self.destination.rows.clone(),
            is_whole: false,
        })
    }
}

impl Pending {
    #[inline]
    fn delete(&mut self, rowid: Rowid) {
        match self.line_of.remove(&rowid.0) {
            Some(line) => self.lines[line] = Default::default(),
            None => self.deleted.push(rowid.0),
        }
    }

    async fn send(self, client: &Client, layout: &Layout, to: &Destination) -> Result<(), Fault> {
        let Self { deleted, text, parked_text, lines, .. } = self;
        if !deleted.is_empty() {
            let (rows, key) = (&to.rows, quoted(layout.key_name()));
            let removal = if to.is_stage {
                format!("INSERT INTO {rows} ({key}, {PREFIX}gone) SELECT unnest($1), true")
            } else {
                format!("DELETE FROM {rows} WHERE {key} = ANY($1)")
            };
            let delete = format!(
                "WITH unparked AS (DELETE FROM {} WHERE table_name = $2 AND rowid = ANY($1::bigint[])) {removal}",
                to.parked
            );
            if client.execute(&delete, &[&deleted, &layout.name]).await? != deleted.len() as u64 {
                return Err(lacking_row());
            }
        }
        let rows = format!("{} ({})", to.rows, layout.column_names());
        text.send(client, &rows, lines.iter().map(|[row, _]| row.clone()).collect()).await?;
        parked_text
            .send(client, &to.parked, lines.iter().map(|[_, parked]| parked.clone()).collect())
            .await
    }
}

/// Appends the line that parks a value which does not fit its column, if the user allows that.
#[cold]
pub(super) fn park(
    link: &mut Link,
    layout: &Layout,
    slot: usize,
    rowid: Rowid,
    value: Value<'_>,
    out: &mut CopyText,
) -> Result<(), Fault> {
    require_parking(link, layout, slot, rowid, value)?;
    for field in [&layout.name, &rowid.to_string(), &layout.stored()[slot].name] {
        value::escape(field.as_bytes(), &mut out.bytes);
        out.bytes.push(b'\t');
    }
    out.write(value, Type::Jsonb);
    out.bytes.push(b'\n');
    link.report.parked += 1;
    Ok(())
}

/// Fails with why the value does not fit its column, unless the user has asked to park such values.
pub(super) fn require_parking(
    link: &Link,
    layout: &Layout,
    slot: usize,
    rowid: Rowid,
    value: Value<'_>,
) -> Result<(), Fault> {
    if link.address.on_bad_value == OnBadValue::Park {
        return Ok(());
    }
    let (table, kind) = (layout.source.name(), layout.stored()[slot].kind);
    let column = assumptions::column_name(&layout.source, slot);
    let why =
        assumptions::explain_misfit(value, kind).map(|why| format!(": {why}")).unwrap_or_default();
    let cause = format!(
        "table {table:?}, column {column:?}, rowid {rowid}: {} does not fit {}{why}",
        value::describe(value),
        kind.name()
    );
    Err(Fault::failed(cause).advise(Remedy::ParkValues).at(table, Some(rowid)))
}
