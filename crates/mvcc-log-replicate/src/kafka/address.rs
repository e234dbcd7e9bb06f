//! Where the topics are.

use std::fmt;
use std::path::PathBuf;

use mvcc_log_cdc::{JsonFormat, JsonOptions};

use crate::net::{Server, Url};

const DEFAULT_PORT: u16 = 9092;
/// A topic's name has at most 249 bytes, and this leaves the table over half of them.
const PREFIX_LIMIT: usize = 100;
const PARAMETERS: &[(&str, &str)] = &[("config", "MVCC_LOG_KAFKA_CONFIG")];

/// Kafka topics under one prefix, from [`Address::parse`](crate::Address::parse).
#[derive(Clone)]
pub struct KafkaAddress {
    /// Wraps keys and values in Kafka Connect's `schema` and `payload`. The topics keep what they began with.
    pub schemas: bool,
    /// Writes rowids and integer values as strings. The topics keep what they began with.
    pub int_strings: bool,
    /// Gives each update and delete its whole old row. On by default.
    pub before_images: bool,
    /// How many brokers keep a topic that has to be created. By default 3, or all if there are fewer.
    pub replicas: Option<u8>,
    /// A file of librdkafka's properties, such as those for TLS and SASL.
    pub(super) config: Option<PathBuf>,
    pub(super) prefix: String,
    servers: Vec<Server>,
}

impl KafkaAddress {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if text.contains('@') {
            return Err("its URL takes no user or password; put them in a file of properties, and add ?config=FILE".into());
        }
        let url = Url::parse(text, PARAMETERS, Url::environment)?;
        let servers = Server::list(&url.hosts, DEFAULT_PORT)?;
        if url.path.is_empty() || servers.iter().any(|server| server.host.is_empty()) {
            return Err("its URL lacks a host or a prefix; write kafka://HOST:PORT/PREFIX".into());
        }
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if url.path.len() > PREFIX_LIMIT || !url.path.bytes().all(is_legal) {
            return Err(format!(
                "a prefix has at most {PREFIX_LIMIT} ASCII letters, digits and . _ -; choose another"
            ));
        }
        Ok(Self {
            schemas: false,
            int_strings: false,
            before_images: true,
            replicas: None,
            config: url.get("config").map(PathBuf::from),
            prefix: url.path,
            servers,
        })
    }

    pub(super) fn servers(&self) -> String {
        self.servers.iter().map(Server::to_string).collect::<Vec<_>>().join(",")
    }

    pub(super) fn events(&self) -> JsonOptions {
        events(self.schemas, self.int_strings)
    }

    /// Both the transactional id and the name of the consumer group, which is never joined.
    pub(super) fn id(&self) -> String {
        format!("mvcc-log-{}", self.prefix)
    }
}

pub(super) fn events(schemas: bool, int_strings: bool) -> JsonOptions {
    let mut events = JsonOptions::default();
    (events.format, events.schemas, events.int_strings) =
        (JsonFormat::Debezium, schemas, int_strings);
    events
}

impl fmt::Display for KafkaAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kafka://{}/{}", self.servers(), self.prefix)
    }
}

impl fmt::Debug for KafkaAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KafkaAddress").field(&self.to_string()).finish()
    }
}
