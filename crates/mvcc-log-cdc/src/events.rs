//! A stream's steps as owned events, which can be kept and sent to other threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use crate::{
    CdcError, ChangeStream, CommitTs, HeaderValues, Notice, Position, RowAction, RowChange, Rowid,
    SchemaChange, Step, Table, Transaction, Value,
};

/// Events are handed over in batches of about this many bytes, and two batches wait at most.
const BATCH_LEN: usize = 256 * 1024;
/// What an event is taken to cost besides its record.
const EVENT_COST: usize = 256;

/// A [`Value`] that owns its bytes.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs, reason = "the variants are SQLite's five storage classes")]
pub enum OwnedValue {
    Null,
    Integer(i64),
    Real(f64),
    /// SQLite does not check that text is UTF-8.
    Text(Vec<u8>),
    Blob(Vec<u8>),
}

impl From<Value<'_>> for OwnedValue {
    fn from(value: Value<'_>) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Integer(integer) => Self::Integer(integer),
            Value::Real(real) => Self::Real(real),
            Value::Text(bytes) => Self::Text(bytes.to_vec()),
            Value::Blob(bytes) => Self::Blob(bytes.to_vec()),
        }
    }
}

/// A [`RowChange`] that owns its values.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Row {
    /// What happened.
    pub action: RowAction,
    /// The table, as it is after the transaction.
    pub table: Arc<Table>,
    /// The rowid, which alone identifies the row.
    pub rowid: Rowid,
    /// See [`RowChange::values`].
    pub values: Option<Vec<OwnedValue>>,
    /// See [`RowChange::key`].
    pub key: Option<Vec<OwnedValue>>,
    /// See [`RowChange::old_key`].
    pub old_key: Option<Vec<OwnedValue>>,
    /// See [`RowChange::old_values`].
    pub old_values: Option<Vec<OwnedValue>>,
    /// See [`RowChange::old_table`].
    pub old_table: Option<Arc<Table>>,
}

impl From<&RowChange<'_>> for Row {
    fn from(row: &RowChange<'_>) -> Self {
        fn owned<'a>(values: impl Iterator<Item = Value<'a>>) -> Vec<OwnedValue> {
            values.map(OwnedValue::from).collect()
        }
        Self {
            action: row.action(),
            table: row.table().clone(),
            rowid: row.rowid(),
            values: row.values().map(owned),
            key: row.key().map(owned),
            old_key: row.old_key().map(owned),
            old_values: row.old_values().map(owned),
            old_table: row.old_table().cloned(),
        }
    }
}

/// The end of a transaction or a snapshot.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Commit {
    /// The commit timestamp; for a snapshot, the highest that it covers.
    pub commit_ts: CommitTs,
    /// The position to resume from.
    pub position: Position,
    /// The committing connection's metadata.
    pub meta: Vec<(String, String)>,
}

/// One piece of a stream. A transaction is its schema changes, its rows, its header and last its commit.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The events up to the next commit are the whole database, and replace all that came before.
    Snapshot,
    /// An object was created, altered or dropped.
    Schema(Box<SchemaChange>),
    /// A row changed.
    Row(Row),
    /// The database header was set.
    Header(HeaderValues),
    /// The transaction is complete.
    Commit(Commit),
    /// See [`Step::Checkpoint`].
    Checkpoint(Position),
    /// See [`Step::Gap`].
    Gap(CdcError),
    /// See [`Step::Notice`].
    Notice(Notice),
    /// See [`Step::Idle`].
    Idle,
}

type Batch = Vec<Result<Event, CdcError>>;

/// An iterator over a stream's [`Event`]s. An error is its last item.
///
/// A thread reads a little ahead, so a transaction of any size takes little memory. Dropping this ends the thread.
#[derive(Debug)]
pub struct Events {
    batch: std::vec::IntoIter<Result<Event, CdcError>>,
    batches: Receiver<Batch>,
    reader: Option<JoinHandle<()>>,
    is_abandoned: Arc<AtomicBool>,
}

impl ChangeStream {
    /// The rest of the stream as owned events, at the cost of copying each value.
    ///
    /// ```
    /// use mvcc_log_cdc::{CdcError, ChangeStream, Event, Source, StreamOptions};
    ///
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop.db");
    /// let events = ChangeStream::open(&Source::open(path)?, StreamOptions::new())?.into_events();
    /// let worker = std::thread::spawn(move || events.collect::<Result<Vec<_>, _>>());
    /// let last_row = worker.join().unwrap()?.into_iter().rev().find_map(|event| match event {
    ///     Event::Row(row) => Some(row),
    ///     _ => None,
    /// });
    /// assert_eq!(last_row.unwrap().table.name(), "orders");
    /// # Ok::<(), CdcError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If no thread can be started.
    pub fn into_events(mut self) -> Events {
        let (batches, received) = sync_channel(1);
        let is_abandoned = self.is_abandoned.clone();
        let reader = std::thread::spawn(move || {
            let mut sender = Sender { batch: Vec::new(), cost: 0, batches };
            if let Err(Halt::Failed(error)) = sender.send_all(&mut self) {
                sender.batch.push(Err(error));
            }
            // Flushing fails only if the consumer has gone.
            let _ = sender.flush();
        });
        Events {
            batch: Vec::new().into_iter(),
            batches: received,
            reader: Some(reader),
            is_abandoned,
        }
    }
}

impl Iterator for Events {
    type Item = Result<Event, CdcError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(event) = self.batch.next() {
                return Some(event);
            }
            match self.batches.recv() {
                Ok(batch) => self.batch = batch.into_iter(),
                // A reader that panicked must not pass for the end of the source.
                Err(_) => std::panic::resume_unwind(self.reader.take()?.join().err()?),
            }
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }
}

/// Why the reading thread ends early.
enum Halt {
    Failed(CdcError),
    Abandoned,
}

impl From<CdcError> for Halt {
    fn from(error: CdcError) -> Self {
        Self::Failed(error)
    }
}

struct Sender {
    batch: Batch,
    cost: usize,
    batches: SyncSender<Batch>,
}

impl Sender {
    fn send_all(&mut self, stream: &mut ChangeStream) -> Result<(), Halt> {
        // The next read from a pipe may block without an idle step.
        let is_pipe = stream.history.source.kind() == crate::SourceKind::Pipe;
        while let Some(step) = stream.next_step()? {
            match step {
                Step::Transaction(transaction) => self.send_transaction(&transaction)?,
                Step::Checkpoint(position) => self.send(Event::Checkpoint(position), 0)?,
                Step::Gap(reason) => self.send(Event::Gap(reason), 0)?,
                Step::Notice(notice) => self.send(Event::Notice(notice), 0)?,
                Step::Idle => self.send(Event::Idle, 0)?,
            }
            if is_pipe || stream.is_waiting() {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn send_transaction(&mut self, transaction: &Transaction<'_>) -> Result<(), Halt> {
        if transaction.is_snapshot() {
            self.send(Event::Snapshot, 0)?;
        }
        for change in transaction.schema_changes() {
            self.send(Event::Schema(Box::new(change.clone())), 0)?;
        }
        transaction.for_each_row(|row| {
            let old_len = row.old.map_or(0, |old| old.record.as_bytes().len());
            self.send(Event::Row(row.into()), row.stored_record().len() + old_len)
        })?;
        if let Some(header) = transaction.header() {
            self.send(Event::Header(header), 0)?;
        }
        let commit = Commit {
            commit_ts: transaction.commit_ts(),
            position: transaction.position(),
            meta: transaction.meta().map(|(key, value)| (key.into(), value.into())).collect(),
        };
        self.send(Event::Commit(commit), 0)
    }

    fn send(&mut self, event: Event, record_len: usize) -> Result<(), Halt> {
        self.batch.push(Ok(event));
        self.cost += EVENT_COST + record_len;
        if self.cost < BATCH_LEN { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<(), Halt> {
        self.cost = 0;
        self.batches.send(std::mem::take(&mut self.batch)).map_err(|_| Halt::Abandoned)
    }
}
