//! Debezium's envelope. It has events for rows, and one that empties a table.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use mvcc_log_format::Value;

use super::names::{NameCache, TableNames};
use super::options::Stamp;
use super::text;
use super::writer::{EventKind, EventPiece, EventWriter};
use crate::resend::Resend;
use crate::{
    CdcError, ErrorKind, KeyValues, RowAction, RowChange, Rowid, SchemaObject, Table, TableId,
    Transaction,
};

/// One event. A row that gets another key gives two.
pub(super) struct Envelope<'r, 'a> {
    pub(super) row: &'r RowChange<'a>,
    pub(super) op: &'static str,
    /// The key that the row had, for an update or a delete.
    old_key: Option<KeyValues<'a>>,
    /// Its number within the transaction, and among those of its table, from 1.
    order: (u64, u64),
}

impl<'a> Envelope<'_, 'a> {
    /// The row's primary key, as of this event. NULL in a key does not tell rows apart, so such a key is none.
    pub(super) fn key(&self) -> Option<KeyValues<'a>> {
        let key = if self.op == "d" { self.old_key.clone() } else { self.row.key() };
        key.filter(|key| {
            self.row.table().columns().is_some() && key.clone().all(|value| value != Value::Null)
        })
    }

    /// Whether it deletes a row whose key the source does not tell.
    pub(super) fn lacks_key(&self) -> bool {
        self.op == "d" && self.old_key.is_none() && !self.row.table().key().is_empty()
    }
}

/// The tables of which a consumer may hold rows.
#[derive(Debug, Default)]
pub(super) struct HeldTables {
    /// Those that it had when the latest schema change or snapshot was encoded, by name.
    known: BTreeMap<String, Arc<Table>>,
    pub(super) is_after_gap: bool,
}

impl HeldTables {
    /// Notes a table that an earlier run has told of.
    pub(super) fn add(&mut self, name: &str) {
        self.known
            .entry(name.to_owned())
            .or_insert_with(|| Table::named(TableId::SCHEMA, name).into());
    }

    /// The tables whose rows a consumer has to forget before this transaction's.
    pub(super) fn stale_at(&mut self, transaction: &Transaction<'_>) -> Vec<Arc<Table>> {
        let changes = transaction.schema_changes();
        let present = transaction.objects().filter_map(SchemaObject::table);
        let present = present.map(|table| (table.name().to_owned(), table.clone()));
        if std::mem::take(&mut self.is_after_gap) {
            let mut all = std::mem::replace(&mut self.known, present.collect());
            all.extend(self.known.clone());
            return all.into_values().collect();
        }
        if !changes.is_empty() || self.known.is_empty() {
            self.known = present.collect();
        }
        transaction.stale_tables().cloned().collect()
    }
}

impl<'a> Transaction<'a> {
    /// The tables whose rows a consumer that gets no schema changes has to forget, as they were before.
    #[doc(hidden)]
    pub fn stale_tables(self) -> impl Iterator<Item = &'a Arc<Table>> {
        let altered = self.schema_changes().iter().filter_map(move |change| {
            let old = change.before().filter(|old| self.keeps(old))?.table()?;
            let goes_on =
                change.after().is_some_and(|new| self.keeps(new) && !self.resends(new.name()));
            (!goes_on).then_some(old)
        });
        // The consumer sees no schema change for a hidden column, but its table may be sent again all the same.
        let told = altered.clone();
        let repeated = self.cursor.resend().into_iter().flat_map(Resend::repeated);
        let repeated =
            repeated.filter(move |table| told.clone().all(|old| old.name() != table.name()));
        altered.chain(repeated.filter_map(move |table| self.cursor.shown(table)))
    }
}

/// How many events a transaction has had, in all and for each table.
#[derive(Default)]
pub(super) struct Counts {
    total: u64,
    by_table: HashMap<String, u64>,
}

impl Counts {
    /// The numbers of the next event, which is of this table.
    pub(super) fn next(&mut self, table: &str) -> (u64, u64) {
        let in_table = self.by_table.entry(table.to_owned()).or_default();
        (self.total, *in_table) = (self.total + 1, *in_table + 1);
        (self.total, *in_table)
    }
}

/// Visits a transaction's row events in their order. Their numbers go on from the events that came `before`.
pub(super) fn for_each_envelope<E: From<CdcError>>(
    transaction: &Transaction<'_>,
    before: &Counts,
    mut visit: impl FnMut(&Envelope<'_, '_>) -> Result<(), E>,
) -> Result<(), E> {
    let (mut total, mut by_table) = (before.total, HashMap::<TableId, u64>::new());
    let mut give = |row: &RowChange<'_>, op| {
        let in_table = by_table
            .entry(row.table().id())
            .or_insert_with(|| before.by_table.get(row.table().name()).copied().unwrap_or(0));
        (total, *in_table) = (total + 1, *in_table + 1);
        let old_key = matches!(op, "u" | "d").then(|| row.old_key().or(row.key())).flatten();
        visit(&Envelope { row, op, old_key, order: (total, *in_table) })
    };
    // Consumers go by the key, so a row under a new key is another row to them, and a key has to be given up
    // before another row takes it. Log order sees to that only where the key is the rowid.
    let leaves_its_key = |row: &RowChange<'_>| match row.action() {
        RowAction::Delete => row.table().rowid_alias().is_none() && row.key().is_some(),
        _ => row.old_key().is_some() && row.key().is_some(),
    };
    if transaction.frame().is_some_and(|frame| frame.tables().iter().any(|used| used.deletes > 0)) {
        transaction
            .for_each_row(|row| if leaves_its_key(row) { give(row, "d") } else { Ok(()) })?;
    }
    transaction.for_each_row(|row| match (row.action(), leaves_its_key(row)) {
        (RowAction::Delete, true) => Ok(()),
        (RowAction::Delete, false) => give(row, "d"),
        (RowAction::Update, false) => give(row, "u"),
        (RowAction::Update | RowAction::Insert, _) => give(row, "c"),
        (RowAction::Read, _) => give(row, "r"),
    })
}

impl<E: From<CdcError>, F: FnMut(EventPiece<'_>) -> Result<(), E>> EventWriter<F> {
    /// Without a stamp, an envelope lacks the database, the time and the transaction, as in older NATS streams.
    pub(super) fn debezium(
        &mut self,
        transaction: &Transaction<'_>,
        (stamp, truncated): (Option<&Stamp>, &[Arc<Table>]),
        cache: &mut NameCache,
    ) -> Result<(), E> {
        self.names_booleans = stamp.is_some();
        // An event says whether it is the last, so it is left open until the next one comes.
        let mut open: Option<Arc<Table>> = None;
        let mut counts = Counts::default();
        for table in truncated {
            if let Some(earlier) = open.replace(table.clone()) {
                self.close_envelope(&earlier, stamp.map(|_| false))?;
            }
            if let Some(stamp) = stamp.filter(|_| self.options.schemas) {
                self.envelope_schema(stamp, table, (None, None), None);
            }
            self.raw(r#"{"before":null,"after":null"#);
            let order = counts.next(table.name());
            self.origin(transaction, (cache.of(table), None), ("t", order), stamp);
        }
        let outcome = for_each_envelope(transaction, &counts, |envelope| {
            if let Some(table) = open.take() {
                self.close_envelope(&table, stamp.map(|_| false))?;
            }
            self.open_envelope(transaction, envelope, stamp, cache)?;
            open = Some(envelope.row.table().clone());
            Ok(())
        });
        let is_last = stamp.map(|_| outcome.is_ok());
        let closed = open.map_or(Ok(()), |table| self.close_envelope(&table, is_last));
        outcome.and(closed)
    }

    pub(super) fn open_envelope(
        &mut self,
        transaction: &Transaction<'_>,
        envelope: &Envelope<'_, '_>,
        stamp: Option<&Stamp>,
        cache: &mut NameCache,
    ) -> Result<(), E> {
        let (row, table) = (envelope.row, envelope.row.table());
        let old = row.old_table().zip(row.old_values()).filter(|_| envelope.op != "c");
        let after = row.values().filter(|_| envelope.op != "d");
        if let Some(stamp) = stamp.filter(|_| self.options.schemas) {
            if table.columns().is_none() {
                let cause = format!("a schema needs the columns of table {:?}", table.name());
                let (path, remedy) = (&transaction.cursor.decoder.path, "give the database file");
                let error = CdcError::new(ErrorKind::NeedsDatabase, path, cause, remedy);
                return Err(error.in_table(table.name()).into());
            }
            let before = (old.clone(), envelope.old_key.clone());
            self.envelope_schema(stamp, table, before, after.clone());
        }
        self.raw(r#"{"before":"#);
        match (old, envelope.old_key.clone()) {
            (Some((table, values)), _) => self.values(cache.of(table), 0.., values)?,
            (None, Some(key)) => self.values(cache.of(table), table.key().iter().copied(), key)?,
            (None, None) => self.raw("null"),
        }
        let names = cache.of(table);
        self.raw(r#","after":"#);
        match after {
            Some(values) => self.values(names, 0.., values)?,
            None => self.raw("null"),
        }
        self.origin(transaction, (names, Some(row.rowid())), (envelope.op, envelope.order), stamp);
        Ok(())
    }

    /// An envelope from its `source` on. A truncate event has the rowid 0, since its schema demands one.
    pub(super) fn origin(
        &mut self,
        transaction: &Transaction<'_>,
        (names, rowid): (&TableNames, Option<Rowid>),
        (op, order): (&str, (u64, u64)),
        stamp: Option<&Stamp>,
    ) {
        self.raw(r#","source":{"connector":"turso","#);
        if let Some(stamp) = stamp {
            self.raw(r#""db":"#);
            text::string(&stamp.db, &mut self.out);
            self.time(stamp);
            self.raw(",");
        }
        self.raw(r#""table":"#);
        names.table.write(&mut self.out);
        self.raw(r#","rowid":"#);
        self.wide_integer(rowid.map_or(0, |rowid| rowid.0));
        self.raw(r#","commit_ts":"#);
        text::integer(transaction.commit_ts().0, &mut self.out);
        self.raw(if transaction.is_snapshot() {
            r#","snapshot":"true""#
        } else {
            r#","snapshot":"false""#
        });
        self.raw(r#","position":""#);
        self.position(transaction);
        self.raw(r#""},"op":""#);
        self.raw(op);
        self.raw("\"");
        if let Some(stamp) = stamp {
            self.time(stamp);
            self.raw(r#","transaction":{"id":""#);
            self.raw(if transaction.is_snapshot() { "snapshot-" } else { "" });
            text::integer(transaction.commit_ts().0, &mut self.out);
            self.raw(r#"","total_order":"#);
            text::integer(order.0, &mut self.out);
            self.raw(r#","data_collection_order":"#);
            text::integer(order.1, &mut self.out);
        }
    }

    /// `is_last` is there if the envelope has a stamp.
    pub(super) fn close_envelope(&mut self, table: &Table, is_last: Option<bool>) -> Result<(), E> {
        if let Some(is_last) = is_last {
            self.raw(if is_last { r#","last":true}"# } else { r#","last":false}"# });
            self.raw(if self.options.schemas { "}" } else { "" });
        }
        self.raw("}");
        self.finish(EventKind::Row(table.name()))
    }

    fn time(&mut self, stamp: &Stamp) {
        if let Some(time) = stamp.ts_ms {
            self.raw(r#","ts_ms":"#);
            text::integer(time, &mut self.out);
        }
    }
}
