//! The source's contents at one position. It shares no code with the targets' writing, so that it can show their faults.

use std::collections::HashMap;

use mvcc_log_cdc::{
    ChangeStream, Column, HeaderValues, Notice, OnGap, Position, RowChange, Rowid, SchemaChange,
    SchemaObject, Source, Start, Step, StreamOptions, Table, TableFilter, Transaction,
};
use mvcc_log_format::Record;
use rusqlite::Connection;

use super::{Difference, RowDifferences};
use crate::error::Fault;
use crate::merge::{self, HeldRows, Verdict};
use crate::{Remedy, TargetState};

/// A target whose tables can be read back.
pub(crate) trait Comparable {
    /// Fixes the state that [`compare`](Self::compare) will see, whatever a replicator does meanwhile.
    fn freeze(&mut self) -> Result<Option<TargetState>, Fault>;

    fn compare(&mut self, expected: &Expected) -> Result<Vec<Difference>, Fault>;
}

/// Rows as records, by table and rowid, in a scratch database.
pub(crate) struct Expected {
    store: Connection,
    /// Each table's key in the store, by name.
    keys: HashMap<String, i64>,
    next_key: i64,
    pub(crate) filter: TableFilter,
    /// The objects that the filter keeps.
    pub(crate) objects: Vec<SchemaObject>,
    header: HeaderValues,
    /// A notice for each column whose type changed in place. Its older rows are kept as they read before that.
    pub(crate) retyped: Vec<Notice>,
}

impl Expected {
    /// Folds the source up to `position`. `options.filter` says what is wanted in the end.
    pub(crate) fn at(
        source: &Source,
        position: Position,
        options: &StreamOptions,
    ) -> Result<Self, Fault> {
        let start = if source.has_snapshot() { Start::LatestSnapshot } else { Start::Log };
        let mut options = options.clone().starting(start);
        (options.follow, options.until, options.on_gap) = (false, Some(position), OnGap::Fail);
        let filter = options.filter.clone();
        if let Some(expected) = Self::fold(source, options.clone(), &filter)? {
            return Ok(expected);
        }
        options.filter = TableFilter::default();
        Self::fold(source, options, &filter)?.ok_or_else(|| {
            Fault::failed("the log alters a table that it did not create")
                .advise(Remedy::GiveDatabase)
        })
    }

    /// `None` if a table is renamed into the filter, since the stream has not given its earlier rows.
    fn fold(
        source: &Source,
        options: StreamOptions,
        filter: &TableFilter,
    ) -> Result<Option<Self>, Fault> {
        // An empty name is a temporary file, where decrypted data must not go.
        let name = if options.reader.key.is_some() || source.is_sealed() { ":memory:" } else { "" };
        let stop = options.stop.clone();
        let mut stream = ChangeStream::open(source, options)?;
        let store = Connection::open(name).map_err(scratch)?;
        let setup =
            "PRAGMA journal_mode = OFF; CREATE TABLE rows(key, id, record, UNIQUE(key, id)); BEGIN";
        store.execute_batch(setup).map_err(scratch)?;
        let mut expected = Self {
            store,
            keys: HashMap::new(),
            next_key: 0,
            filter: filter.clone(),
            objects: Vec::new(),
            header: HeaderValues::default(),
            retyped: Vec::new(),
        };
        let mut record = Vec::new();
        while let Some(step) = stream.next_step()? {
            if let Step::Notice(notice @ Notice::TypeChangedInPlace { .. }) = &step {
                expected.retyped.push(notice.clone());
            }
            let Step::Transaction(transaction) = step else { continue };
            if !transaction.schema_changes().is_empty() && !expected.change_schema(&transaction) {
                return Ok(None);
            }
            transaction.for_each_row(|row| expected.change_row(row, &mut record))?;
            expected.header = transaction.header().unwrap_or(expected.header);
        }
        if stop.load(std::sync::atomic::Ordering::Relaxed) {
            return Err(Fault::failed("interrupted before the comparison"));
        }
        Ok(Some(expected))
    }

    /// Follows created, renamed and dropped tables. `false` if an altered table is not in the store.
    fn change_schema(&mut self, transaction: &Transaction<'_>) -> bool {
        let tables = || {
            transaction.schema_changes().iter().filter(|change| change.object().table().is_some())
        };
        let taken: Vec<_> = tables()
            .map(|change| change.before().and_then(|old| self.keys.remove(old.name())))
            .collect();
        for (change, key) in tables().zip(taken) {
            let key = match (change, key) {
                (SchemaChange::Drop(_), _) => continue,
                (SchemaChange::Alter { .. }, None) => return false,
                (SchemaChange::Alter { .. }, Some(key)) => key,
                (SchemaChange::Create(_), _) => self.next_key,
            };
            self.next_key += 1;
            self.keys.insert(change.object().name().to_owned(), key);
        }
        self.objects = transaction
            .objects()
            .filter(|object| self.filter.keeps(object.table_name()))
            .cloned()
            .collect();
        true
    }

    fn change_row(&self, row: &RowChange<'_>, record: &mut Vec<u8>) -> Result<(), Fault> {
        let Some(&key) = self.keys.get(row.table().name()) else {
            let table = row.table().name();
            let cause = format!("the log has rows of table {table:?}, which it did not create");
            return Err(Fault::failed(cause).at(table, None).advise(Remedy::GiveDatabase));
        };
        record.clear();
        let (rowid, prepare) =
            (row.rowid().0, |sql| self.store.prepare_cached(sql).map_err(scratch));
        let changed = match row.values() {
            Some(values) => prepare("INSERT OR REPLACE INTO rows VALUES(?, ?, ?)")?.execute((
                key,
                rowid,
                Record::encode(values, record).as_bytes(),
            )),
            None => prepare("DELETE FROM rows WHERE key = ? AND id = ?")?.execute((key, rowid)),
        };
        changed.map(drop).map_err(scratch)
    }

    /// How a replica's header values differ from the source's.
    pub(crate) fn compare_header(&self, held: HeaderValues) -> impl Iterator<Item = Difference> {
        let fields = [
            ("user_version", self.header.user_version, held.user_version),
            ("application_id", self.header.application_id, held.application_id),
        ];
        let differing = fields.into_iter().filter(|(_, source, replica)| source != replica);
        differing.map(|(field, source, replica)| Difference::Header { field, source, replica })
    }

    /// How a replica's rows differ from the source's; `None` if they do not.
    pub(crate) fn compare_rows(
        &self,
        table: &Table,
        mut held: impl HeldRows,
    ) -> Result<Option<Difference>, Fault> {
        let [mut missing, mut extra, mut changed]: [RowDifferences; 3] = Default::default();
        let mut note = |verdict, rowid| {
            match verdict {
                Verdict::Same => {}
                Verdict::Missing => missing.add(rowid),
                Verdict::Extra => extra.add(rowid),
                Verdict::Changed => changed.add(rowid),
            }
            Ok(())
        };
        let mut select = self
            .store
            .prepare("SELECT id, record FROM rows WHERE key = ? ORDER BY id")
            .map_err(scratch)?;
        let mut rows = select.query([self.keys.get(table.name())]).map_err(scratch)?;
        while let Some(row) = rows.next().map_err(scratch)? {
            let bytes = row.get_ref(1).map_err(scratch)?.as_blob().map_err(scratch)?;
            let record = Record::parse(bytes).map_err(scratch)?;
            let added =
                table.columns().and_then(|columns| columns.get(record.len()..)).unwrap_or_default();
            let values = record.values().chain(added.iter().map(Column::value_in_older_rows));
            let rowid = Rowid(row.get(0).map_err(scratch)?);
            merge::compare_up_to(&mut held, rowid, values, &mut note)?;
        }
        merge::compare_rest(&mut held, note)?;
        let (table, count) = (table.name().to_owned(), missing.count + extra.count + changed.count);
        Ok((count > 0).then_some(Difference::Rows { table, missing, extra, changed }))
    }
}

fn scratch(error: impl std::error::Error + Send + Sync + 'static) -> Fault {
    Fault::failed(format_args!("cannot keep the source's rows in a scratch database: {error}"))
        .advise("set TMPDIR to a folder with room")
        .caused_by(error)
}
