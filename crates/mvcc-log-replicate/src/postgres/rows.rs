//! Collects the net effect of many transactions on each table, and sends it as one DELETE and one COPY.

use std::collections::HashMap;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::SinkExt;
use mvcc_log_cdc::{RowChange, Rowid, Table, Value};
use tokio_postgres::Client;

use super::OnBadValue;
use super::layout::{Layout, Type, quoted};
use super::link::Link;
use super::own_tables::PARKED;
use super::value;
use crate::Remedy;
use crate::error::Fault;

/// About so much is held while as much again is on its way.
const FLUSH_BYTES: usize = 2 << 20;
/// What a pending row costs besides its text.
const ROW_OVERHEAD: usize = 64;
const CHUNK_BYTES: usize = 64 << 10;

/// The tables that take a source table's rows and parked values.
#[derive(Clone)]
pub(super) struct Destination {
    pub(super) rows: String,
    pub(super) parked: String,
}

#[derive(Default)]
pub(super) struct Writers {
    writers: Vec<Writer>,
    by_name: HashMap<String, usize>,
    latest: usize,
    bytes: usize,
    /// How many values have been parked.
    pub(super) parked: u64,
}

struct Writer {
    table: Arc<Table>,
    layout: Arc<Layout>,
    destination: Destination,
    pending: Pending,
}

#[derive(Default)]
struct Pending {
    /// Rows that the server has, and that go before any is written.
    deleted: Vec<i64>,
    text: Vec<u8>,
    parked_text: Vec<u8>,
    /// Each row's part of those two; empty once the row is deleted again.
    lines: Vec<[Range<usize>; 2]>,
    line_of: HashMap<i64, usize>,
}

impl Writers {
    /// Sends this table's rows elsewhere until the next [`finish`](Self::finish).
    pub(super) fn redirect(
        &mut self,
        link: &Link,
        table: &Arc<Table>,
        to: Destination,
    ) -> Result<(), Fault> {
        self.of(link, table)?.destination = to;
        Ok(())
    }

    #[inline]
    pub(super) fn delete(
        &mut self,
        link: &mut Link,
        table: &Arc<Table>,
        rowid: Rowid,
    ) -> Result<(), Fault> {
        let pending = &mut self.of(link, table)?.pending;
        match pending.line_of.remove(&rowid.0) {
            Some(line) => pending.lines[line] = Default::default(),
            None => pending.deleted.push(rowid.0),
        }
        self.grow(link, 0)
    }

    #[inline]
    pub(super) fn insert(&mut self, link: &mut Link, row: &RowChange<'_>) -> Result<(), Fault> {
        let Writer { layout, pending, .. } = self.of(link, row.table())?;
        let Pending { text, parked_text, .. } = pending;
        let (start, parked_start, mut parked) = (text.len(), parked_text.len(), 0);
        if layout.first_stored > 0 {
            value::write_integer(row.rowid().0, text);
            text.push(b'\t');
        }
        for (slot, (value, field)) in
            row.values().into_iter().flatten().zip(layout.stored()).enumerate()
        {
            if !value::write(value, field.kind, text) {
                if link.address.on_bad_value == OnBadValue::Stop {
                    return Err(bad_value(row.table(), slot, row.rowid(), value, field.kind));
                }
                text.extend_from_slice(value::NULL);
                write_parked(&layout.name, row.rowid(), &field.name, value, parked_text);
                parked += 1;
            }
            text.push(b'\t');
        }
        text.pop();
        text.push(b'\n');
        let line = [start..text.len(), parked_start..parked_text.len()];
        let bytes = line[0].len() + line[1].len();
        pending.line_of.insert(row.rowid().0, pending.lines.len());
        pending.lines.push(line);
        self.parked += parked;
        self.grow(link, bytes)
    }

    /// Sends what is left, and forgets the tables, whose definitions may change after this.
    pub(super) fn finish(&mut self, link: &mut Link) -> Result<(), Fault> {
        self.flush(link)?;
        *self = Self { parked: self.parked, ..Self::default() };
        Ok(())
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
                let (table, layout, destination) =
                    (writer.table.clone(), writer.layout.clone(), writer.destination.clone());
                link.start(|client| async move {
                    pending
                        .send(&client, &layout, &destination)
                        .await
                        .map_err(|fault| fault.in_table(table.name()))
                })?;
            }
        }
        Ok(())
    }

    #[inline]
    fn of(&mut self, link: &Link, table: &Arc<Table>) -> Result<&mut Writer, Fault> {
        if !self.writers.get(self.latest).is_some_and(|writer| Arc::ptr_eq(&writer.table, table)) {
            self.latest = match self.by_name.get(table.name()) {
                Some(&index) => index,
                None => self.add(link, table)?,
            };
        }
        Ok(&mut self.writers[self.latest])
    }

    fn add(&mut self, link: &Link, table: &Arc<Table>) -> Result<usize, Fault> {
        let layout = Arc::new(Layout::of(table)?);
        let destination =
            Destination { rows: link.qualified(&layout.name), parked: link.qualified(PARKED) };
        self.by_name.insert(table.name().to_owned(), self.writers.len());
        self.writers.push(Writer {
            table: table.clone(),
            layout,
            destination,
            pending: Pending::default(),
        });
        Ok(self.writers.len() - 1)
    }
}

impl Pending {
    async fn send(self, client: &Client, layout: &Layout, to: &Destination) -> Result<(), Fault> {
        let Self { deleted, text, parked_text, lines, .. } = self;
        if !deleted.is_empty() {
            let delete = format!(
                "WITH unparked AS (DELETE FROM {} WHERE table_name = $2 AND rowid = ANY($1)) DELETE FROM {} WHERE {} = ANY($1)",
                to.parked,
                to.rows,
                quoted(layout.key_name())
            );
            if client.execute(&delete, &[&deleted, &layout.name]).await? != deleted.len() as u64 {
                return Err(Fault::failed("the source changes a row that the replica lacks")
                    .advise(Remedy::Resync));
            }
        }
        let rows = format!("{} ({})", to.rows, layout.column_names());
        copy(client, &rows, &text, lines.iter().map(|[row, _]| row.clone()).collect()).await?;
        copy(
            client,
            &to.parked,
            &parked_text,
            lines.iter().map(|[_, parked]| parked.clone()).collect(),
        )
        .await
    }
}

async fn copy(
    client: &Client,
    into: &str,
    text: &[u8],
    lines: Vec<Range<usize>>,
) -> Result<(), Fault> {
    if lines.iter().all(Range::is_empty) {
        return Ok(());
    }
    let mut sink = pin!(client.copy_in(&format!("COPY {into} FROM STDIN")).await?);
    let mut chunk = Vec::new();
    for piece in lines.into_iter().flat_map(|line| text[line].chunks(CHUNK_BYTES)) {
        chunk.extend_from_slice(piece);
        if chunk.len() >= CHUNK_BYTES {
            sink.send(Bytes::from(std::mem::take(&mut chunk))).await?;
        }
    }
    sink.send(Bytes::from(chunk)).await?;
    sink.finish().await?;
    Ok(())
}

#[cold]
fn write_parked(table: &str, rowid: Rowid, column: &str, value: Value<'_>, out: &mut Vec<u8>) {
    for field in [table, &rowid.to_string(), column] {
        value::write_text(field, out);
        out.push(b'\t');
    }
    value::write(value, Type::Jsonb, out);
    out.push(b'\n');
}

#[cold]
pub(super) fn bad_value(
    table: &Table,
    slot: usize,
    rowid: Rowid,
    value: Value<'_>,
    kind: Type,
) -> Fault {
    let column =
        table.columns().and_then(|columns| columns.get(slot)).map_or("", |column| column.name());
    Fault::failed(format_args!(
        "table {:?}, column {column:?}, rowid {rowid}: {} does not fit {}",
        table.name(),
        value::describe(value),
        kind.name()
    ))
    .advise(Remedy::ParkValues)
    .at(table.name(), Some(rowid))
}
