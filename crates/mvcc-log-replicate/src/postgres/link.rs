//! The connection: blocking calls that cannot hang, and one load that runs while the next is prepared.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvcc_log_cdc::{Table, quoted};
use tokio::task::JoinHandle;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use super::address::{Endpoint, PostgresAddress};
use super::connect::{CONNECT_TIMEOUT, connect};
use super::layout::Layout;
use super::types::Mapping;
use super::types::assumptions::Assumptions;
use crate::error::Fault;
use crate::net::Reactor;
use crate::{ErrorKind, Event};

/// After so long without an answer, a second connection asks whether the server is still at work.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// How long a statement may take on a server that answers, but admits no second connection.
const UNCHECKED_LIMIT: Duration = Duration::from_secs(3600);
const GRACE_TIME: Duration = Duration::from_secs(1);
/// The keepalives make the server drop a vanished replicator, and with it the lock that its successor waits for.
/// Older servers lack some of the timeouts.
const SETTINGS: &str = "
    SET lock_timeout = '30s'; SET row_security = off;
    SET default_transaction_isolation = 'read committed'; SET jit = off;
    SET extra_float_digits = 3; SET DateStyle = ISO; SET bytea_output = hex;
    SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3;
    SELECT set_config(name, '0', false)
    FROM unnest(ARRAY['statement_timeout', 'transaction_timeout', 'idle_in_transaction_session_timeout',
                      'idle_session_timeout']) name
    WHERE current_setting(name, true) IS NOT NULL";

/// Our search path, which keeps another role's function or operator from replacing a built-in one.
const OWN_PATH: &str = "pg_catalog, pg_temp";

type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// What the open transaction has to tell the user once it commits.
#[derive(Default)]
pub(super) struct Report {
    pub(super) events: Vec<Event>,
    /// How many values it has parked.
    pub(super) parked: u64,
    /// The tables that the source has dropped, and that it has kept for the user's additions.
    pub(super) retired: Vec<String>,
}

pub(super) struct Link {
    pub(super) address: PostgresAddress,
    pub(super) mapping: Mapping,
    pub(super) assumptions: Assumptions,
    pub(super) report: Report,
    /// Whether table names stand for temporary tables, while a snapshot is loaded beside the replica's own.
    pub(super) is_scratch: bool,
    client: Arc<Client>,
    server: Endpoint,
    backend: i32,
    /// The search path that the role has, for the functions of the user's triggers.
    users_path: String,
    running: Option<JoinHandle<Result<(), Fault>>>,
    reactor: Reactor,
}

impl Link {
    pub(super) fn open(address: &PostgresAddress) -> Result<Self, Fault> {
        address.check_schema()?;
        let reactor = Reactor::new()?;
        let mut outcome = Err(Fault::refused("it names no host"));
        for server in &address.servers {
            let connected = connect(&reactor, address, server).map_err(|failure| failure.fault);
            outcome = connected.map(|client| (client, server.clone()));
            let is_unavailable = |fault: &Fault| fault.kind() == ErrorKind::Unavailable;
            if !outcome.as_ref().is_err_and(is_unavailable) {
                break;
            }
            tracing::info!(server = %server.server, "the server is out of reach");
        }
        let (client, server) = outcome?;
        let mut link = Self {
            address: address.clone(),
            mapping: Mapping::default(),
            assumptions: Assumptions::default(),
            report: Report::default(),
            is_scratch: false,
            client: client.into(),
            server,
            backend: 0,
            users_path: String::new(),
            running: None,
            reactor,
        };
        let path = link.query_one("SHOW search_path", &[])?;
        let path = ["pg_catalog", path.try_get(0)?, "pg_temp"];
        link.users_path =
            path.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ");
        link.run(&format!("SET search_path = {OWN_PATH}; {SETTINGS}"))?;
        let facts =
            link.query_one("SELECT pg_backend_pid(), current_setting('server_encoding')", &[])?;
        link.backend = facts.try_get(0)?;
        tracing::info!(server = %link.server.server, backend = link.backend, "connected to PostgreSQL");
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
        let schema = if self.is_scratch { "pg_temp" } else { &self.address.schema };
        format!("{}.{}", quoted(schema), quoted(name))
    }

    pub(super) fn layout(&self, table: &Arc<Table>) -> Result<Layout, Fault> {
        Layout::of(table, &self.mapping.types)
    }

    pub(super) fn has_table(&mut self, name: &str) -> Result<bool, Fault> {
        self.exists("SELECT WHERE to_regclass($1) IS NOT NULL", &[&self.qualified(name)])
    }

    pub(super) fn rename(&mut self, table: &str, to: &str) -> Result<(), Fault> {
        self.run(&format!("ALTER TABLE {} RENAME TO {}", self.qualified(table), quoted(to)))
    }

    /// Runs `work` under a savepoint. If the server refuses it, it is undone and the inner error says why.
    pub(super) fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<Result<T, Fault>, Fault> {
        self.run("SAVEPOINT attempt")?;
        match work(self) {
            Err(fault) if fault.kind() == ErrorKind::Unavailable => Err(fault),
            Err(fault) => self.run("ROLLBACK TO attempt; RELEASE attempt").map(|()| Err(fault)),
            done => self.run("RELEASE attempt").map(|()| done),
        }
    }

    /// Runs statements that may fire the user's triggers, which expect the role's search path. They must use only
    /// functions and operators that the catalog has for exactly their types.
    pub(super) fn firing_triggers<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let path = self.users_path.clone();
        self.execute("SELECT set_config('search_path', $1, true)", &[&path])?;
        let done = work(self)?;
        self.run(&format!("SET LOCAL search_path = {OWN_PATH}")).map(|()| done)
    }

    /// [`run`](Self::run) under [`firing_triggers`](Self::firing_triggers).
    pub(super) fn change_rows(&mut self, statements: &str) -> Result<(), Fault> {
        self.firing_triggers(|link| link.run(statements))
    }

    /// Waits for the running load to end, and returns the client.
    pub(super) fn client(&mut self) -> Result<Arc<Client>, Fault> {
        if let Some(running) = self.running.take() {
            self.wait(running)?.map_err(Fault::failed)??;
        }
        Ok(self.client.clone())
    }

    /// Starts a load in the background. If it fails, the next call returns its error.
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

    pub(super) fn execute(&mut self, sql: &str, params: Params<'_>) -> Result<u64, Fault> {
        let client = self.client()?;
        Ok(self.wait(client.execute(sql, params))??)
    }

    pub(super) fn query(&mut self, sql: &str, params: Params<'_>) -> Result<Vec<Row>, Fault> {
        let client = self.client()?;
        Ok(self.wait(client.query(sql, params))??)
    }

    /// Whether a query gives any row.
    pub(super) fn exists(&mut self, sql: &str, params: Params<'_>) -> Result<bool, Fault> {
        Ok(self.execute(sql, params)? > 0)
    }

    pub(super) fn query_one(&mut self, sql: &str, params: Params<'_>) -> Result<Row, Fault> {
        let client = self.client()?;
        Ok(self.wait(client.query_one(sql, params))??)
    }

    /// A statement on a large table may take any time, so the wait goes on while the server says that it is working.
    pub(super) fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T, Fault> {
        let (mut work, started) = (pin!(work), Instant::now());
        loop {
            match self.reactor.within(CHECK_INTERVAL, &mut work) {
                Err(_) if self.is_server_busy(started) => tracing::info!(
                    backend = self.backend,
                    "the server is still at work on a statement"
                ),
                Err(silence) => {
                    return self.reactor.within(GRACE_TIME, &mut work).or(Err(silence));
                }
                done => return done,
            }
        }
    }

    fn is_server_busy(&self, since: Instant) -> bool {
        // Unlike the state, the wait is reported even with `track_activities` off.
        let ask = "SELECT FROM pg_catalog.pg_stat_activity WHERE pid = $1 AND wait_event_type IS DISTINCT FROM 'Client'";
        match connect(&self.reactor, &self.address, &self.server) {
            Ok(second) => matches!(
                self.reactor.within(CONNECT_TIMEOUT, second.execute(ask, &[&self.backend])),
                Ok(Ok(1))
            ),
            Err(failure) => failure.is_turned_away && since.elapsed() < UNCHECKED_LIMIT,
        }
    }
}
