//! Real servers on loopback, each in a temporary folder, and stopped when dropped. [`sinks`] reads the targets in them.
//!
//! This is apart from the testkit because Cargo unifies features, so every crate's tests would link the drivers.
#![allow(missing_docs, reason = "the names say it")]

#[cfg(feature = "kafka")]
pub mod kafka;
mod nats;
mod postgres;
pub mod sinks;

use std::path::Path;
use std::process::Command;

#[cfg(feature = "kafka")]
pub use rdkafka;

pub use self::nats::Nats;
pub use self::postgres::{Postgres, free_port, succeed};

/// Writes `ca.pem`, an unrelated `other-ca.pem`, and under the first `server` (for 127.0.0.1 only) and `client`
/// (for the user `app`), each as `.pem` and `.key`.
pub fn make_certificates(folder: &Path) {
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, subject, more) in [
        ("ca", "ca", ""),
        ("other-ca", "other", ""),
        ("server", "server", signed),
        ("client", "app", signed),
    ] {
        let arguments = format!(
            "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={subject} -keyout {name}.key -out {name}.pem {more}"
        );
        openssl(folder, &arguments);
    }
}

pub fn openssl(folder: &Path, arguments: &str) {
    succeed(Command::new("openssl").args(arguments.split_whitespace()).current_dir(folder));
}
