//! Turns source transactions into records, as the holder of the transactional id.

use std::time::{Duration, Instant};

use mvcc_log_cdc::{CdcError, JsonEncoder, KeyedEvent, Position, Retract, Transaction};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Header, Headers, Message, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::address::KafkaAddress;
use super::bookmark::{Bookmark, STATE_KEY, UnfinishedSnapshot};
use super::client::{self, ANSWER_TIMEOUT, ErrorListener};
use super::reader::Reader;
use super::topics::{self, Topic, Topics};
use super::{held, properties};
use crate::error::Fault;
use crate::net::stream::{FORMAT, encode, gap_event};
use crate::{Context, ErrorKind};

/// Has the number of a record's source transaction, which orders the records of different topics.
const NUMBER_HEADER: &str = "mvcc-log-transaction";
/// At least what Kafka adds to a key and a value, with our header.
const RECORD_OVERHEAD: usize = 160;
/// librdkafka's default.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const ABORT_TIMEOUT: Duration = Duration::from_secs(3);
/// A snapshot is committed at least this often.
const ROWS_IN_A_PART: u64 = 200_000;
const RECORDS_BETWEEN_POLLS: u64 = 256;

pub(super) struct Writer {
    sender: TransactionalProducer,
    topics: Topics,
    state_topic: Topic,
    /// `None` while a transaction is being encoded with it.
    encoder: Option<JsonEncoder>,
    /// The bookmark as it will be once the open Kafka transaction commits.
    pub(super) bookmark: Bookmark,
    address: KafkaAddress,
    /// The position and context of the last transaction that was sent and is not committed yet.
    uncommitted: Option<(Position, Context)>,
}

impl Writer {
    /// Takes the transactional id, which ends any transaction that an earlier holder has left open.
    pub(super) fn connect(address: &KafkaAddress, context: &Context) -> Result<Self, Fault> {
        let config = properties::of(address, &[("transactional.id", &address.id())])?;
        let timeout = config.get("transaction.timeout.ms").and_then(|text| text.parse().ok());
        let sender = TransactionalProducer {
            producer: client::create(&config)?,
            timeout: timeout.map_or(DEFAULT_TIMEOUT, Duration::from_millis),
            opened: None,
            records: 0,
        };
        let topics = Topics::new(address)?;
        let state_topic = topics.state(sender.producer.client())?;
        sender.producer.init_transactions(ANSWER_TIMEOUT).map_err(|error| sender.fault(error))?;
        let encoder =
            JsonEncoder::new(address.events()).of_database(context.origin.database_name());
        Ok(Self {
            sender,
            topics,
            state_topic,
            encoder: Some(encoder),
            bookmark: Bookmark::default(),
            address: address.clone(),
            uncommitted: None,
        })
    }

    /// Sends a transaction's records. `gap` is the source's reason for a snapshot, if it gave one. Returns the reason
    /// in the gap event, if one was sent.
    pub(super) fn publish(
        &mut self,
        transaction: &Transaction<'_>,
        gap: Option<String>,
        context: &Context,
        reader: &Reader,
    ) -> Result<Option<String>, Fault> {
        let mut encoder =
            self.encoder.take().ok_or_else(|| Fault::failed("it was not rolled back"))?;
        let digest =
            transaction.is_snapshot().then(|| digest_of(transaction, context)).transpose()?;
        let resumed =
            self.bookmark.unfinished.filter(|unfinished| Some(unfinished.digest) == digest);
        // The topics whose rows this transaction replaces. Consumers have to be told of the rows that are gone.
        let stale = match transaction.is_snapshot() {
            true if self.bookmark.transactions > 0 && resumed.is_none_or(|part| part.rows == 0) => {
                reader.table_topics()?
            }
            _ => (transaction.stale_tables())
                .map(|table| topics::of_table(&self.address.prefix, table.name()))
                .collect(),
        };
        // Only what is committed can be read back.
        if let Some((position, context)) = self.uncommitted.take_if(|_| !stale.is_empty()) {
            self.commit(&position, &context)?;
        }
        let mut reason = None;
        if resumed.is_none() {
            if transaction.is_snapshot() && self.bookmark.transactions > 0 {
                let own_reason = match self.bookmark.unfinished {
                    Some(_) => {
                        "the topics end in part of a snapshot that the source no longer gives"
                    }
                    None => "a new snapshot was asked for",
                };
                reason = Some(gap.unwrap_or_else(|| own_reason.into()));
            }
            self.begin(transaction, reason.as_deref(), &encoder)?;
        }
        let (number, present) =
            (self.bookmark.transactions.to_string(), resumed.map_or(0, |part| part.rows));
        let mut rows = 0;
        let has_schemas = self.address.schemas;
        let retractions = |retract: Retract<'_, Fault>| {
            stale.iter().try_for_each(|topic| held::for_each(reader, topic, has_schemas, retract))
        };
        encoder.encode_keyed(transaction, retractions, |event| {
            let sent = rows;
            rows += u64::from(!event.is_retraction);
            if rows <= present && !event.is_retraction {
                return Ok(());
            }
            // A part is committed before a row is sent, so the last row commits together with the position.
            if let Some(digest) =
                digest.filter(|_| self.is_full() || self.sender.records >= ROWS_IN_A_PART)
            {
                self.bookmark.unfinished = Some(UnfinishedSnapshot { digest, rows: sent });
                self.bookmark.unfinished_at = Some(transaction.position().to_string());
                self.commit_bookmark()?;
            }
            self.send_row(&event, &number)
        })?;
        // The run commits before any other snapshot, so no part of one is stored with a position from before this.
        (self.bookmark.unfinished, self.bookmark.unfinished_at) = (None, None);
        self.encoder = Some(encoder);
        match &mut self.uncommitted {
            Some((position, known)) if known.selection == context.selection => {
                *position = transaction.position()
            }
            other => *other = Some((transaction.position(), context.clone())),
        }
        Ok(reason)
    }

    /// Gives the transaction its number, and sends what comes before its rows.
    fn begin(
        &mut self,
        transaction: &Transaction<'_>,
        gap: Option<&str>,
        encoder: &JsonEncoder,
    ) -> Result<(), Fault> {
        let bookmark = &mut self.bookmark;
        bookmark.transactions += 1;
        (bookmark.schemas, bookmark.int_strings) = (self.address.schemas, self.address.int_strings);
        if gap.is_none() && transaction.schema_changes().is_empty() {
            return Ok(());
        }
        // A consumer can subscribe to a table that has no rows yet.
        let objects = transaction.schema_changes().iter().filter_map(|change| change.after());
        for table in objects.filter(|new| transaction.keeps(new)).filter_map(|new| new.table()) {
            self.topics.of_table(self.sender.producer.client(), table.name())?;
        }
        let gap = gap.map(|reason| gap_event(reason).into_bytes());
        let (topic, number) =
            (self.topics.events(self.sender.producer.client())?, bookmark.transactions.to_string());
        for event in gap.into_iter().chain(encoder.schema_events(transaction)?) {
            // Each event has a key of its own, so none is lost if someone turns on compaction.
            let key = format!("{number}-{}", self.sender.records);
            check_size(topic, key.len() + event.len()).map_err(|fault| {
                fault.during(format_args!("commit {}", transaction.commit_ts()))
            })?;
            self.sender
                .send(numbered(topic, &number).partition(0).key(key.as_bytes()).payload(&event))?;
        }
        Ok(())
    }

    fn send_row(&mut self, event: &KeyedEvent<'_>, number: &str) -> Result<(), Fault> {
        let (table, rowid) = (event.table.name(), event.rowid);
        let topic = self.topics.of_table(self.sender.producer.client(), table)?;
        let mut send = || {
            check_size(topic, event.key.len() + event.value.len())?;
            self.sender.send(numbered(topic, number).key(event.key).payload(event.value))?;
            match event.is_delete {
                true => self.sender.send(numbered(topic, number).key(event.key)),
                false => Ok(()),
            }
        };
        send().map_err(|fault| match fault.kind() {
            ErrorKind::Failed => {
                fault.during(format_args!("table {table:?}, rowid {rowid}")).at(table, Some(rowid))
            }
            _ => fault,
        })
    }

    /// Whether the open Kafka transaction should commit now, while most of its timeout is left.
    pub(super) fn is_full(&self) -> bool {
        self.sender.opened.is_some_and(|opened| opened.elapsed() >= self.sender.timeout / 8)
    }

    pub(super) fn commit(&mut self, position: &Position, context: &Context) -> Result<(), Fault> {
        self.uncommitted = None;
        let bookmark = &mut self.bookmark;
        (bookmark.position, bookmark.updated_at) =
            (Some(position.to_string()), Some(crate::target::now()));
        (bookmark.selection, bookmark.origin) =
            (Some(context.selection.encode()), Some(context.origin.encode()));
        self.commit_bookmark()
    }

    /// The bookmark is sent last, so that a transaction is open on its topic only for a moment.
    pub(super) fn commit_bookmark(&mut self) -> Result<(), Fault> {
        self.bookmark.format = FORMAT;
        let (value, sender) = (encode(&self.bookmark)?, &mut self.sender);
        sender.deliver(0)?;
        let record = BaseRecord::to(&self.state_topic.name).partition(0);
        sender.send(record.key(STATE_KEY.as_bytes()).payload(value.as_bytes()))?;
        sender.deliver(0)?;
        sender.producer.commit_transaction(ANSWER_TIMEOUT).map_err(|error| sender.fault(error))?;
        (sender.opened, sender.records) = (None, 0);
        Ok(())
    }
}

fn numbered<'a>(topic: &'a Topic, number: &str) -> BaseRecord<'a, [u8], [u8]> {
    let header = Header { key: NUMBER_HEADER, value: Some(number) };
    BaseRecord::to(&topic.name).headers(OwnedHeaders::new_with_capacity(1).insert(header))
}

/// The number of a record's source transaction; 0 if it has none.
pub(super) fn number_of(record: &BorrowedMessage<'_>) -> u64 {
    let header = record.headers().and_then(|all| all.iter().find(|it| it.key == NUMBER_HEADER));
    header.and_then(|header| str::from_utf8(header.value?).ok()?.parse().ok()).unwrap_or(0)
}

fn check_size(topic: &Topic, bytes: usize) -> Result<(), Fault> {
    let room = topic.limit.saturating_sub(RECORD_OVERHEAD);
    if bytes <= room {
        return Ok(());
    }
    let cause = format!(
        "record too large: it has {bytes} bytes, and topic {} has room for {room}",
        topic.name
    );
    Err(Fault::failed(cause).advise("raise that topic's max.message.bytes, and run again"))
}

/// Reads the whole snapshot, so one with a damaged page also fails before any part of it is committed.
fn digest_of(snapshot: &Transaction<'_>, context: &Context) -> Result<u64, CdcError> {
    let mut digest =
        xxh3_64_with_seed(context.origin.database_name().as_bytes(), snapshot.commit_ts().0);
    for object in snapshot.objects() {
        digest = xxh3_64_with_seed(object.sql().unwrap_or_default().as_bytes(), digest);
    }
    snapshot.for_each_row(|row| {
        for part in
            [row.table().name().as_bytes(), &row.rowid().0.to_le_bytes(), row.stored_record()]
        {
            digest = xxh3_64_with_seed(part, digest);
        }
        Ok::<_, CdcError>(())
    })?;
    Ok(digest)
}

/// The producer, with a Kafka transaction that opens at its first record and is aborted unless it is committed.
struct TransactionalProducer {
    producer: BaseProducer<ErrorListener>,
    timeout: Duration,
    opened: Option<Instant>,
    records: u64,
}

impl TransactionalProducer {
    fn send(&mut self, mut record: BaseRecord<'_, [u8], [u8]>) -> Result<(), Fault> {
        if self.opened.is_none() {
            self.producer.begin_transaction().map_err(|error| self.fault(error))?;
            self.opened = Some(Instant::now());
        }
        self.records += 1;
        if self.records.is_multiple_of(RECORDS_BETWEEN_POLLS) {
            self.producer.poll(Duration::ZERO);
        }
        loop {
            let Err((error, unsent)) = self.producer.send(record) else { return Ok(()) };
            let waiting = self.producer.in_flight_count();
            match client::code_of(&error) {
                Code::QueueFull if waiting > 0 => self.deliver(waiting - waiting / 8 - 1)?,
                Code::MessageSizeTooLarge => {
                    return Err(Fault::failed("record too large for librdkafka")
                        .advise("raise message.max.bytes in the config file"));
                }
                // An earlier record has failed the transaction, and its report says why.
                _ => return self.deliver(0).and(Err(self.fault(error))),
            }
            record = unsent;
        }
    }

    fn deliver(&self, left: i32) -> Result<(), Fault> {
        client::deliver(&self.producer, left).map_err(|fault| self.or_timed_out(fault))
    }

    fn fault(&self, error: KafkaError) -> Fault {
        self.or_timed_out(client::fault(self.producer.client(), error))
    }

    fn or_timed_out(&self, fault: Fault) -> Fault {
        if self.opened.is_none_or(|opened| opened.elapsed() < self.timeout) {
            return fault;
        }
        Fault::new(
            ErrorKind::Unavailable,
            format_args!("a transaction took over {:?}", self.timeout),
        )
        .advise("if the source has one that large, raise transaction.timeout.ms in the config file")
    }
}

impl Drop for TransactionalProducer {
    fn drop(&mut self) {
        // Consumers wait for an open transaction. If this fails, the next run or its timeout ends it.
        if self.opened.is_some() {
            self.producer.purge(rdkafka::producer::PurgeConfig::default().queue());
            let _ = self.producer.flush(ABORT_TIMEOUT);
            let _ = self.producer.abort_transaction(ABORT_TIMEOUT);
        }
    }
}
