//! object_store's client, made to block, and to wait for a server that is in trouble.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::{Duration, Instant};

use object_store::ObjectStore;
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use tokio::runtime::{Builder, Runtime};

use super::PART_LEN;
use super::failure::{self, Cause, Failure};
use crate::lock;

/// A server that has never answered may be a wrong address, so its silence is waited for only this long.
const PATIENCE_WITH_STRANGER: Duration = Duration::from_secs(20);
const FIRST_READ_AHEAD: u64 = 64 << 10;
const PAUSE: Duration = Duration::from_millis(500);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// What is used of each cloud's client.
pub(super) trait Api: ObjectStore + PaginatedListStore + MultipartStore {}

impl<T: ObjectStore + PaginatedListStore + MultipartStore> Api for T {}

#[derive(Clone)]
pub(super) struct Client {
    pub(super) api: Arc<dyn Api>,
    /// Whether a listing can start after a name.
    pub(super) takes_offsets: bool,
    pub(super) patience: Duration,
    /// What to add to an error if no variable gives credentials.
    lack_of_keys: Option<&'static str>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    has_answered: AtomicBool,
    stop: Mutex<Arc<AtomicBool>>,
    /// How much has been fetched with reading ahead.
    streamed: AtomicU64,
}

impl Client {
    pub(super) fn new(api: impl Api, lack_of_keys: Option<&'static str>) -> Self {
        Self {
            api: Arc::new(api),
            takes_offsets: true,
            patience: Duration::ZERO,
            lack_of_keys,
            shared: Arc::default(),
        }
    }

    pub(super) fn stop_waiting_at(&self, stop: &Arc<AtomicBool>) {
        *lock(&self.shared.stop) = stop.clone();
    }

    /// How far to read ahead. It starts small and grows with what has been streamed, so a single lookup fetches little.
    pub(super) fn read_ahead(&self) -> u64 {
        self.shared.streamed.load(Relaxed).clamp(FIRST_READ_AHEAD, PART_LEN)
    }

    pub(super) fn note_streamed(&self, len: u64) {
        self.shared.streamed.fetch_add(len, Relaxed);
    }

    /// The request runs on our runtime's thread, so the caller may be inside a runtime of its own.
    pub(super) fn ask<T: Send + 'static, F>(
        &self,
        key: &Key,
        request: impl Fn(Arc<dyn Api>, Key) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let (started, mut warned_at) = (Instant::now(), None::<Instant>);
        loop {
            let (sender, answer) = mpsc::channel();
            let request = request(self.api.clone(), key.clone());
            runtime()?.spawn(async move { drop(sender.send(request.await)) });
            let answer =
                answer.recv().map_err(|_| io::Error::other("the store's client failed"))?;
            let error = match answer {
                Ok(answer) => {
                    self.shared.has_answered.store(true, Relaxed);
                    return Ok(answer);
                }
                Err(error) => error,
            };
            let patience = self.patience_with(&error);
            let error = failure::to_io(&error, self.lack_of_keys);
            if started.elapsed() >= patience || lock(&self.shared.stop).load(Relaxed) {
                return Err(error);
            }
            if warned_at.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                warned_at = Some(Instant::now());
                tracing::warn!("{error}; trying again for up to {} s", patience.as_secs());
            }
            std::thread::sleep(PAUSE);
        }
    }

    fn patience_with(&self, error: &object_store::Error) -> Duration {
        let Some(failure) = Failure::within(error).filter(|failure| failure.may_pass()) else {
            return Duration::ZERO;
        };
        match failure.cause {
            _ if self.shared.has_answered.load(Relaxed) => self.patience,
            Cause::Refused { .. } => self.patience,
            Cause::Silent => self.patience.min(PATIENCE_WITH_STRANGER),
            _ => Duration::ZERO,
        }
    }
}

/// One thread serves all of a process's stores.
pub(super) fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread().worker_threads(1).thread_name("s3").enable_all().build()
    });
    RUNTIME.as_ref().map_err(|error| io::Error::new(error.kind(), error.to_string()))
}
