//! What each of librdkafka's clients needs: its background errors, waits with a limit, and our kind for each error.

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

/// The limit for one answer, with librdkafka's own retries. It outlasts the election of a new leader.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// The wait before a call is tried again.
pub(super) const PAUSE: Duration = Duration::from_millis(10);
pub(super) const POLL_TIME: Duration = Duration::from_millis(1);

/// Collects librdkafka's background errors. A call that fails because of one says only that it timed out.
#[derive(Default)]
pub(super) struct ErrorListener(Mutex<ReportedErrors>);

#[derive(Default, Clone)]
pub(super) struct ReportedErrors {
    /// The latest connection error.
    pub(super) connection: Option<(Code, String)>,
    pub(super) is_all_down: bool,
    /// The error of the first record that could not be delivered.
    pub(super) undelivered: Option<KafkaError>,
}

impl ErrorListener {
    pub(super) fn with<T>(&self, look: impl FnOnce(&mut ReportedErrors) -> T) -> T {
        look(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl ClientContext for ErrorListener {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        // Producers and consumers get one set of properties, and each warns of those that are the other's.
        if facility != "CONFWARN" {
            tracing::debug!(facility, "librdkafka: {message}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.with(|errors| match code_of(&error) {
            Code::AllBrokersDown => errors.is_all_down = true,
            Code::PartitionEOF | Code::GroupAuthorizationFailed => {}
            code => errors.connection = Some((code, reason.to_owned())),
        });
    }
}

impl ConsumerContext for ErrorListener {}

impl ProducerContext for ErrorListener {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.with(|errors| _ = errors.undelivered.get_or_insert_with(|| error.clone()));
        }
    }
}

pub(super) fn create<T: FromClientConfigAndContext<ErrorListener>>(
    config: &ClientConfig,
) -> Result<T, Fault> {
    config.create_with_context(ErrorListener::default()).map_err(|error| {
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
pub(super) fn retry<T>(
    client: &Client<ErrorListener>,
    mut call: impl FnMut() -> KafkaResult<Option<T>>,
) -> Result<T, Fault> {
    let start = Instant::now();
    loop {
        let fault = match call() {
            Ok(Some(done)) => return Ok(done),
            Ok(None) => Fault::silent(ANSWER_TIMEOUT),
            Err(error) => fault(client, error),
        };
        if fault.kind() != ErrorKind::Unavailable || start.elapsed() >= ANSWER_TIMEOUT {
            return Err(fault);
        }
        std::thread::sleep(PAUSE);
    }
}

/// Waits until at most `left` records are on their way, for as long as they keep arriving.
pub(super) fn deliver(producer: &BaseProducer<ErrorListener>, left: i32) -> Result<(), Fault> {
    let (mut waiting, mut since) = (producer.in_flight_count(), Instant::now());
    loop {
        if let Some(error) = producer.context().with(|errors| errors.undelivered.take()) {
            return Err(fault(producer.client(), error));
        }
        if waiting <= left {
            return Ok(());
        }
        if since.elapsed() >= ANSWER_TIMEOUT {
            return Err(fault(producer.client(), KafkaError::Flush(Code::OperationTimedOut)));
        }
        producer.poll(POLL_TIME);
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

/// Whether the broker has refused access, which no retry changes.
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

pub(super) fn fault(client: &Client<ErrorListener>, error: KafkaError) -> Fault {
    let complaint = client.context().with(|errors| errors.connection.clone());
    let denial = complaint.clone().filter(|&(code, _)| is_denial(code));
    let (code, cause) = client.fatal_error().or(denial).unwrap_or_else(|| match &error {
        KafkaError::Transaction(error) => (error.code(), error.string()),
        other => (code_of(other), code_of(other).to_string()),
    });
    let fault = match code {
        // A transaction that timed out gets these codes too, so only the stored epoch shows a takeover.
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
