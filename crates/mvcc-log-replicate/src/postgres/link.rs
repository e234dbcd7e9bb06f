//! The connection: blocking calls that cannot hang, and one load that runs while the next is prepared.

use std::error::Error as _;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_postgres::config::{ChannelBinding, SslMode, TargetSessionAttrs};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, Row};

use super::PostgresAddress;
use super::layout::quoted;
use super::tls::{self, Security};
use crate::error::Fault;
use crate::net::{Reactor, Server, with_causes};
use crate::{ErrorKind, Remedy};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// After so long without an answer, a second connection asks whether the server is still at work.
const PATIENCE: Duration = Duration::from_secs(15);
const LAST_CHANCE: Duration = Duration::from_secs(1);
/// The keepalives make the server drop a vanished replicator, and with it the lock that its successor waits for.
const SETTINGS: &str = "
    SET search_path = pg_catalog; SET lock_timeout = '30s'; SET statement_timeout = 0; SET row_security = off;
    SET default_transaction_isolation = 'read committed'; SET jit = off;
    SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3";

pub(super) type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

pub(super) struct Link {
    pub(super) address: PostgresAddress,
    client: Arc<Client>,
    server: Server,
    backend: i32,
    running: Option<JoinHandle<Result<(), Fault>>>,
    reactor: Reactor,
}

impl Link {
    pub(super) fn open(address: &PostgresAddress) -> Result<Self, Fault> {
        address.check_schema()?;
        let reactor = Reactor::new()?;
        let mut outcome = Err(Fault::refused("it names no host"));
        for server in &address.servers {
            outcome = connect(&reactor, address, server).map(|client| (client, server.clone()));
            let is_unavailable = |fault: &Fault| fault.error().kind() == ErrorKind::Unavailable;
            if !outcome.as_ref().is_err_and(is_unavailable) {
                break;
            }
            tracing::info!(%server, "the server is out of reach");
        }
        let (client, server) = outcome?;
        let mut link = Self {
            address: address.clone(),
            client: client.into(),
            server,
            backend: 0,
            running: None,
            reactor,
        };
        link.run(SETTINGS)?;
        let facts =
            link.query_one("SELECT pg_backend_pid(), current_setting('server_encoding')", &[])?;
        link.backend = facts.try_get(0)?;
        tracing::info!(server = %link.server, backend = link.backend, "connected to PostgreSQL");
        match facts.try_get(1)? {
            "UTF8" | "SQL_ASCII" => Ok(link),
            other => Err(Fault::refused(format_args!(
                "its encoding is {other}, which cannot hold all text"
            ))
            .advise("use a database with ENCODING 'UTF8'")),
        }
    }

    /// A table of the replica's schema, for use in a statement.
    pub(super) fn qualified(&self, name: &str) -> String {
        format!("{}.{}", quoted(&self.address.schema), quoted(name))
    }

    /// The client, once the running load has ended.
    pub(super) fn client(&mut self) -> Result<Arc<Client>, Fault> {
        if let Some(running) = self.running.take() {
            self.wait(running)?.map_err(Fault::failed)??;
        }
        Ok(self.client.clone())
    }

    /// Starts a load. Its failure is that of the next call.
    pub(super) fn start<F>(&mut self, load: impl FnOnce(Arc<Client>) -> F) -> Result<(), Fault>
    where
        F: Future<Output = Result<(), Fault>> + Send + 'static,
    {
        let client = self.client()?;
        self.running = Some(self.reactor.spawn(load(client)));
        Ok(())
    }

    pub(super) fn run(&mut self, statements: &str) -> Result<(), Fault> {
        let client = self.client()?;
        Ok(self.wait(client.batch_execute(statements))??)
    }

    pub(super) fn execute(
        &mut self,
        statement: &str,
        parameters: Parameters<'_>,
    ) -> Result<u64, Fault> {
        let client = self.client()?;
        Ok(self.wait(client.execute(statement, parameters))??)
    }

    pub(super) fn query(
        &mut self,
        statement: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, Fault> {
        let client = self.client()?;
        Ok(self.wait(client.query(statement, parameters))??)
    }

    pub(super) fn query_one(
        &mut self,
        statement: &str,
        parameters: Parameters<'_>,
    ) -> Result<Row, Fault> {
        let client = self.client()?;
        Ok(self.wait(client.query_one(statement, parameters))??)
    }

    /// A statement on a large table may take any time, so the wait goes on while the server says that it is working.
    pub(super) fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T, Fault> {
        let mut work = pin!(work);
        loop {
            match self.reactor.within(PATIENCE, &mut work) {
                Err(_) if self.is_at_work() => tracing::info!(
                    backend = self.backend,
                    "the server is still at work on a statement"
                ),
                Err(silence) => {
                    return self.reactor.within(LAST_CHANCE, &mut work).or(Err(silence));
                }
                done => return done,
            }
        }
    }

    fn is_at_work(&self) -> bool {
        let ask = "SELECT FROM pg_catalog.pg_stat_activity
                   WHERE pid = $1 AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'";
        connect(&self.reactor, &self.address, &self.server).is_ok_and(|second| {
            matches!(
                self.reactor.within(CONNECT_TIMEOUT, second.execute(ask, &[&self.backend])),
                Ok(Ok(1))
            )
        })
    }
}

fn connect(reactor: &Reactor, address: &PostgresAddress, server: &Server) -> Result<Client, Fault> {
    let url = &address.url;
    let invalid = |name: &str| {
        Fault::refused(format_args!("its {name} is not valid")).advise("see libpq's values for it")
    };
    let mut config = Config::new();
    config.host(&server.host).port(server.port).user(&address.user).dbname(&address.database);
    config.application_name(url.get("application_name").unwrap_or("mvcc-log"));
    config.keepalives_idle(Duration::from_secs(30));
    if let Some(password) = address.password(server)? {
        config.password(password);
    }
    if let Some(options) = url.get("options") {
        config.options(options);
    }
    config.channel_binding(match url.get("channel_binding") {
        Some("disable") => ChannelBinding::Disable,
        None | Some("prefer") => ChannelBinding::Prefer,
        Some("require") => ChannelBinding::Require,
        Some(_) => return Err(invalid("channel_binding")),
    });
    config.target_session_attrs(match url.get("target_session_attrs") {
        None | Some("any") => TargetSessionAttrs::Any,
        Some("read-write" | "primary") => TargetSessionAttrs::ReadWrite,
        Some("read-only" | "standby") => TargetSessionAttrs::ReadOnly,
        Some(_) => return Err(invalid("target_session_attrs")),
    });
    let timeout = match url.get("connect_timeout").map(str::parse::<u32>) {
        None | Some(Ok(0)) => CONNECT_TIMEOUT,
        Some(seconds) => {
            Duration::from_secs(seconds.map_err(|_| invalid("connect_timeout"))?.into())
        }
    };
    let security = if server.host.starts_with('/') { Security::Disable } else { address.security };
    let tls = tls::connector(url, security)?;
    let mut attempt = |mode| reactor.within(timeout, config.ssl_mode(mode).connect(tls.clone()));
    let connected = match security {
        Security::Disable => attempt(SslMode::Disable)?,
        Security::Prefer => match attempt(SslMode::Prefer)? {
            // The handshake failed, or the server admits this client only without TLS.
            Err(first)
                if is_tls_failure(&first)
                    || first.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) =>
            {
                attempt(SslMode::Disable)?.or(Err(first))
            }
            other => other,
        },
        _ => attempt(SslMode::Require)?,
    };
    let (client, connection) = connected.map_err(|error| match Fault::from(error) {
        fault if fault.error().kind() == ErrorKind::Failed => {
            fault.into_refusal().advise("check the URL, the password and the TLS settings")
        }
        fault => fault,
    })?;
    reactor.spawn(connection);
    Ok(client)
}

fn io_cause(error: &tokio_postgres::Error) -> Option<&std::io::Error> {
    error.source()?.downcast_ref()
}

fn is_tls_failure(error: &tokio_postgres::Error) -> bool {
    io_cause(error)
        .and_then(|cause| cause.get_ref())
        .is_some_and(|cause| cause.is::<rustls::Error>())
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(reported) = error.as_db_error() else {
            let cause = with_causes(&error);
            let is_lost =
                error.is_closed() || (io_cause(&error).is_some() && !is_tls_failure(&error));
            let fault = if is_lost {
                Self::unavailable(cause)
            } else {
                Self::failed(cause).advise(Remedy::Resync)
            };
            return fault.caused_by(error);
        };
        // An error's detail may quote a row. So the error is not kept as the source, and its detail is left out unless
        // it is known to name objects only.
        let (code, cause) = (reported.code().code(), reported.message());
        let (kind, remedy) = match (code.get(..2).unwrap_or_default(), code) {
            ("08" | "57", _) => return Self::unavailable(cause),
            ("53" | "58", _) => (
                ErrorKind::Unavailable,
                "check the server's disk, memory and limits, and run again".into(),
            ),
            ("40", _) | (_, "55P03") => (
                ErrorKind::Unavailable,
                "end the session that holds the lock, and run again".into(),
            ),
            (_, "25006") => (ErrorKind::Unavailable, "give the primary server".into()),
            ("28", _) => (
                ErrorKind::Refused,
                "check the user, the password and the server's pg_hba.conf".into(),
            ),
            ("3D", _) => (ErrorKind::Refused, "create it, or give another".into()),
            (_, "42939") => (ErrorKind::Refused, Remedy::OtherSchema),
            (_, "42501") => (ErrorKind::Refused, Remedy::GrantOrOtherSchema),
            (_, "42P07" | "42710") => (ErrorKind::Failed, Remedy::RenameOrExclude),
            ("54", _) => (ErrorKind::Failed, Remedy::Exclude),
            ("2B", _) => {
                let detail = reported.detail().unwrap_or_default().replace('\n', ", ");
                return Self::failed(format_args!("{cause} ({detail})"))
                    .advise("drop those, and run again");
            }
            _ => (ErrorKind::Failed, Remedy::Resync),
        };
        Self::new(kind, cause).advise(remedy)
    }
}
