//! One attempt to log in to one server.

use std::time::Duration;

use tokio_postgres::Client;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;

use super::address::{Endpoint, PostgresAddress};
use super::fault::is_tls_failure;
use super::parameters;
use super::tls::{self, Security};
use crate::ErrorKind;
use crate::error::Fault;
use crate::net::Reactor;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Failure {
    pub(super) fault: Fault,
    /// Whether the server answered, and refused the login.
    pub(super) is_turned_away: bool,
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { fault, is_turned_away: false }
    }
}

pub(super) fn connect(
    reactor: &Reactor,
    address: &PostgresAddress,
    endpoint: &Endpoint,
) -> Result<Client, Failure> {
    let server = &endpoint.server;
    let mut config = parameters::config(&address.url).map_err(Fault::refused)?;
    config.host(&server.host).port(server.port).user(&address.user).dbname(&address.database);
    if let Some(ip) = endpoint.address {
        config.hostaddr(ip);
    }
    if let Some(password) = address.password(server)? {
        config.password(password);
    }
    let timeout = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
    let is_socket = server.host.starts_with('/') && endpoint.address.is_none();
    let security = if is_socket { Security::Disable } else { address.security };
    let tls = tls::connector(&address.url, security)?;
    let mut attempt = |mode| reactor.within(timeout, config.ssl_mode(mode).connect(tls.clone()));
    let connected = match security {
        Security::Disable => attempt(SslMode::Disable)?,
        Security::Prefer => match attempt(SslMode::Prefer)? {
            // The server may admit this client only without TLS. A failed handshake is no reason for plain text,
            // since libpq's might have succeeded.
            Err(first) if first.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) => {
                attempt(SslMode::Disable)?.or(Err(first))
            }
            other => other,
        },
        _ => attempt(SslMode::Require)?,
    };
    let (client, connection) = connected.map_err(|error| {
        let is_turned_away = error.as_db_error().is_some();
        let step = if security == Security::Prefer && is_tls_failure(&error) {
            "check the server's TLS settings, or allow plain text with sslmode=disable"
        } else {
            "check the URL, the password and the TLS settings"
        };
        let fault = match Fault::from(error) {
            fault if fault.kind() == ErrorKind::Failed => fault.into_refusal().advise(step),
            fault => fault,
        };
        Failure { fault, is_turned_away }
    })?;
    reactor.spawn(connection);
    Ok(client)
}
