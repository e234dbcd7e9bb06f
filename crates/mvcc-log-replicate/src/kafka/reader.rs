//! Reads the bookmark back. It writes nothing, and so fences nobody.

use std::ops::Range;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::address::KafkaAddress;
use super::bookmark::{Bookmark, ERROR_KEY, STATE_KEY};
use super::client::{self, ANSWER_TIMEOUT, ErrorListener, PAUSE, retry};
use super::{properties, topics};
use crate::error::Fault;
use crate::net::stream::decode;

/// Readers see a commit a moment after it is acknowledged. A transaction that is open for longer is a stopped run's.
const COMMIT_DELAY: Duration = Duration::from_secs(3);
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// How many offsets are read at first, from the end. Aborted transactions and errors may call for more.
const FIRST_SPAN: i64 = 16;

#[derive(Default)]
pub(super) struct Stored {
    pub(super) bookmark: Option<Bookmark>,
    pub(super) last_error: Option<String>,
}

pub(super) struct Reader {
    committed: BaseConsumer<ErrorListener>,
    /// Reads uncommitted records too, so it sees a partition's end beyond an open transaction.
    uncommitted: BaseConsumer<ErrorListener>,
    prefix: String,
    topic: String,
}

impl Reader {
    pub(super) fn connect(address: &KafkaAddress) -> Result<Self, Fault> {
        let mut config = properties::of(address, &[("group.id", &address.id())])?;
        let committed = client::create(&config)?;
        config.remove("group.id").set("isolation.level", "read_uncommitted");
        let (prefix, topic) = (address.prefix.clone(), topics::state(&address.prefix));
        let reader = Self { committed, uncommitted: client::create(&config)?, prefix, topic };
        reader.reach()?;
        tracing::info!(servers = address.servers(), "connected to Kafka");
        Ok(reader)
    }

    /// librdkafka would try a wrong address or password until the time is up, so this listens between short waits.
    fn reach(&self) -> Result<(), Fault> {
        let (start, mut wait, consumer) = (Instant::now(), FIRST_WAIT, &self.uncommitted);
        loop {
            let Err(error) = consumer.fetch_metadata(Some(&self.topic), wait) else {
                return Ok(());
            };
            let listening = Instant::now();
            while listening.elapsed() < 5 * PAUSE {
                consumer.poll(PAUSE);
            }
            let errors = consumer.context().with(|errors| errors.clone());
            let is_denied = errors.connection.is_some_and(|(code, _)| client::is_denial(code));
            // One of several brokers may be down, and the next not tried yet.
            let is_down = errors.is_all_down && wait > FIRST_WAIT;
            if is_denied || is_down || start.elapsed() >= ANSWER_TIMEOUT {
                return Err(client::fault(consumer.client(), error));
            }
            wait = (wait * 2).min(ANSWER_TIMEOUT / 2);
        }
    }

    /// What is committed. Without a bookmark, the topics that we would write have to be empty.
    pub(super) fn read_own(&self) -> Result<Stored, Fault> {
        let read = || match topics::exists(self.uncommitted.client(), &self.topic)? {
            true => self.read(Some(COMMIT_DELAY)),
            false => Ok(Stored::default()),
        };
        let stored = read()?;
        if stored.bookmark.is_some() {
            return Ok(stored);
        }
        let Some(used) = self.used_topic()? else { return Ok(stored) };
        // Another replicator may have begun meanwhile, and it writes a bookmark first.
        Some(read()?).filter(|stored| stored.bookmark.is_some()).ok_or_else(|| foreign(&used))
    }

    /// Waits until earlier transactions show as ended, and then reads. The caller must hold the transactional id,
    /// since taking that is what ends them.
    pub(super) fn read_settled(&self) -> Result<Stored, Fault> {
        self.read(None)
    }

    /// Reads back from the end of the state topic until it finds a bookmark.
    fn read(&self, patience: Option<Duration>) -> Result<Stored, Fault> {
        let Range { start: first, end } = self.committed_offsets(&self.topic, 0, patience)?;
        let mut span = FIRST_SPAN;
        loop {
            let from = end.saturating_sub(span).max(first);
            let stored = if from < end { self.read_from(from)? } else { Stored::default() };
            if stored.bookmark.is_some() || from == first {
                return Ok(stored);
            }
            span = span.saturating_mul(FIRST_SPAN);
        }
    }

    /// A partition's offsets, once every transaction there shows as ended or `patience` has run out.
    fn committed_offsets(
        &self,
        topic: &str,
        partition: i32,
        patience: Option<Duration>,
    ) -> Result<Range<i64>, Fault> {
        let start = Instant::now();
        retry(self.committed.client(), || {
            let (_, written) =
                self.uncommitted.fetch_watermarks(topic, partition, ANSWER_TIMEOUT)?;
            let (first, end) = self.committed.fetch_watermarks(topic, partition, ANSWER_TIMEOUT)?;
            let is_over = patience.is_some_and(|patience| start.elapsed() >= patience);
            Ok((end >= written || is_over).then_some(first..end))
        })
    }

    /// The topics of all tables that have ever had one.
    pub(super) fn table_topics(&self) -> Result<Vec<String>, Fault> {
        let client = self.uncommitted.client();
        let all = retry(client, || client.fetch_metadata(None, ANSWER_TIMEOUT).map(Some))?;
        let names = all.topics().iter().map(|topic| topic.name().to_owned());
        let mut names =
            Vec::from_iter(names.filter(|name| topics::is_of_table(&self.prefix, name)));
        names.sort_unstable();
        Ok(names)
    }

    /// The partitions of a topic that have records, and their ends, once every transaction there shows as ended.
    pub(super) fn settled_ends(&self, topic: &str) -> Result<Vec<(i32, i64)>, Fault> {
        let client = self.committed.client();
        let found = retry(client, || topics::look_up(client, topic).map(Some))?;
        let partitions = found.iter().flat_map(|it| it.topics()).flat_map(|it| it.partitions());
        let mut ends = Vec::new();
        for partition in partitions.map(|partition| partition.id()) {
            let offsets = self.committed_offsets(topic, partition, None)?;
            ends.extend((!offsets.is_empty()).then_some((partition, offsets.end)));
        }
        Ok(ends)
    }

    /// Visits a partition's committed records from `start` to before `end`.
    pub(super) fn read_records(
        &self,
        topic: &str,
        partition: i32,
        start: Offset,
        end: i64,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let consumer = &self.committed;
        let failed = |error| client::fault(consumer.client(), error);
        let mut place = TopicPartitionList::new();
        place.add_partition_offset(topic, partition, start).map_err(failed)?;
        consumer.assign(&place).map_err(failed)?;
        let next = || {
            retry(consumer.client(), || match consumer.poll(10 * PAUSE).transpose() {
                Err(KafkaError::PartitionEOF(_)) => Ok(Some(None)),
                polled => Ok(polled?.map(Some)),
            })
        };
        while let Some(record) = next()?.filter(|record| record.offset() < end) {
            visit(&record)?;
        }
        consumer.unassign().map_err(failed)
    }

    fn read_from(&self, offset: i64) -> Result<Stored, Fault> {
        let mut stored = Stored::default();
        self.read_records(&self.topic, 0, Offset::Offset(offset), i64::MAX, |record| {
            let value = record.payload();
            match record.key().and_then(|key| str::from_utf8(key).ok()) {
                Some(STATE_KEY) => {
                    let bookmark = decode(value.unwrap_or_default())?;
                    let bookmark = Some(bookmark.ok_or_else(|| foreign(&self.topic))?);
                    stored = Stored { bookmark, last_error: None };
                }
                Some(ERROR_KEY) => {
                    stored.last_error = value.map(|text| String::from_utf8_lossy(text).into());
                }
                _ => return Err(foreign(&self.topic)),
            }
            Ok(())
        })?;
        Ok(stored)
    }

    /// A topic that has records, under a name that we would write to.
    fn used_topic(&self) -> Result<Option<String>, Fault> {
        let client = self.uncommitted.client();
        let all = retry(client, || client.fetch_metadata(None, ANSWER_TIMEOUT).map(Some))?;
        for topic in
            all.topics().iter().filter(|topic| topics::has_events(&self.prefix, topic.name()))
        {
            for partition in topic.partitions() {
                let ends = || {
                    client.fetch_watermarks(topic.name(), partition.id(), ANSWER_TIMEOUT).map(Some)
                };
                let (first, end) = retry(client, ends)?;
                if end > first {
                    return Ok(Some(topic.name().to_owned()));
                }
            }
        }
        Ok(None)
    }
}

fn foreign(topic: &str) -> Fault {
    Fault::refused(format_args!("topic {topic} holds other data, so it is left as it is"))
        .advise("choose another prefix, or delete that topic")
}
