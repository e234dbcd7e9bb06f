//! Debezium's envelope, without its schema part. It has row events only.

use super::names::NameCache;
use super::writer::EventWriter;
use super::{EventKind, EventPiece, text};
use crate::{CdcError, KeyValues, RowAction, RowChange, Transaction};

impl<E: From<CdcError>, F: FnMut(EventPiece<'_>) -> Result<(), E>> EventWriter<'_, F> {
    pub(super) fn debezium(
        &mut self,
        transaction: &Transaction<'_>,
        cache: &mut NameCache,
    ) -> Result<(), E> {
        // Consumers go by the key, so a row under a new key is another row to them, and a key has to be given up
        // before another row takes it. Log order sees to that only where the key is the rowid.
        let leaves_its_key = |row: &RowChange<'_>| match row.action() {
            RowAction::Delete => row.table().rowid_alias().is_none() && row.key().is_some(),
            _ => row.old_key().is_some() && row.key().is_some(),
        };
        if transaction
            .frame()
            .is_some_and(|frame| frame.tables().iter().any(|used| used.deletes > 0))
        {
            transaction.for_each_row(|row| match leaves_its_key(row) {
                true => self.envelope(transaction, row, cache, "d", row.old_key().or(row.key())),
                false => Ok(()),
            })?;
        }
        transaction.for_each_row(|row| match (row.action(), leaves_its_key(row)) {
            (RowAction::Delete, true) => Ok(()),
            (RowAction::Delete, false) => self.envelope(transaction, row, cache, "d", row.key()),
            (RowAction::Update, false) => {
                self.envelope(transaction, row, cache, "u", row.old_key().or(row.key()))
            }
            (RowAction::Update | RowAction::Insert, _) => {
                self.envelope(transaction, row, cache, "c", None)
            }
            (RowAction::Read, _) => self.envelope(transaction, row, cache, "r", None),
        })
    }

    fn envelope(
        &mut self,
        transaction: &Transaction<'_>,
        row: &RowChange<'_>,
        cache: &mut NameCache,
        op: &str,
        before: Option<KeyValues<'_>>,
    ) -> Result<(), E> {
        let table = row.table();
        self.raw(r#"{"before":"#);
        match (row.old.filter(|_| op != "c").zip(row.old_values()), before) {
            (Some((old, values)), _) => self.values(cache.of(old.table), 0.., values)?,
            (None, Some(key)) => self.values(cache.of(table), table.key().iter().copied(), key)?,
            (None, None) => self.raw("null"),
        }
        let names = cache.of(table);
        self.raw(r#","after":"#);
        match row.values().filter(|_| op != "d") {
            Some(values) => self.values(names, 0.., values)?,
            None => self.raw("null"),
        }
        self.raw(r#","source":{"connector":"turso","table":"#);
        names.table.write(self.out);
        self.raw(r#","rowid":"#);
        self.wide_integer(row.rowid().0);
        self.raw(r#","commit_ts":"#);
        text::integer(transaction.commit_ts().0, self.out);
        self.raw(if transaction.is_snapshot() {
            r#","snapshot":"true""#
        } else {
            r#","snapshot":"false""#
        });
        self.raw(r#","position":""#);
        transaction.cursor.position.write(self.out);
        self.raw(r#""},"op":""#);
        self.raw(op);
        self.raw("\"}");
        self.finish(EventKind::Row(table.name()))
    }
}
