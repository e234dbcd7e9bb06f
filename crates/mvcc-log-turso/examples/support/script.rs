//! Runs the lines of a script: statements, comments and dot commands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use mvcc_log_turso::turso_core::Connection;
use serde_json::Value as Json;

use crate::dump;

pub(crate) struct Runner<F> {
    connect: F,
    connections: BTreeMap<String, Arc<Connection>>,
    current: Arc<Connection>,
}

impl<F: Fn() -> Result<Arc<Connection>>> Runner<F> {
    /// Starts on a connection named `0`.
    pub(crate) fn new(connect: F) -> Result<Self> {
        let current = connect()?;
        Ok(Self { connect, connections: [("0".into(), current.clone())].into(), current })
    }

    /// Returns the rows of a query.
    pub(crate) fn run(&mut self, line: &str) -> Result<Vec<Json>> {
        let (line, connection) = (line.trim(), &self.current);
        match line.split_once(' ').unwrap_or((line, "")) {
            _ if line.is_empty() || line.starts_with("--") => {}
            (".conn", name) => {
                if !self.connections.contains_key(name) {
                    self.connections.insert(name.to_owned(), (self.connect)()?);
                }
                self.current = self.connections[name].clone();
            }
            (".meta", entry) => match entry.split_once(' ') {
                Some((key, value)) => connection.set_mvcc_log_meta(key.into(), Some(value.into())),
                None => connection.set_mvcc_log_meta(entry.into(), None),
            },
            (".portable", state) => connection.set_portable_logical_changes_enabled(state == "on"),
            (".sleep", millis) => std::thread::sleep(Duration::from_millis(millis.parse()?)),
            (".dump", path) => std::fs::write(path, dump::contents(connection)?.to_string())?,
            _ => return Ok(dump::rows(connection, line)?),
        }
        Ok(Vec::new())
    }
}
