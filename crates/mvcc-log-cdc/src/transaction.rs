use std::sync::Arc;
use std::time::SystemTime;

use mvcc_log_format::{CommitTs, Op, OpBody, TableId};
use mvcc_log_history::lock;
use mvcc_log_reader as reader;

use crate::cursor::Cursor;
use crate::frame_rows::{self, PlanFinder};
use crate::index_keys::IndexKeys;
use crate::snapshot::{Scrutiny, Snapshot};
use crate::{
    CdcError, HeaderValues, HiddenColumns, Position, RowAction, RowChange, SchemaChange,
    SchemaObject, Table,
};

type Visitor<'v, E> = &'v mut dyn FnMut(&RowChange<'_>) -> Result<(), E>;

/// One source transaction, or a snapshot: schema changes, then rows, then the header.
#[derive(Clone, Copy)]
pub struct Transaction<'a> {
    // Two words, so that it is passed in registers.
    pub(crate) cursor: &'a Cursor,
    pub(crate) snapshot: Option<&'a Snapshot>,
}

impl<'a> Transaction<'a> {
    /// Whether this is the whole database, and so replaces all that came before.
    #[inline]
    pub fn is_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// The commit timestamp; for a snapshot, the highest that it covers.
    #[inline]
    pub fn commit_ts(&self) -> CommitTs {
        self.frame().map_or(self.cursor.position.commit_ts(), |frame| frame.commit_ts())
    }

    /// The position after this transaction.
    #[inline]
    pub fn position(&self) -> Position {
        self.cursor.position
    }

    /// When a backup saw the commit, which is no earlier than it was made. Only an archive tells, and not in format 1.
    pub fn time(&self) -> Result<Option<SystemTime>, CdcError> {
        Ok(self.commit_time()?.map(|time| time.seen_at))
    }

    /// For a commit that was made while no backup ran, the start of the span that ends at its [`time`](Self::time).
    /// That is 1970 if it was made before the archive's first backup.
    pub fn made_after(&self) -> Result<Option<SystemTime>, CdcError> {
        Ok(self.commit_time()?.and_then(|time| time.unwatched_since))
    }

    fn commit_time(&self) -> Result<Option<mvcc_log_history::archive::CommitTime>, CdcError> {
        let Some(times) = self.cursor.times.as_ref().filter(|_| !self.is_snapshot()) else {
            return Ok(None);
        };
        lock(times).of(&self.cursor.position)
    }

    /// The committing connection's metadata, and that from the [`meta_table`](crate::StreamOptions::meta_table), which
    /// outranks it.
    #[inline]
    pub fn meta(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let written = &self.cursor.meta;
        let logged = self.frame().into_iter().flat_map(|frame| frame.meta());
        let logged = logged.filter(move |(key, _)| !written.iter().any(|(taken, _)| taken == key));
        logged.chain(written.iter().map(|(key, value)| (key.as_str(), value.as_str())))
    }

    /// The net changes to the user's objects: drops, then alters, then creates.
    #[inline]
    pub fn schema_changes(&self) -> &'a [SchemaChange] {
        self.cursor
            .hiding
            .as_ref()
            .map_or(&self.cursor.decoder.schema_changes, |hiding| &hiding.changes)
    }

    /// The user's objects after this transaction that the filter keeps, as far as the source tells them.
    pub fn objects(&self) -> impl Iterator<Item = &'a SchemaObject> + use<'a> {
        let Cursor { decoder, hiding, .. } = self.cursor;
        decoder.kept_objects().filter_map(move |object| {
            hiding.as_ref().map_or(Some(object), |hiding| hiding.object(object))
        })
    }

    /// What to store beside the position, so that a later stream can go on [hiding](crate::ColumnFilter::resuming) the
    /// same columns. It is there only where it may have changed.
    #[inline]
    pub fn hidden_columns(&self) -> Option<HiddenColumns> {
        let hiding = self.cursor.hiding.as_ref()?;
        (hiding.has_news || self.is_snapshot()).then(|| hiding.to_remember().clone())
    }

    /// The text to put after its position, so that it is a [`TaggedPosition`](crate::TaggedPosition).
    pub fn position_tag(&self) -> &'a str {
        self.cursor.position_tag()
    }

    /// Whether a column is hidden now in rows that the consumer has had with it. A consumer
    /// that keeps tables gets rid of them with a [`restart`](crate::ChangeStream::restart).
    #[inline]
    pub fn hides_late(&self) -> bool {
        self.cursor.hiding.as_ref().is_some_and(|hiding| hiding.is_late)
    }

    /// Whether the filter keeps an object. A rename across the filter is an alter with only one side kept.
    pub fn keeps(&self, object: &SchemaObject) -> bool {
        self.cursor.decoder.keeps(object)
    }

    /// The header's values if the transaction sets the header, or if a snapshot's are not zero.
    #[inline]
    pub fn header(&self) -> Option<HeaderValues> {
        if let Some(snapshot) = self.snapshot {
            return Some(HeaderValues::of(&snapshot.header))
                .filter(|&header| header != HeaderValues::default());
        }
        Some(HeaderValues::of(self.frame()?.database_header()?.as_bytes()))
    }

    /// Visits the changed rows in log order, or a snapshot's by table and rowid. It can be called more than once.
    /// After a frame's own rows come those that its schema changes give other values, or bring into the filter.
    ///
    /// A frame is verified before it is lent. A snapshot's pages are checked as they are read, so that can fail midway.
    #[inline]
    pub fn for_each_row<E: From<CdcError>>(
        &self,
        visit: impl FnMut(&RowChange<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.cursor.decoder.catalog.has_stored_forms
            | self.cursor.refines_rows()
            | self.cursor.resend().is_some()
        {
            return self.for_each_refined_row(&mut { visit });
        }
        self.for_each_stored_row(visit)
    }

    /// A row gets its old row, then its values as SELECT returns them, and last loses what is hidden.
    #[inline(never)]
    fn for_each_refined_row<E: From<CdcError>>(self, visit: Visitor<'_, E>) -> Result<(), E> {
        let Cursor { decoder, hiding, .. } = self.cursor;
        let visit: Visitor<'_, E> = match hiding {
            Some(hiding) => &mut hiding.masking(&decoder.path, visit),
            None => visit,
        };
        let visit: Visitor<'_, E> = match decoder.catalog.has_stored_forms {
            true => &mut self.selecting(visit)?,
            false => visit,
        };
        let resend = self.cursor.resend().zip(self.frame());
        let logged = |row: &RowChange<'_>| match resend {
            Some((resend, _)) if resend.has_all_of(row.table().name()) => Ok(()),
            _ => visit(row),
        };
        self.for_each_row_as_stored(logged)?;
        resend.map_or(Ok(()), |(resend, frame)| resend.for_each_row(frame, visit))
    }

    /// Whether it gives all rows of the table with this name as inserts, since the table was altered.
    pub fn resends(&self, table: &str) -> bool {
        self.cursor.resend().is_some_and(|resend| resend.has_all_of(table))
    }

    /// Visits the rows with their old rows, both as the files hold them.
    #[inline]
    pub(crate) fn for_each_row_as_stored<E: From<CdcError>>(
        &self,
        visit: impl FnMut(&RowChange<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        match self.cursor.old_rows.as_ref().filter(|_| !self.is_snapshot()) {
            Some(old_rows) => {
                self.for_each_stored_row(old_rows.adding(&self.cursor.decoder, visit))
            }
            None => self.for_each_stored_row(visit),
        }
    }

    #[inline]
    fn for_each_stored_row<E: From<CdcError>>(
        &self,
        mut visit: impl FnMut(&RowChange<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Cursor { decoder, old_rows, .. } = self.cursor;
        match self.snapshot {
            None => self.frame().map_or(Ok(()), |frame| {
                frame_rows::for_each_row(frame, decoder, old_rows.is_some(), visit)
            }),
            Some(snapshot) => {
                snapshot.for_each_row(&decoder.schema_changes, Scrutiny::Reading, &mut visit)
            }
        }
    }

    /// The frame under this transaction; a snapshot has none.
    #[inline]
    pub fn frame(&self) -> Option<reader::Transaction<'a>> {
        self.cursor.reader.current().filter(|_| self.snapshot.is_none())
    }

    /// The table that one of the frame's row ops addresses, reserved and filtered ones included.
    pub fn table(&self, id: TableId) -> Option<&'a Arc<Table>> {
        let plans = &self.cursor.decoder.plans;
        plans[plans.binary_search_by_key(&id, |plan| plan.id).ok()?].named.as_ref()
    }

    /// The table that a row op addresses, as the consumer sees it; `None` if its rows give no events.
    #[inline]
    pub fn wanted_table(&self, id: TableId) -> Option<&'a Arc<Table>> {
        let (table, _) = PlanFinder::new(&self.cursor.decoder.plans).wanted(id)?;
        self.cursor.shown(table)
    }

    /// Every `sqlite_schema` row that the frame's ids and schema rowids build on; `None` for a log by itself.
    /// It is another `Arc` whenever a checkpoint has given them new meanings.
    pub fn base_schema(&self) -> Option<&'a Arc<[SchemaObject]>> {
        self.cursor.decoder.base_schema()
    }

    /// Visits every op of the frame. An op on a wanted user table comes with its meaning, as an insert or a delete.
    /// Like the op, that has the stored forms of custom types and arrays.
    pub fn for_each_op<E: From<CdcError>>(
        &self,
        mut visit: impl FnMut(&Op<'_>, Option<&RowChange<'_>>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(frame) = self.frame() else { return Ok(()) };
        let decoder = &self.cursor.decoder;
        let failed = CdcError::reading(&decoder.path);
        let mut plans = PlanFinder::new(&decoder.plans);
        let mut index_keys = IndexKeys::new(frame, &decoder.plans, decoder.key_memory);
        let mut ops = frame.ops();
        while let Some(op) = ops.next_op().map_err(&failed)? {
            let row = match (op.body, plans.wanted(op.table)) {
                (OpBody::UpsertRow { rowid, record }, Some((table, _))) => {
                    Some(RowChange::new(RowAction::Insert, table, rowid, record))
                }
                (OpBody::DeleteRow { rowid }, Some((table, source))) => {
                    let bytes = frame_rows::logged_key(&op, rowid, source, &mut index_keys)
                        .map_err(&failed)?;
                    let former_key = frame_rows::checked_key(bytes, table, source);
                    let action = RowAction::Delete;
                    Some(RowChange { action, table, rowid, record: None, former_key, old: None })
                }
                _ => None,
            };
            visit(&op, row.as_ref())?;
        }
        Ok(())
    }
}
