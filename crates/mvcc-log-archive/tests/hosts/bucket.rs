//! A folder that passes for a remote store, and fails as one does. It checks that only a lease's holder stores.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use mvcc_log_archive::Clock;
use mvcc_log_history::archive::Numbers;
use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Folder, Listed, Short, Store, copy_all};

#[derive(Debug)]
pub(crate) struct Bucket {
    root: PathBuf,
    pub(crate) clock: Clock,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
pub(crate) struct State {
    /// The hosts that cannot reach it.
    pub(crate) away: [bool; 2],
    /// One request in so many fails, loses its answer, or arrives late.
    pub(crate) faults: Option<(u32, fastrand::Rng)>,
    pub(crate) ignores_conditions: bool,
    pub(crate) tells_ages: bool,
    /// An object that is in cold storage.
    pub(crate) cold: Option<String>,
    /// Each request's kind: `w` for one that costs as a write does, `r` for a read.
    pub(crate) requests: String,
    late: Vec<(Connection, String, Vec<u8>)>,
    written_at: HashMap<PathBuf, Instant>,
    /// For each prefix, the latest claim and its host.
    holders: HashMap<String, (String, usize)>,
}

/// One host's way to one prefix.
#[derive(Debug, Clone)]
pub(crate) struct Connection {
    bucket: Arc<Bucket>,
    host: usize,
    prefix: String,
    url: PathBuf,
}

impl Bucket {
    pub(crate) fn at(root: &Path) -> Arc<Self> {
        Arc::new(Self { root: root.into(), clock: Clock::default(), state: Mutex::default() })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub(crate) fn connect(self: &Arc<Self>, host: usize, prefix: &str) -> Arc<dyn Store> {
        std::fs::create_dir_all(self.root.join(prefix)).unwrap();
        Arc::new(Connection {
            bucket: self.clone(),
            host,
            prefix: prefix.into(),
            url: format!("s3://bucket/{prefix}").into(),
        })
    }

    /// Carries out the writes that were given up on.
    pub(crate) fn deliver_late(&self) {
        let late = std::mem::take(&mut self.state().late);
        for (connection, name, bytes) in late {
            if connection.folder().create(&name, &bytes).is_ok() {
                connection.note_created(&name);
            }
        }
    }
}

impl Connection {
    fn folder(&self) -> Folder {
        Folder::at(&self.bucket.root.join(&self.prefix))
    }

    fn is_unlucky(&self) -> bool {
        self.bucket.state().faults.as_mut().is_some_and(|(odds, random)| random.u32(..*odds) == 0)
    }

    fn ask<T>(&self, kind: char, request: impl FnOnce(Folder) -> io::Result<T>) -> io::Result<T> {
        self.bucket.state().requests.push(kind);
        let is_away = self.bucket.state().away[self.host];
        if is_away || self.is_unlucky() {
            return Err(ErrorKind::TimedOut.into());
        }
        let answer = request(self.folder());
        if self.is_unlucky() { Err(ErrorKind::TimedOut.into()) } else { answer }
    }

    fn note_created(&self, name: &str) {
        let mut state = self.bucket.state();
        state.written_at.insert(self.url.join(name), self.bucket.clock.instant());
        let latest = state.holders.entry(self.prefix.clone()).or_default();
        if name.starts_with("lease-") && *name > *latest.0 {
            *latest = (name.into(), self.host);
        }
    }
}

impl Store for Connection {
    fn location(&self) -> &Path {
        &self.url
    }

    fn list_after(&self, name: &str) -> io::Result<Vec<Listed>> {
        self.ask('w', |folder| folder.list_after(name))
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.ask('r', |folder| folder.has(name))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn ReadAt>> {
        if self.bucket.state().cold.as_deref() == Some(name) {
            return Err(ErrorKind::PermissionDenied.into());
        }
        self.ask('r', |folder| folder.open(name))
    }

    fn create(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        if self.bucket.state().ignores_conditions {
            return self.replace(name, bytes);
        }
        self.ask('w', |folder| {
            if Numbers::parse(name).is_some() {
                let holder = self.bucket.state().holders[&self.prefix].1;
                assert_eq!(
                    holder, self.host,
                    "{name} is stored by a host that does not have the lease"
                );
            }
            if self.is_unlucky() {
                let mut copy = Vec::new();
                copy_all(bytes, &mut copy)?;
                self.bucket.state().late.push((self.clone(), name.into(), copy));
                return Err(ErrorKind::TimedOut.into());
            }
            folder.create(name, bytes).map(|()| self.note_created(name))
        })
    }

    fn delete(&self, names: &[String]) -> io::Result<()> {
        names
            .iter()
            .try_for_each(|name| self.ask('d', |folder| folder.delete(std::slice::from_ref(name))))
    }

    fn replace(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        self.ask('w', |folder| folder.replace(name, bytes).map(|()| self.note_created(name)))
    }

    fn read_short(&self, name: &str) -> io::Result<Option<Short>> {
        let short = self.ask('r', |folder| folder.read_short(name))?;
        let state = self.bucket.state();
        let written_at = state.written_at.get(&self.url.join(name)).filter(|_| state.tells_ages);
        let age = written_at.map(|&at| self.bucket.clock.instant() - at).unwrap_or_default();
        Ok(short.map(|short| Short { age, ..short }))
    }

    fn neighbour(&self, location: &str) -> io::Result<Arc<dyn Store>> {
        Ok(self.bucket.connect(self.host, location.strip_prefix("s3://bucket/").unwrap()))
    }
}
