//! The topics' names, and creating those that are missing.

use std::collections::HashMap;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;

use super::address::KafkaAddress;
use super::client::{self, ANSWER_TIMEOUT, ErrorListener, retry};
use super::properties;
use crate::error::Fault;
use crate::net::Reactor;

const NAME_LIMIT: usize = 249;
const HASH_DIGITS: usize = 16;
const MAX_DEFAULT_REPLICAS: usize = 3;
/// Stands for the brokers' `num.partitions`.
const DEFAULT_PARTITIONS: i32 = -1;
/// The brokers' default, for a user who may not read a topic's settings.
const DEFAULT_RECORD_LIMIT: usize = 1_048_588;

pub(super) fn state(prefix: &str) -> String {
    format!("{prefix}-state")
}

/// The topic for schema changes and gaps.
fn events(prefix: &str) -> String {
    format!("{prefix}-events")
}

/// A table's topic. Kafka treats `.` and `_` as one character, so the table's part never has a dot. A name that has to
/// change gets a hash at its end. So does one that already ends like a hash, or the two could collide.
pub(super) fn of_table(prefix: &str, table: &str) -> String {
    let is_legal = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
    let looks_hashed = table.rsplit_once('-').is_some_and(|(_, end)| {
        end.len() == HASH_DIGITS && end.bytes().all(|byte| byte.is_ascii_hexdigit())
    });
    let mut name = format!("{prefix}.{}", table.replace(|character| !is_legal(character), "_"));
    if table.is_empty() || !table.chars().all(is_legal) || looks_hashed || name.len() > NAME_LIMIT {
        name.truncate(NAME_LIMIT - 1 - HASH_DIGITS);
        name += &format!("-{:016x}", xxhash_rust::xxh3::xxh3_64(table.as_bytes()));
    }
    name
}

/// Whether this could be a table's topic.
pub(super) fn is_of_table(prefix: &str, topic: &str) -> bool {
    let table = topic.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('.'));
    table.is_some_and(|table| !table.contains('.'))
}

/// Whether this could be a table's topic, or is the topic for schema changes and gaps.
pub(super) fn has_events(prefix: &str, topic: &str) -> bool {
    is_of_table(prefix, topic) || topic == events(prefix)
}

/// `None` if there is no such topic.
pub(super) fn look_up(
    client: &Client<ErrorListener>,
    topic: &str,
) -> KafkaResult<Option<Metadata>> {
    let metadata = client.fetch_metadata(Some(topic), ANSWER_TIMEOUT)?;
    match metadata.topics().first().and_then(|topic| topic.error()).map(Code::from) {
        None => Ok(Some(metadata)),
        Some(Code::UnknownTopicOrPartition) => Ok(None),
        Some(code) => Err(KafkaError::MetadataFetch(code)),
    }
}

pub(super) fn exists(client: &Client<ErrorListener>, topic: &str) -> Result<bool, Fault> {
    retry(client, || Ok(Some(look_up(client, topic)?.is_some())))
        .map_err(|fault| fault.during(format_args!("topic {topic}")))
}

/// A producer that meets a topic before it has heard of its leaders waits a second to ask again.
pub(super) fn await_leaders(client: &Client<ErrorListener>, topic: &str) -> Result<(), Fault> {
    let is_led = |metadata: &Metadata| {
        metadata.topics().iter().flat_map(|topic| topic.partitions()).all(|part| part.leader() >= 0)
    };
    retry(client, || Ok(look_up(client, topic)?.filter(is_led).map(drop)))
        .map_err(|fault| fault.during(format_args!("topic {topic}")))
}

pub(super) struct Topic {
    pub(super) name: String,
    /// The topic's `max.message.bytes`.
    pub(super) limit: usize,
}

/// The topics that are known to be there.
pub(super) struct Topics {
    admin: AdminClient<ErrorListener>,
    reactor: Reactor,
    prefix: String,
    replicas: Option<u8>,
    by_table: HashMap<String, Topic>,
    events: Option<Topic>,
}

impl Topics {
    pub(super) fn new(address: &KafkaAddress) -> Result<Self, Fault> {
        Ok(Self {
            admin: client::create(&properties::of(address, &[])?)?,
            reactor: Reactor::new()?,
            prefix: address.prefix.clone(),
            replicas: address.replicas,
            by_table: HashMap::new(),
            events: None,
        })
    }

    /// The state topic, created if need be. `producer` is the client that is going to write it.
    pub(super) fn state(&self, producer: &Client<ErrorListener>) -> Result<Topic, Fault> {
        // Only full segments are compacted, so short ones keep it quick to read. Confluent Cloud allows none shorter.
        let settings = [("cleanup.policy", "compact"), ("segment.bytes", "52428800")];
        let (topic, policy) = self.ensure(producer, state(&self.prefix), 1, &settings)?;
        if policy.is_some_and(|policy| policy != "compact") {
            let cause = format!("topic {} would let the position expire", topic.name);
            return Err(Fault::refused(cause).advise("set its cleanup.policy to compact"));
        }
        Ok(topic)
    }

    pub(super) fn events(&mut self, producer: &Client<ErrorListener>) -> Result<&Topic, Fault> {
        let settings = [("cleanup.policy", "delete"), ("retention.ms", "-1")];
        let topic = match self.events.take() {
            Some(topic) => topic,
            None => self.ensure(producer, events(&self.prefix), 1, &settings)?.0,
        };
        Ok(self.events.insert(topic))
    }

    pub(super) fn of_table(
        &mut self,
        producer: &Client<ErrorListener>,
        table: &str,
    ) -> Result<&Topic, Fault> {
        if !self.by_table.contains_key(table) {
            let made =
                self.ensure(producer, of_table(&self.prefix, table), DEFAULT_PARTITIONS, &[]);
            self.by_table.insert(table.to_owned(), made.map_err(|fault| fault.in_table(table))?.0);
        }
        Ok(&self.by_table[table])
    }

    /// Creates a topic if need be. Returns it with its `cleanup.policy`, if the user may read that.
    fn ensure(
        &self,
        producer: &Client<ErrorListener>,
        name: String,
        partitions: i32,
        settings: &[(&str, &str)],
    ) -> Result<(Topic, Option<String>), Fault> {
        if !exists(producer, &name)? {
            self.create(&name, partitions, settings)
                .map_err(|fault| fault.during(format_args!("cannot create topic {name}")))?;
        }
        await_leaders(producer, &name)?;
        let (resource, options) = (ResourceSpecifier::Topic(&name), options());
        let described = self.wait(self.admin.describe_configs([&resource], &options))?.pop();
        let described = described.and_then(Result::ok);
        let setting = |name| described.as_ref()?.get(name)?.value.clone();
        let limit = setting("max.message.bytes").and_then(|limit| limit.parse().ok());
        let limit = limit.unwrap_or(DEFAULT_RECORD_LIMIT);
        Ok((Topic { name, limit }, setting("cleanup.policy")))
    }

    fn create(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) -> Result<(), Fault> {
        let client = self.admin.inner();
        let metadata =
            retry(client, || client.fetch_metadata(Some(name), ANSWER_TIMEOUT).map(Some))?;
        let default = metadata.brokers().len().min(MAX_DEFAULT_REPLICAS) as i32;
        let replicas = self.replicas.map_or(default, i32::from);
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(replicas));
        let topic = settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
        tracing::info!(topic = name, replicas, "creating a topic");
        match self.wait(self.admin.create_topics([&topic], &options()))?.pop() {
            Some(Err((_, code))) if code != Code::TopicAlreadyExists => {
                Err(client::fault(client, KafkaError::AdminOp(code)))
            }
            _ => Ok(()),
        }
    }

    fn wait<T>(&self, request: impl Future<Output = KafkaResult<T>>) -> Result<T, Fault> {
        let answer = self.reactor.within(2 * ANSWER_TIMEOUT, request)?;
        answer.map_err(|error| client::fault(self.admin.inner(), error))
    }
}

fn options() -> AdminOptions {
    AdminOptions::new()
        .request_timeout(Some(ANSWER_TIMEOUT))
        .operation_timeout(Some(ANSWER_TIMEOUT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_legal_and_never_collide() {
        let (long, longer) = ("x".repeat(300), "x".repeat(301));
        let hashed = of_table("p", "a.b")[2..].to_owned();
        let tables = ["a_b", "a-b", "a.b", "a b", "aéb", &hashed, "", "李", "王", &long, &longer];
        let names = tables.map(|table| of_table("p", table));
        assert_eq!(names[..2], ["p.a_b", "p.a-b"]);
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        for name in &names {
            assert!(
                name.len() <= NAME_LIMIT && name.bytes().all(is_legal) && has_events("p", name),
                "{name}"
            );
        }
        let as_kafka_sees_them = names.map(|name| name.replace('.', "_"));
        assert_eq!(std::collections::BTreeSet::from(as_kafka_sees_them).len(), tables.len());
    }
}
