//! What each of librdkafka's clients needs: an ear for its complaints, waits that end, and a meaning for its errors.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use crate::ErrorKind;
use crate::error::Fault;

/// For one answer, with librdkafka's own retries. It outlasts the election of a new leader.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// Between two looks at something that is about to happen.
pub(super) const PAUSE: Duration = Duration::from_millis(10);
pub(super) const MOMENT: Duration = Duration::from_millis(1);

/// Keeps what librdkafka reports on the side. A call that fails because of it says only that it timed out.
#[derive(Default)]
pub(super) struct Listener(Mutex<Heard>);

#[derive(Default, Clone)]
pub(super) struct Heard {
    /// The latest trouble with a connection.
    pub(super) complaint: Option<(Code, String)>,
    pub(super) is_all_down: bool,
    /// Why the first record that was not delivered was not.
    pub(super) undelivered: Option<KafkaError>,
}

impl Listener {
    pub(super) fn with<T>(&self, look: impl FnOnce(&mut Heard) -> T) -> T {
        look(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl ClientContext for Listener {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        // Each client is given the same properties, and remarks on those for the other kind.
        if facility != "CONFWARN" {
            tracing::debug!(facility, "librdkafka: {message}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.with(|heard| match code_of(&error) {
            Code::AllBrokersDown => heard.is_all_down = true,
            Code::PartitionEOF | Code::GroupAuthorizationFailed => {}
            code => heard.complaint = Some((code, reason.to_owned())),
        });
    }
}

impl ConsumerContext for Listener {}

impl ProducerContext for Listener {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.with(|heard| {
                heard.undelivered = heard.undelivered.take().or_else(|| Some(error.clone()))
            });
        }
    }
}

pub(super) fn create<T: FromClientConfigAndContext<Listener>>(
    config: &ClientConfig,
) -> Result<T, Fault> {
    config.create_with_context(Listener::default()).map_err(|error| {
        // The error's own text would have the property's value.
        let cause = match error {
            KafkaError::ClientConfig(_, cause, ..) | KafkaError::ClientCreation(cause) => cause,
            _ => "a property is not text".into(),
        };
        Fault::refused(format_args!("librdkafka refuses its settings: {cause}"))
            .advise("check the config file")
    })
}

/// Repeats `call` until it gives something, for as long as an answer may take.
pub(super) fn patiently<T>(
    client: &Client<Listener>,
    mut call: impl FnMut() -> KafkaResult<Option<T>>,
) -> Result<T, Fault> {
    let start = Instant::now();
    loop {
        let fault = match call() {
            Ok(Some(done)) => return Ok(done),
            Ok(None) => Fault::silent(ANSWER_TIMEOUT),
            Err(error) => fault(client, error),
        };
        if fault.error().kind() != ErrorKind::Unavailable || start.elapsed() >= ANSWER_TIMEOUT {
            return Err(fault);
        }
        std::thread::sleep(PAUSE);
    }
}

/// Waits until at most `left` records are on their way, for as long as they keep arriving.
pub(super) fn deliver(producer: &BaseProducer<Listener>, left: i32) -> Result<(), Fault> {
    let (mut waiting, mut since) = (producer.in_flight_count(), Instant::now());
    loop {
        if let Some(error) = producer.context().with(|heard| heard.undelivered.take()) {
            return Err(fault(producer.client(), error));
        }
        if waiting <= left {
            return Ok(());
        }
        if since.elapsed() >= ANSWER_TIMEOUT {
            return Err(fault(producer.client(), KafkaError::Flush(Code::OperationTimedOut)));
        }
        producer.poll(MOMENT);
        let now_waiting = producer.in_flight_count();
        if now_waiting < waiting {
            (waiting, since) = (now_waiting, Instant::now());
        }
    }
}

pub(super) fn code_of(error: &KafkaError) -> Code {
    match error {
        KafkaError::AdminOp(code) => *code,
        KafkaError::PartitionEOF(_) => Code::PartitionEOF,
        other => other.rdkafka_error_code().unwrap_or(Code::Fail),
    }
}

/// Whether no wait will let us in.
pub(super) fn is_denial(code: Code) -> bool {
    matches!(
        code,
        Code::Authentication
            | Code::SaslAuthenticationFailed
            | Code::SSL
            | Code::TopicAuthorizationFailed
            | Code::ClusterAuthorizationFailed
            | Code::TransactionalIdAuthorizationFailed
    )
}

pub(super) fn fault(client: &Client<Listener>, error: KafkaError) -> Fault {
    let complaint = client.context().with(|heard| heard.complaint.clone());
    let denial = complaint.clone().filter(|&(code, _)| is_denial(code));
    let (code, cause) = client.fatal_error().or(denial).unwrap_or_else(|| match &error {
        KafkaError::Transaction(error) => (error.code(), error.string()),
        other => (code_of(other), code_of(other).to_string()),
    });
    let fault = match code {
        // The broker says the same of a transaction that it gave up on, so only the stored epoch can tell.
        Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch => Fault::moved(),
        _ if is_denial(code) => {
            Fault::refused(cause).advise("check the TLS and SASL properties, and the user's rights")
        }
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => Fault::failed(cause).advise(
            "raise the topic's max.message.bytes, or set batch.size below it in the config file",
        ),
        Code::InvalidTransactionTimeout => {
            Fault::refused(cause).advise("lower transaction.timeout.ms in the config file")
        }
        Code::InvalidReplicationFactor => {
            Fault::refused(cause).advise(crate::Remedy::CheckReplicas)
        }
        Code::InvalidTopic | Code::InvalidConfig | Code::InvalidRecord | Code::PolicyViolation => {
            Fault::refused(cause).advise("check the topic's settings, or choose another prefix")
        }
        Code::OperationTimedOut | Code::MessageTimedOut | Code::BrokerTransportFailure => {
            let more = complaint.map(|(_, reason)| format!(": {reason}")).unwrap_or_default();
            Fault::unavailable(format_args!("Kafka does not answer{more}"))
        }
        _ => Fault::unavailable(cause),
    };
    fault.caused_by(error)
}
