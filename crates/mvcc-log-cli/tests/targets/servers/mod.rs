//! Real servers on loopback, each in a temporary folder, and stopped when dropped.

#[cfg(feature = "kafka")]
pub(crate) mod kafka;
mod nats;
mod postgres;

use std::path::Path;
use std::process::Command;

pub(crate) use self::nats::Nats;
pub(crate) use self::postgres::{Postgres, free_port};

/// Writes `ca.pem`, an unrelated `other-ca.pem`, and under the first `server` (for 127.0.0.1 only) and `client`
/// (for the user `app`), each as `.pem` and `.key`.
pub(crate) fn make_certificates(folder: &Path) {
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

pub(crate) fn openssl(folder: &Path, arguments: &str) {
    postgres::succeed(
        Command::new("openssl").args(arguments.split_whitespace()).current_dir(folder),
    );
}
