//! The connection, and JetStream's calls as blocking ones that cannot hang.

use std::error::Error as _;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use async_nats::connection::State;
use async_nats::jetstream::context::{PublishAckFuture, PublishError, PublishErrorKind};
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{Config, Info, RawMessageErrorKind};
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{ConnectError, ConnectErrorKind, ConnectOptions, HeaderMap, Subject};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::address::{DEFAULT_PORT, NatsAddress};
use crate::error::Fault;
use crate::net::{Reactor, Server, with_causes};
use crate::{ErrorKind, Remedy};

/// The limit for the answer to one request.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit for any wait that the client's own timeouts miss.
const OUTER_TIMEOUT: Duration = Duration::from_secs(12);
const BREAK_CHECK: Duration = Duration::from_millis(100);
const REPLICAS_IN_A_CLUSTER: usize = 3;

pub(super) struct Link {
    client: async_nats::Client,
    context: jetstream::Context,
    reactor: Reactor,
}

impl Link {
    /// Tries the address's servers, then `peers`. The servers that the cluster announces are added to `peers`.
    pub(super) fn open(address: &NatsAddress, peers: &mut Vec<Server>) -> Result<Self, Fault> {
        let mut first_fault = None;
        let others = peers.iter().filter(|peer| !address.servers.contains(peer));
        for server in address.servers.iter().chain(others) {
            match Self::connect(address, server) {
                Ok(link) => {
                    tracing::info!(%server, "connected to NATS");
                    let told = link.client.server_info().connect_urls;
                    let parsed = told.iter().flat_map(|url| Server::list(url, DEFAULT_PORT));
                    let told: Vec<_> = parsed.flatten().collect();
                    if !told.is_empty() {
                        *peers = told;
                    }
                    return Ok(link);
                }
                Err(fault) => {
                    tracing::info!(%server, kind = ?fault.kind(), "cannot connect");
                    first_fault.get_or_insert(fault);
                }
            }
        }
        Err(first_fault.unwrap_or_else(|| Fault::refused("it names no host")))
    }

    /// A server with `handshake_first` says nothing until the client has begun TLS, so silence is tried that way too.
    fn connect(address: &NatsAddress, server: &Server) -> Result<Self, Fault> {
        let is_silence = |fault: &Fault| fault.kind() == ErrorKind::Unavailable;
        let first = match Self::connect_with(address.connect_options()?, server) {
            Err(fault) if is_silence(&fault) && address.may_need_tls_first() => fault,
            other => return other,
        };
        Self::connect_with(address.connect_options()?.tls_first(), server).map_err(|second| {
            let cause = format!("{}, and with TLS first: {}", first.cause(), second.cause());
            if is_silence(&second) { first } else { Fault::unavailable(cause) }
        })
    }

    fn connect_with(options: ConnectOptions, server: &Server) -> Result<Self, Fault> {
        let reactor = Reactor::new()?;
        let connect = async {
            let client = options.connect(format!("nats://{server}")).await?;
            let context =
                jetstream::ContextBuilder::new().timeout(ANSWER_TIMEOUT).build(client.clone());
            Ok((client, context))
        };
        let (client, context) = reactor.within(OUTER_TIMEOUT, connect)?.map_err(connect_fault)?;
        Ok(Self { client, context, reactor })
    }

    /// The client reconnects by itself, but answers that were on their way are lost, so a break ends the wait.
    fn wait<T>(&self, work: impl IntoFuture<Output = T>) -> Result<T, Fault> {
        let (mut work, start) = (pin!(work.into_future()), Instant::now());
        while start.elapsed() < OUTER_TIMEOUT {
            if let Ok(done) = self.reactor.within(BREAK_CHECK, &mut work) {
                return Ok(done);
            }
            let connects = self.client.statistics().connects.load(Ordering::Relaxed);
            if connects > 1 || self.client.connection_state() == State::Disconnected {
                return Err(Fault::unavailable("the connection was lost"));
            }
        }
        Err(Fault::silent(OUTER_TIMEOUT))
    }

    /// The most bytes of headers and payload that the server takes.
    pub(super) fn max_payload(&self) -> usize {
        self.client.max_payload()
    }

    /// `None` if there is no such stream.
    pub(super) fn info(&self, stream: &str) -> Result<Option<Info>, Fault> {
        match self.request::<Info>(format!("STREAM.INFO.{stream}"), &())? {
            // Without a leader, a replica answers with what it happens to have.
            Response::Ok(info)
                if info.config.num_replicas > 1
                    && info.cluster.as_ref().is_none_or(|cluster| cluster.leader.is_none()) =>
            {
                Err(Fault::unavailable("the stream has no leader"))
            }
            Response::Ok(info) => Ok(Some(info)),
            Response::Err { error } if error.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                Ok(None)
            }
            Response::Err { error } => Err(server_fault(&error)),
        }
    }

    /// Creates the stream unless it is there. Zero replicas stands for the default.
    pub(super) fn ensure(&self, mut config: Config) -> Result<Info, Fault> {
        if let Some(info) = self.info(&config.name)? {
            return Ok(info);
        }
        let is_default = config.num_replicas == 0;
        config.num_replicas = if is_default { REPLICAS_IN_A_CLUSTER } else { config.num_replicas };
        match self.request(format!("STREAM.CREATE.{}", config.name), &config)? {
            Response::Ok(info) => Ok(info),
            Response::Err { error } => match error.error_code() {
                ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED if is_default => {
                    self.ensure(Config { num_replicas: 1, ..config })
                }
                ErrorCode::STREAM_NAME_EXIST => Err(Fault::moved()),
                _ => {
                    let cause = format!("cannot create stream {}: {error}", config.name);
                    let kind = server_fault(&error).kind();
                    Err(Fault::new(kind, cause).advise(Remedy::CheckReplicas).caused_by(error))
                }
            },
        }
    }

    /// Whether the server publishes a marker when the last message of a subject expires.
    pub(super) fn has_markers(&self, stream: &str) -> Result<bool, Fault> {
        let info = self.info_as_json(stream, &())?;
        Ok(info["config"]["subject_delete_marker_ttl"].as_u64() > Some(0))
    }

    /// The subjects that match `filter` and have a message in the stream. The server gives up to 100,000.
    pub(super) fn subjects(&self, stream: &str, filter: &str) -> Result<Vec<String>, Fault> {
        let info = self.info_as_json(stream, &json!({ "subjects_filter": filter }))?;
        let subjects = info["state"]["subjects"].as_object().into_iter().flatten();
        Ok(subjects.map(|(subject, _)| subject.clone()).collect())
    }

    /// For the fields that the client's [`Info`] does not show.
    fn info_as_json(&self, stream: &str, body: &impl Serialize) -> Result<Value, Fault> {
        match self.request(format!("STREAM.INFO.{stream}"), body)? {
            Response::Ok(info) => Ok(info),
            Response::Err { error } => Err(server_fault(&error)),
        }
    }

    fn request<T: DeserializeOwned>(
        &self,
        subject: String,
        body: &impl Serialize,
    ) -> Result<Response<T>, Fault> {
        self.wait(self.context.request(subject, body))?.map_err(unanswered)
    }

    /// The message with this sequence number, if the stream still has it. One is fetched at a time, since the server
    /// drops a client whose answers together exceed its `max_pending`.
    pub(super) fn message(
        &self,
        stream: &str,
        sequence: u64,
    ) -> Result<Option<StreamMessage>, Fault> {
        self.wait(async {
            let stream = self.context.get_stream_no_info(stream).await.map_err(Fault::refused)?;
            match stream.get_raw_message(sequence).await {
                Ok(message) => Ok(Some(message)),
                Err(error) => match error.kind() {
                    RawMessageErrorKind::NoMessageFound => Ok(None),
                    RawMessageErrorKind::JetStream(error) => Err(server_fault(&error)),
                    _ => Err(unanswered(error)),
                },
            }
        })?
    }

    /// Sends a message that the server stores only as number `sequence`.
    pub(super) fn publish(
        &self,
        subject: Subject,
        mut headers: HeaderMap,
        payload: Bytes,
        sequence: u64,
    ) -> Result<PublishAckFuture, Fault> {
        headers.insert(async_nats::header::NATS_EXPECTED_LAST_SEQUENCE, (sequence - 1).to_string());
        self.wait(self.context.publish_with_headers(subject, headers, payload))?
            .map_err(publish_fault)
    }

    pub(super) fn confirm(&self, ack: PublishAckFuture, sequence: u64) -> Result<(), Fault> {
        let ack = self.wait(ack)?.map_err(publish_fault)?;
        if ack.sequence == sequence && !ack.duplicate { Ok(()) } else { Err(Fault::moved()) }
    }
}

fn connect_fault(error: ConnectError) -> Fault {
    let cause = with_causes(&error);
    let io_cause = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    let is_tls = io_cause
        .and_then(|cause| cause.get_ref())
        .is_some_and(|cause| cause.is::<async_nats::rustls::Error>());
    let fault = match error.kind() {
        ConnectErrorKind::Io | ConnectErrorKind::Dns | ConnectErrorKind::TimedOut if !is_tls => {
            Fault::unavailable(cause)
        }
        _ => Fault::refused(cause).advise("check the URL, the credentials and the TLS settings"),
    };
    fault.caused_by(error)
}

/// A request that the user has no right to make gets no answer either.
fn unanswered(error: impl std::error::Error + Send + Sync + 'static) -> Fault {
    let cause = format!("JetStream does not answer: {}", with_causes(&error));
    Fault::new(ErrorKind::Unavailable, cause)
        .advise("check that the server is up with JetStream enabled, and that the user may publish there")
        .caused_by(error)
}

fn server_fault(error: &jetstream::Error) -> Fault {
    let fault = match error.error_code() {
        ErrorCode::JETSTREAM_NOT_ENABLED | ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => {
            Fault::refused(error).advise("enable it")
        }
        ErrorCode::STREAM_NOT_FOUND | ErrorCode::CLUSTER_NO_PEERS => Fault::unavailable(error),
        // The server reports these as its own faults, but no retry helps.
        ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED | ErrorCode::STREAM_INVALID_CONFIG => {
            Fault::refused(error).advise("check the stream's configuration")
        }
        _ if error.code() >= 500 || error.code() == 429 => {
            Fault::new(ErrorKind::Unavailable, error)
                .advise("check the stream's limits and its servers, and run again")
        }
        _ => Fault::failed(error).advise("check the stream's configuration, and run again"),
    };
    fault.caused_by(error.clone())
}

fn publish_fault(error: PublishError) -> Fault {
    match (error.kind(), error.source().and_then(|cause| cause.downcast_ref())) {
        (PublishErrorKind::WrongLastSequence | PublishErrorKind::WrongLastMessageId, _) => {
            Fault::moved()
        }
        (_, Some(reported)) => server_fault(reported),
        _ => unanswered(error),
    }
}
