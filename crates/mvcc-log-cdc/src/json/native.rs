//! The project's own events.

use mvcc_log_history::archive::Time;

use super::names::NameCache;
use super::text::{self, Integer};
use super::writer::{EventKind, EventPiece, EventWriter};
use crate::{CdcError, HeaderValues, RowChange, SchemaChange, Table, Transaction};

impl<E: From<CdcError>, F: FnMut(EventPiece<'_>) -> Result<(), E>> EventWriter<F> {
    #[inline]
    pub(super) fn native(
        &mut self,
        transaction: &Transaction<'_>,
        cache: &mut NameCache,
        uses_templates: bool,
    ) -> Result<(), E> {
        let commit_ts = &Integer::new(transaction.commit_ts().0);
        self.opening(transaction, commit_ts)?;
        transaction.for_each_row(|row| self.row(row, cache, uses_templates, commit_ts))?;
        self.closing(transaction, commit_ts)
    }

    /// The events before a transaction's rows.
    #[inline(always)]
    pub(super) fn opening(
        &mut self,
        transaction: &Transaction<'_>,
        commit_ts: &Integer<u64>,
    ) -> Result<(), E> {
        if self.options.begins {
            self.raw(if transaction.is_snapshot() {
                r#"{"op":"begin","snapshot":true,"commit_ts":"#
            } else {
                r#"{"op":"begin","snapshot":false,"commit_ts":"#
            });
            self.commit_fields(transaction, commit_ts)?;
            self.finish(EventKind::Begin)?;
        }
        self.schema_events(transaction, commit_ts)
    }

    /// The events after its rows.
    #[inline(always)]
    pub(super) fn closing(
        &mut self,
        transaction: &Transaction<'_>,
        commit_ts: &Integer<u64>,
    ) -> Result<(), E> {
        if let Some(header) = transaction.header() {
            self.header(header);
            self.end_with(commit_ts, EventKind::Header)?;
        }
        self.raw(r#"{"op":"commit","commit_ts":"#);
        self.commit_fields(transaction, commit_ts)?;
        self.finish(EventKind::Commit)
    }

    /// The rest of a begin or commit event, from the timestamp's value on.
    #[inline(always)]
    fn commit_fields(
        &mut self,
        transaction: &Transaction<'_>,
        commit_ts: &Integer<u64>,
    ) -> Result<(), E> {
        commit_ts.write(&mut self.out);
        self.raw(r#","position":""#);
        self.position(transaction);
        if self.options.times
            && let Some(time) = transaction.time()?
        {
            self.raw(&format!(r#"","time":"{}"#, Time::before(time)));
            if let Some(start) = transaction.made_after()? {
                self.raw(&format!(r#"","made_after":"{}"#, Time::before(start)));
            }
        }
        self.raw(r#"","meta":{"#);
        for (index, (key, value)) in transaction.meta().enumerate() {
            if index > 0 {
                self.raw(",");
            }
            self.string(key)?;
            self.raw(":");
            self.string(value)?;
        }
        self.raw("}}");
        Ok(())
    }

    /// A row's event with the fields of its commit.
    pub(super) fn version(
        &mut self,
        transaction: &Transaction<'_>,
        row: &RowChange<'_>,
        cache: &mut NameCache,
    ) -> Result<(), E> {
        self.row_fields(row, cache)?;
        self.raw(r#","commit_ts":"#);
        self.commit_fields(transaction, &Integer::new(transaction.commit_ts().0))?;
        self.finish(EventKind::Row(row.table().name()))
    }
}

impl<E, F: FnMut(EventPiece<'_>) -> Result<(), E>> EventWriter<F> {
    #[inline(always)]
    pub(super) fn schema_events(
        &mut self,
        transaction: &Transaction<'_>,
        commit_ts: &Integer<u64>,
    ) -> Result<(), E> {
        for change in transaction.schema_changes() {
            self.schema(change)?;
            self.end_with(commit_ts, EventKind::Schema)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn end_with(&mut self, commit_ts: &Integer<u64>, kind: EventKind<'_>) -> Result<(), E> {
        self.raw(r#","commit_ts":"#);
        commit_ts.write(&mut self.out);
        self.raw("}");
        self.finish(kind)
    }

    fn schema(&mut self, change: &SchemaChange) -> Result<(), E> {
        let object = change.object();
        self.raw(r#"{"op":"schema""#);
        let is_alter = change.before().is_some() && change.after().is_some();
        let fields = [
            ("action", Some(change.action())),
            ("type", Some(object.kind().as_str())),
            ("name", Some(object.name())),
            ("sql", change.after().and_then(|new| new.sql())),
            ("old_name", change.before().filter(|_| is_alter).map(|old| old.name())),
            ("old_sql", change.before().and_then(|old| old.sql())),
        ];
        for (name, value) in fields {
            if let Some(value) = value {
                self.raw(&format!(",\"{name}\":"));
                self.string(value)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn row(
        &mut self,
        row: &RowChange<'_>,
        cache: &mut NameCache,
        uses_templates: bool,
        commit_ts: &Integer<u64>,
    ) -> Result<(), E> {
        let template = cache.of(row.table()).template.as_ref().filter(|_| uses_templates);
        match template.and_then(|it| it.write(row, commit_ts, &mut self.out)) {
            Some(()) => self.finish(EventKind::Row(row.table().name())),
            None => self.any_row(row, cache, commit_ts),
        }
    }

    #[inline(never)]
    pub(super) fn any_row(
        &mut self,
        row: &RowChange<'_>,
        cache: &mut NameCache,
        commit_ts: &Integer<u64>,
    ) -> Result<(), E> {
        self.row_fields(row, cache)?;
        self.end_with(commit_ts, EventKind::Row(row.table().name()))
    }

    #[inline(always)]
    fn row_fields(&mut self, row: &RowChange<'_>, cache: &mut NameCache) -> Result<(), E> {
        let table = row.table();
        let field =
            |table: &Table, named, unnamed| if table.columns().is_some() { named } else { unnamed };
        let names = cache.of(table);
        self.raw(r#"{"op":""#);
        self.raw(row.action().as_str());
        self.raw(r#"","table":"#);
        names.table.write(&mut self.out);
        self.raw(r#","rowid":"#);
        self.wide_integer(row.rowid().0);
        if let Some(key) = row.key() {
            self.raw(field(table, r#","key":"#, r#","key_values":"#));
            self.values(names, table.key().iter().copied(), key)?;
        }
        if let Some(key) = row.old_key() {
            self.raw(field(table, r#","old_key":"#, r#","old_key_values":"#));
            self.values(names, table.key().iter().copied(), key)?;
        }
        if let Some(values) = row.values() {
            self.raw(field(table, r#","row":"#, r#","values":"#));
            self.values(names, 0.., values)?;
        }
        if let Some((table, values)) = row.old_table().zip(row.old_values()) {
            self.raw(field(table, r#","old_row":"#, r#","old_values":"#));
            self.values(cache.of(table), 0.., values)?;
        }
        Ok(())
    }

    fn header(&mut self, header: HeaderValues) {
        self.raw(r#"{"op":"header","user_version":"#);
        text::integer(header.user_version, &mut self.out);
        self.raw(r#","application_id":"#);
        text::integer(header.application_id, &mut self.out);
    }
}
