//! librdkafka's settings: our defaults, then the user's file, then what the guarantees rest on.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;

use super::address::KafkaAddress;
use crate::error::Fault;

const FILE_LIMIT: u64 = 1 << 20;

const DEFAULTS: &[(&str, &str)] = &[
    ("client.id", "mvcc-log"),
    // Java's partitioner, so that a key has the same partition as in other producers' topics.
    ("partitioner", "murmur2_random"),
    // High enough not to matter, since each record is checked against its topic's own limit.
    ("message.max.bytes", "100000000"),
    ("batch.size", "262144"),
    // What is queued has to reach the brokers well within a transaction's time.
    ("queue.buffering.max.kbytes", "131072"),
    ("reconnect.backoff.max.ms", "1000"),
    ("retry.backoff.ms", "20"),
    ("socket.nagle.disable", "true"),
    ("fetch.wait.max.ms", "10"),
];

/// A file that is shared with other clients may set these, so they are overruled and not refused.
const FIXED: &[(&str, &str)] = &[
    ("allow.auto.create.topics", "false"),
    ("delivery.report.only.error", "true"),
    ("enable.auto.commit", "false"),
    ("enable.partition.eof", "true"),
    ("auto.offset.reset", "earliest"),
    ("isolation.level", "read_committed"),
];

/// The settings of a client, with its `own` last. The file is read each time, so renewed credentials need no restart.
pub(super) fn of(address: &KafkaAddress, own: &[(&str, &str)]) -> Result<ClientConfig, Fault> {
    let text = address.config.as_deref().map(read).transpose()?.unwrap_or_default();
    let mut config = ClientConfig::new();
    // A built-in OpenSSL does not know where this system keeps its certificates, so librdkafka has to look.
    let are_named = ["SSL_CERT_FILE", "SSL_CERT_DIR"].map(std::env::var_os) != [None, None];
    if cfg!(feature = "kafka-static") && !are_named {
        config.set("ssl.ca.location", "probe");
    }
    for &(name, value) in DEFAULTS.iter().chain(&parse(&text)?).chain(FIXED).chain(own) {
        config.set(name, value);
    }
    config.remove("metadata.broker.list").set("bootstrap.servers", address.servers());
    config.set_log_level(RDKafkaLogLevel::Debug);
    Ok(config)
}

/// A secret may have been given in place of the file, so the path is not shown.
fn read(path: &Path) -> Result<String, Fault> {
    let mut text = String::new();
    let read =
        File::open(path).and_then(|file| file.take(FILE_LIMIT + 1).read_to_string(&mut text));
    match read {
        Ok(len) if len as u64 <= FILE_LIMIT => Ok(text),
        Ok(_) => Err(unusable(format_args!("it is over the limit of {FILE_LIMIT} bytes"))),
        Err(cause) => Err(unusable(cause)),
    }
}

/// A line that is not understood may be a secret, so an error has only its number.
fn parse(text: &str) -> Result<Vec<(&str, &str)>, Fault> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').split('\n').map(str::trim));
    let lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with(['#', '!']));
    let property = |(number, line): (usize, _)| {
        let at_line = |cause: &str| unusable(format_args!("line {number}: {cause}"));
        let (name, value) =
            str::split_once(line, '=').ok_or_else(|| at_line("it is not NAME=VALUE"))?;
        let (name, value) = (name.trim(), value.trim());
        if name == "transactional.id" {
            return Err(at_line("the transactional id comes from the prefix"));
        }
        match ClientConfig::new().set(name, value).create_native_config() {
            Ok(_) => Ok((name, value)),
            Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_INVALID, cause, ..)) => {
                Err(at_line(&cause))
            }
            Err(_) => Err(at_line("librdkafka has no such property")),
        }
    };
    lines.map(property).collect()
}

fn unusable(cause: impl std::fmt::Display) -> Fault {
    Fault::refused(format_args!("cannot use the config file: {cause}"))
        .advise("give a UTF-8 file with one of librdkafka's properties on each line")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it_and_no_error_quotes_a_secret() {
        let saved =
            "\u{feff}# ours\r\n\r\n  sasl.username = app \r\n! too\r\nsasl.password=a=#b\r\n";
        assert_eq!(parse(saved).unwrap(), [("sasl.username", "app"), ("sasl.password", "a=#b")]);
        for bad in [
            "s3cret",
            "s3cret==",
            "sasl.pasword=s3cret",
            "transactional.id=s3cret",
            "sasl.password=s3cret\0",
        ] {
            let shown = parse(&format!("\n{bad}")).unwrap_err().about("it").to_string();
            assert!(shown.contains("line 2") && !shown.contains("s3cret"), "{shown}");
        }
    }
}
