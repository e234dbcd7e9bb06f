//! libpq's connection parameters. Each is honoured or refused, so that no demand for security goes unmet.

use std::path::PathBuf;
use std::time::Duration;

use tokio_postgres::Config;

use crate::net::{Url, with_causes};

/// Each parameter with its variable, which is empty if libpq has none.
pub(super) const PARAMETERS: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("service", "PGSERVICE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("gssencmode", "PGGSSENCMODE"),
    ("ssl", ""),
    ("requiressl", "PGREQUIRESSL"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("keepalives", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("keepalives_count", ""),
    ("tcp_user_timeout", ""),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("fallback_application_name", ""),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
];

const TLS_VERSIONS: &[&str] = &["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
/// Parameters of which only these values can be honoured, and what to do about any other.
const LIMITED: &[(&str, &[&str], &str)] = &[
    ("service", &[], "put the service's settings in the URL"),
    ("require_auth", &[], "channel_binding=require admits only SCRAM over TLS"),
    ("requirepeer", &[], "guard the socket's folder instead"),
    ("gssencmode", &["disable", "prefer"], "encrypt with sslmode=require instead"),
    ("ssl", &["true"], "use sslmode"),
    ("sslcrldir", &[], "put the lists in one file, and give it as sslcrl"),
    ("sslcertmode", &["disable", "allow"], "let the server's pg_hba.conf demand the certificate"),
    ("sslsni", &["0", "1"], "give 0 or 1"),
    ("ssl_min_protocol_version", TLS_VERSIONS, "give TLSv1.2 or TLSv1.3"),
    ("ssl_max_protocol_version", TLS_VERSIONS, "give TLSv1.2 or TLSv1.3"),
    ("min_protocol_version", &["3.0"], "only protocol 3.0 is spoken"),
];

/// Those that tokio-postgres parses.
const PASSED_ON: [&str; 12] = [
    "channel_binding",
    "sslnegotiation",
    "connect_timeout",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "options",
    "application_name",
    "target_session_attrs",
    "load_balance_hosts",
];

pub(super) fn check(url: &Url) -> Result<(), String> {
    for &(name, variable) in PARAMETERS {
        let limit = LIMITED.iter().find(|(limited, ..)| *limited == name);
        if let Some((value, (_, honoured, step))) = url.get(name).zip(limit)
            && !honoured.contains(&value)
        {
            let variable =
                if variable.is_empty() { String::new() } else { format!(" ({variable})") };
            return Err(format!("its {name}{variable} cannot be honoured, so remove it; {step}"));
        }
    }
    config(url).map(drop)
}

/// The driver's settings, but for where the server is, who connects and whether TLS is used.
pub(super) fn config(url: &Url) -> Result<Config, String> {
    let setting = |name: &str| {
        let (name, value) = match (name, url.get(name)?) {
            ("keepalives_count", count) => ("keepalives_retries", count),
            ("target_session_attrs", "primary") => (name, "read-write"),
            ("target_session_attrs", "standby") => (name, "read-only"),
            ("target_session_attrs", "prefer-standby") => (name, "any"),
            same => same,
        };
        Some(format!("{name}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'")))
    };
    let mut config: Config = PASSED_ON
        .into_iter()
        .filter_map(setting)
        .collect::<String>()
        .parse()
        .map_err(|error| format!("{}; see libpq's values for it", with_causes(&error)))?;
    if config.get_application_name().is_none() {
        config.application_name(url.get("fallback_application_name").unwrap_or("mvcc-log"));
    }
    if url.get("keepalives_idle").is_none() {
        config.keepalives_idle(Duration::from_secs(30));
    }
    Ok(config)
}

/// The path of a file under the home folder, if it is there.
pub(super) fn in_home(name: &str) -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(name)).filter(|path| path.exists())
}
