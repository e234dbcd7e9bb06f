//! Rows that change for a consumer although no frame has them.
//!
//! ALTER COLUMN leaves a table's records alone, but another default or type makes other values of them. And a table
//! that is renamed into the filter has rows that the consumer never got. Those rows are read from the database at that
//! position, and are added to the transaction.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use mvcc_log_format::{OpBody, Record};
use mvcc_log_history::lock;
use mvcc_log_reader::Transaction as Frame;

use crate::decoder::Decoder;
use crate::row::{OldRow, is_same};
use crate::selected::decoding;
use crate::{
    CdcError, Column, ErrorKind, Moment, Position, RowAction, RowChange, SchemaChange, Source,
    State, StreamOptions, Table, Value,
};

/// The rows to add to one transaction.
pub(crate) struct Resend {
    state: Mutex<State>,
    tables: Vec<Resent>,
    has_old_rows: bool,
}

struct Resent {
    old: Arc<Table>,
    new: Arc<Table>,
    /// Whether all its rows come as inserts, in place of the frame's. Otherwise those that read differently are updates.
    is_whole: bool,
}

/// Whether every record gives the same value under a column's old and new definition.
fn gives_same_values(old: &Column, new: &Column) -> bool {
    let reading =
        |it: &Column| (it.is_real, it.decoded_as, it.array_dimensions(), it.has_raw_default);
    let is_plain = |it: &Column| it.is_selected_as_stored();
    (reading(old) == reading(new) || (is_plain(old) && is_plain(new) && old.is_real == new.is_real))
        && is_same(old.value_in_older_rows(), new.value_in_older_rows())
}

impl Resend {
    /// `None` unless the decoder's frame, which leads to `position`, changes such rows.
    pub(crate) fn of(
        source: &Source,
        decoder: &Decoder,
        position: Position,
        options: &StreamOptions,
    ) -> Result<Option<Self>, CdcError> {
        let resent = |change: &SchemaChange| {
            let (before, after) =
                (change.before()?, change.after().filter(|it| decoder.keeps(it))?);
            let (old, new) = (before.table()?.clone(), after.table()?.clone());
            let (olds, news) = (old.columns()?, new.columns()?);
            if !decoder.keeps(before) {
                return (!options.restarts).then_some(Resent { old, new, is_whole: true });
            }
            // DROP COLUMN has every row in its frame.
            let pairs = || olds.iter().zip(news).filter(|_| olds.len() <= news.len());
            let is_reshaped = old.name() != new.name()
                || pairs().any(|(old, new)| old.name() != new.name())
                || news.iter().skip(olds.len()).any(|it| it.value_in_older_rows() != Value::Null);
            let is_whole = is_reshaped && options.resends_altered_tables;
            let is_due = is_whole || !pairs().all(|(old, new)| gives_same_values(old, new));
            is_due.then_some(Resent { old, new, is_whole })
        };
        let tables = Vec::from_iter(decoder.schema_changes.iter().filter_map(resent));
        let Some(first) = tables.first() else { return Ok(None) };
        let state = State::open(source, Moment::After(position), options).map_err(|error| {
            let (name, cause) = (first.new.name(), error.cause());
            let cause =
                format!("table {name:?} was altered, and its rows of that time are gone: {cause}");
            if error.kind() == ErrorKind::Gap { CdcError::gap(error.path(), cause) } else { error }
        })?;
        Ok(Some(Self { state: Mutex::new(state), tables, has_old_rows: options.before_images }))
    }

    /// Whether all rows of the table with this name are sent.
    pub(crate) fn has_all_of(&self, table: &str) -> bool {
        self.tables.iter().any(|it| it.is_whole && it.new.name() == table)
    }

    /// The tables that keep their name and are sent whole.
    pub(crate) fn repeated(&self) -> impl Iterator<Item = &Arc<Table>> {
        let whole = self.tables.iter().filter(|it| it.is_whole && it.old.name() == it.new.name());
        whole.map(|it| &it.new)
    }

    /// Visits the rows as they are stored.
    pub(crate) fn for_each_row<E: From<CdcError>>(
        &self,
        frame: Frame<'_>,
        visit: &mut dyn FnMut(&RowChange<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut state = lock(&self.state);
        for Resent { old, new: table, is_whole } in &self.tables {
            let path = state.path().to_owned();
            let lost = || CdcError::gap(&path, format!("table {:?} cannot be read", table.name()));
            let mut named = state.objects().iter().filter_map(|it| it.table());
            let in_state = named.find(|it| it.name() == table.name()).ok_or_else(lost)?.clone();
            let (mut in_frame, mut ops) = (HashSet::new(), frame.ops());
            while !is_whole && let Some(op) = ops.next_op().map_err(CdcError::reading(&path))? {
                if let OpBody::UpsertRow { rowid, .. } = op.body {
                    in_frame.extend((op.table == table.id()).then_some(rowid));
                }
            }
            state.for_each_row(&in_state, |found| {
                let rowid = found.rowid();
                let record = Record::parse_again(found.as_stored(&in_state)).map_err(|_| lost())?;
                let row = RowChange::new(RowAction::Insert, table, rowid, record);
                let before = OldRow { table: old, record };
                let update = RowChange { action: RowAction::Update, old: Some(&before), ..row };
                if *is_whole {
                    visit(&row)
                } else if !in_frame.contains(&rowid) && decoding(changes_a_value)(&update) {
                    visit(&RowChange { old: update.old.filter(|_| self.has_old_rows), ..update })
                } else {
                    Ok(())
                }
            })?;
        }
        Ok(())
    }
}

fn changes_a_value(update: &RowChange<'_>) -> bool {
    update.value_pairs().any(|(old, new)| !is_same(old, new))
}
