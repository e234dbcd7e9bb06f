//! Runs any number of targets on a bounded number of threads, connections and streams.

mod member;
mod shelf;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use mvcc_log_replicate::Address;

use self::member::Job;
pub(crate) use self::member::{Feed, Handle};
use self::shelf::Shelf;
use crate::lock;
use crate::pool::Pool;

/// How many targets work at once, and how many have a connection, for each server and for all SQLite files together.
const CONNECTIONS: usize = 8;
/// How many targets keep their stream between turns.
const STREAMS: usize = 64;
/// How many more keep one that has old rows, which costs the database's pages to open again.
const STREAMS_WITH_OLD_ROWS: usize = 256;

/// What all targets of a process share.
pub(crate) struct Targets {
    /// Each has its own threads, so that one which does not answer holds up no other.
    servers: Mutex<HashMap<String, Arc<Server>>>,
    /// Each member has a clone, so the reference count is also the number of targets.
    streams: Arc<[Shelf<Job>; 2]>,
}

struct Server {
    pool: Pool,
    connections: Shelf<Job>,
}

impl Default for Targets {
    fn default() -> Self {
        let streams =
            [STREAMS, STREAMS_WITH_OLD_ROWS].map(|limit| Shelf::new(limit, Job::close_stream));
        Self { servers: Mutex::default(), streams: Arc::new(streams) }
    }
}

impl Targets {
    fn server_of(&self, address: &Address) -> Arc<Server> {
        let shown = address.path().map_or_else(|| address.to_string(), |_| String::new());
        let authority = shown.split('/').nth(2).unwrap_or_default();
        let host = authority.rsplit('@').next().unwrap_or_default();
        let new = || {
            let pool = Pool::new("mvcc-log-target", CONNECTIONS);
            Arc::new(Server { pool, connections: Shelf::new(CONNECTIONS, Job::disconnect) })
        };
        lock(&self.servers).entry(host.to_owned()).or_insert_with(new).clone()
    }
}
