//! The database at a position: pages that are read on demand, with the frames up to there laid over them.

mod indexes;
mod lookup;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvcc_log_format::Record;
use mvcc_log_history::Direction;

pub use self::indexes::Collation;
use self::lookup::Lookups;
pub(crate) use self::lookup::digest;
pub use self::lookup::{Comparison, Condition, Term};
use crate::old_rows::OldRows;
use crate::selected::{refuse_column, select};
use crate::{
    CdcError, ChangeStream, ErrorKind, Notice, Position, Rowid, SchemaObject, Source, Start, Step,
    StreamOptions, Table, TableFilter, TableId, Value,
};

/// Which of a source's states is meant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moment {
    /// After the last commit.
    #[default]
    Latest,
    /// After the commit that gave this position.
    After(Position),
    /// Just before the commit that gave this position.
    Before(Position),
}

/// A database's tables as they were after one commit. Of an archive, only the pages that are read are fetched.
pub struct State {
    path: PathBuf,
    position: Position,
    objects: Vec<SchemaObject>,
    rows: Box<OldRows>,
    lookups: HashMap<TableId, Lookups>,
    notices: Vec<Notice>,
    is_encrypted: bool,
    as_stored: bool,
}

/// A row of a [`State`]. It can be filled again and again.
#[derive(Debug, Default)]
pub struct StateRow {
    rowid: i64,
    /// With the values that SELECT returns.
    record: Vec<u8>,
    stored: Vec<u8>,
    stored_count: usize,
}

impl StateRow {
    /// Its rowid.
    pub fn rowid(&self) -> Rowid {
        Rowid(self.rowid)
    }

    /// Its record as the files hold it.
    pub(crate) fn as_stored(&self, table: &Table) -> &[u8] {
        if table.has_stored_forms { &self.stored } else { &self.record }
    }

    fn value<'a>(&'a self, table: &'a Table, slot: usize) -> Value<'a> {
        let values = table.read_record(self.rowid(), &self.record);
        values.ok().and_then(|mut values| values.nth(slot)).unwrap_or(Value::Null)
    }
}

impl State {
    /// Reads the frames up to `moment`. Of `options`, the key, the limits, `as_stored`, `snapshot_in_place` and the
    /// stop flag count.
    pub fn open(
        source: &Source,
        moment: Moment,
        options: &StreamOptions,
    ) -> Result<Self, CdcError> {
        let path = source.path();
        if !source.has_snapshot() {
            let (cause, remedy) = ("a log by itself has no tables", "give the database file");
            return Err(CdcError::unsupported(path, cause, remedy));
        }
        let reading = StreamOptions { filter: TableFilter::nothing(), ..options.for_reading() };
        let start = match moment {
            Moment::Latest => Start::Now,
            Moment::After(position) => Start::After(position),
            Moment::Before(position) => start_before(source, position, &reading)?,
        };
        let until = if let Start::After(position) = start { Some(position) } else { None };
        let (before_images, keeps_state) = (true, true);
        let reading = StreamOptions {
            start,
            until,
            before_images,
            keeps_state,
            snapshot_in_place: options.snapshot_in_place,
            ..reading
        };
        let (mut stream, mut notices) = (ChangeStream::open(source, reading)?, Vec::new());
        while let Some(step) = stream.next_step()? {
            if let Step::Notice(notice @ (Notice::Source(_) | Notice::KeyUnused)) = step {
                notices.push(notice);
            }
        }
        let (is_encrypted, cursor) =
            (stream.cipher().is_some() || source.is_sealed(), &mut stream.cursor);
        let rows = cursor.old_rows.take().filter(|_| !options.stopped());
        let mut rows = rows.ok_or_else(|| interrupted(path))?;
        let catalog = &cursor.decoder.catalog;
        rows.renumber_if_stale(catalog);
        Ok(Self {
            path: path.to_owned(),
            position: cursor.position,
            objects: catalog.user_objects().cloned().collect(),
            rows,
            lookups: HashMap::new(),
            notices,
            is_encrypted,
            as_stored: options.as_stored,
        })
    }

    /// The source, for messages.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The position of its last commit.
    pub fn position(&self) -> Position {
        self.position
    }

    /// The user's tables, indexes, views and triggers.
    pub fn objects(&self) -> &[SchemaObject] {
        &self.objects
    }

    /// What there is to tell a person about the source.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Whether its rows have to stay out of temporary files.
    pub fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    /// Fills `row` with the one that has this rowid; `false` if there is none.
    pub fn find(
        &mut self,
        table: &Table,
        rowid: Rowid,
        row: &mut StateRow,
    ) -> Result<bool, CdcError> {
        let place = |error: CdcError| error.in_table(table.name()).in_row(rowid);
        if !self.rows.read(table, rowid, &self.path, &mut row.record).map_err(place)? {
            return Ok(false);
        }
        if table.has_stored_forms {
            std::mem::swap(&mut row.record, &mut row.stored);
        }
        let bytes = if table.has_stored_forms { &row.stored } else { &row.record };
        let record = Record::parse(bytes).ok().filter(|it| it.len() <= table.known_columns().len());
        let count = record.map(|record| record.len()).ok_or_else(|| {
            let cause = format!("row {rowid} of table {:?} does not fit its columns", table.name());
            let remedy = "restore the database from a backup";
            place(CdcError::new(ErrorKind::Corrupt, &self.path, cause, remedy))
        })?;
        if let (true, Ok(stored)) = (table.has_stored_forms, Record::parse(&row.stored)) {
            select(table, 0.., stored, &mut row.record);
        }
        (row.rowid, row.stored_count) = (rowid.0, count);
        Ok(true)
    }

    /// Fills `row` with the first one from `from` up to `last`; `false` if there is none.
    pub fn seek(
        &mut self,
        table: &Table,
        [mut from, last]: [Rowid; 2],
        direction: Direction,
        row: &mut StateRow,
    ) -> Result<bool, CdcError> {
        loop {
            if direction.is_before(last, from) {
                return Ok(false);
            }
            // Rowids are mostly consecutive.
            if self.find(table, from, row)? {
                return Ok(true);
            }
            let Some(after) = direction.step(from).filter(|_| from != last) else {
                return Ok(false);
            };
            let in_pages = match self.rows.in_pages(table, &self.path)? {
                Some(pages) => pages.finder.nearest(pages.root, after, direction)?,
                None => None,
            };
            from = match (in_pages, self.rows.nearest_in_frames(table, after, direction)?) {
                (Some(one), Some(other)) if direction.is_before(other, one) => other,
                (Some(next), _) | (None, Some(next)) => next,
                (None, None) => return Ok(false),
            };
        }
    }

    /// Visits all rows of a table by rowid.
    pub(crate) fn for_each_row<E: From<CdcError>>(
        &mut self,
        table: &Table,
        mut visit: impl FnMut(&StateRow) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut row, mut next) = (StateRow::default(), Some(Rowid(i64::MIN)));
        while let Some(from) = next
            && self.seek(table, [from, Rowid(i64::MAX)], Direction::Up, &mut row)?
        {
            visit(&row)?;
            next = Direction::Up.step(row.rowid());
        }
        Ok(())
    }

    /// The value of one of a row's stored columns, as in events. It is an error if only the engine can work it out.
    pub fn value<'a>(
        &self,
        table: &'a Arc<Table>,
        row: &'a StateRow,
        slot: usize,
    ) -> Result<Value<'a>, CdcError> {
        if let Some(column) = table.known_columns().get(slot).filter(|_| !self.as_stored) {
            refuse_column(&self.path, table, column, slot < row.stored_count)?;
        }
        Ok(row.value(table, slot))
    }
}

/// The error for a reading that the stop flag has cut short.
pub(crate) fn interrupted(path: &Path) -> CdcError {
    CdcError::new(ErrorKind::Busy, path, "reading it was interrupted", "try again")
}

/// The start right before the commit that gave `position`. It reads the source twice, so that cannot be a pipe.
pub(crate) fn start_before(
    source: &Source,
    position: Position,
    reading: &StreamOptions,
) -> Result<Start, CdcError> {
    let no_commit = || {
        let cause = "the position is not that of a commit here";
        CdcError::unsupported(source.path(), cause, "give the position of a commit event")
    };
    let log = position.log().ok_or_else(no_commit)?;
    let mut start = match position.boundary().filter(|_| source.has_snapshot()) {
        Some(boundary) => Start::After(Position::at_base(boundary, Some(log.salt))),
        None => Start::Log,
    };
    // The commit's own position gives the plainest error if the source does not have it.
    if let Err(error) = ChangeStream::open(source, reading.clone().starting(Start::After(position)))
    {
        if error.kind() != ErrorKind::Gap {
            return Err(error);
        }
        let cause = format!("it no longer has that commit: {}", error.cause());
        return Err(CdcError::new(
            ErrorKind::Gap,
            source.path(),
            cause,
            "give an archive that has it",
        ));
    }
    let up_to = StreamOptions { start, until: Some(position), ..reading.clone() };
    let mut stream = ChangeStream::open(source, up_to)?;
    while let Some(step) = stream.next_step()? {
        let Step::Transaction(commit) = step else { continue };
        if commit.position().log() == position.log() {
            return Ok(start);
        }
        start = Start::After(commit.position());
    }
    Err(no_commit())
}
