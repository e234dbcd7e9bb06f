use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::compare::Comparable;
use crate::{ErrorKind, ReplicateError, SqliteTarget, Target};

const SCHEMES: [&str; 5] = ["postgres", "postgresql", "nats", "tls", "kafka"];
#[cfg(not(feature = "kafka"))]
const NO_KAFKA: &str = "this build has no kafka:// target; build with `--features kafka`, which needs make, pkg-config and OpenSSL's headers";

/// Where a built-in target is. Neither `Display` nor `Debug` shows a password.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Address {
    /// A SQLite file.
    Sqlite(PathBuf),
    /// A schema in a PostgreSQL database: `postgres://` or `postgresql://`.
    #[cfg(feature = "postgres")]
    Postgres(crate::PostgresAddress),
    /// A NATS JetStream stream: `nats://` or `tls://`.
    #[cfg(feature = "nats")]
    Nats(crate::NatsAddress),
    /// Kafka topics: `kafka://`.
    #[cfg(feature = "kafka")]
    Kafka(crate::KafkaAddress),
}

impl Address {
    /// A URL of a supported scheme, or else a path. What a URL leaves out comes from the environment.
    pub fn parse(text: &OsStr) -> Result<Self, ReplicateError> {
        let lossy = text.to_string_lossy();
        let scheme = lossy.split_once(':').map(|(scheme, _)| scheme.trim().to_ascii_lowercase());
        let scheme = scheme.filter(|scheme| SCHEMES.contains(&scheme.as_str()));
        if scheme.is_none() && !lossy.contains("://") && !lossy.contains("password=") {
            return Ok(Self::Sqlite(text.into()));
        }
        let parsed = match (scheme.as_deref(), text.to_str()) {
            #[cfg(feature = "postgres")]
            (Some("postgres" | "postgresql"), Some(url)) => {
                crate::PostgresAddress::parse(url).map(Self::Postgres)
            }
            #[cfg(feature = "nats")]
            (Some("nats" | "tls"), Some(url)) => crate::NatsAddress::parse(url).map(Self::Nats),
            #[cfg(feature = "kafka")]
            (Some("kafka"), Some(url)) => crate::KafkaAddress::parse(url).map(Self::Kafka),
            #[cfg(not(feature = "kafka"))]
            (Some("kafka"), Some(_)) => Err(NO_KAFKA.into()),
            (Some(scheme), Some(_)) => Err(format!("this build has no {scheme}:// target; build with the default features")),
            _ => Err("there is no such target; give a file's path, or a postgres://, nats:// or kafka:// URL".into()),
        };
        // Text that is refused is never shown: nothing tells which part of it is the password.
        parsed.map_err(|why| ReplicateError::new(ErrorKind::Refused, "the target", why))
    }

    /// The file, if the target is one.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Sqlite(path) => Some(path),
            #[cfg(any(feature = "kafka", feature = "nats", feature = "postgres"))]
            _ => None,
        }
    }

    /// The target, which can move to another thread. Nothing is opened before its first use.
    pub fn target(&self) -> Box<dyn Target + Send> {
        match self {
            Self::Sqlite(path) => Box::new(SqliteTarget::new(path)),
            #[cfg(feature = "postgres")]
            Self::Postgres(address) => Box::new(crate::postgres::PostgresTarget::new(address)),
            #[cfg(feature = "nats")]
            Self::Nats(address) => Box::new(crate::nats::NatsTarget::new(address)),
            #[cfg(feature = "kafka")]
            Self::Kafka(address) => Box::new(crate::kafka::KafkaTarget::new(address)),
        }
    }

    /// The target, if it holds tables.
    pub(crate) fn comparable(&self) -> Option<Box<dyn Comparable>> {
        match self {
            Self::Sqlite(path) => Some(Box::new(SqliteTarget::new(path))),
            #[cfg(feature = "postgres")]
            Self::Postgres(address) => {
                Some(Box::new(crate::postgres::PostgresTarget::new(address)))
            }
            #[cfg(any(feature = "kafka", feature = "nats"))]
            _ => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_an_address_shows_its_password() {
        let passwords = [
            "s3cret",
            "s3@cret",
            "s3/cret",
            "12/s3cret",
            "s3?cret",
            "s3#cret",
            "s3&cret",
            "s3%cret",
            "s3:cret",
        ];
        let shapes = [
            "postgres://u:PW@127.0.0.1/db",
            "POSTGRESQL://u:PW@127.0.0.1:5/db?sslmode=what",
            "postgres://127.0.0.1/db?password=PW",
            "postgres:/u:PW@127.0.0.1/db",
            "postgresql+psycopg://u:PW@127.0.0.1/db",
            "jdbc:postgresql://127.0.0.1/db?password=PW",
            "host=127.0.0.1 password=PW",
            "nats://u:PW@127.0.0.1/S",
            "tls://PW@127.0.0.1/S",
            "nats://127.0.0.1/S?token=PW",
            "nats://u:PW@127.0.0.1:1,nats://u:PW@127.0.0.1:2/S",
            "kafka://u:PW@127.0.0.1/p",
            "kafka://127.0.0.1/p?password=PW",
            "mysql://u:PW@127.0.0.1/db",
        ];
        for (shape, password) in shapes.iter().flat_map(|shape| passwords.map(|word| (shape, word)))
        {
            let shown = match Address::parse(shape.replace("PW", password).as_ref()) {
                Ok(address) => format!("{address} {address:?}"),
                Err(error) => format!("{error} {error:?}"),
            };
            assert!(!shown.contains("s3") && !shown.contains("cret"), "{shape}: {shown}");
        }
    }
}
