//! What the targets on other machines share.

#[cfg(any(feature = "kafka", feature = "nats"))]
pub(crate) mod stream;
mod url;

use std::fmt::Display;
use std::time::Duration;

pub(crate) use self::url::{Server, Url};
use crate::ErrorKind;
use crate::error::Fault;

impl Fault {
    pub(crate) fn unavailable(cause: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, cause)
            .advise("check that the server is up and within reach, and run again")
    }

    pub(crate) fn silent(waited: Duration) -> Self {
        Self::unavailable(format_args!("no answer within {waited:?}"))
    }
}

/// A thread for one connection's traffic. Dropping it closes the connection, whatever that is waiting for.
pub(crate) struct Reactor {
    runtime: Option<tokio::runtime::Runtime>,
    handle: tokio::runtime::Handle,
}

impl Reactor {
    pub(crate) fn new() -> Result<Self, Fault> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .map_err(|error| Fault::failed(format_args!("cannot start a thread: {error}")))?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    pub(crate) fn within<T>(
        &self,
        limit: Duration,
        work: impl IntoFuture<Output = T>,
    ) -> Result<T, Fault> {
        let limited = self.handle.block_on(async { tokio::time::timeout(limit, work).await });
        limited.map_err(|_| Fault::silent(limit))
    }

    #[cfg(feature = "postgres")]
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.handle.spawn(work)
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        // The timeout is for a DNS lookup, which cannot be cancelled.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_timeout(Duration::from_secs(1));
        }
    }
}

/// `start` cut to leave room within `limit` bytes, then `~` and a hash of the whole `name`.
#[cfg(any(feature = "nats", feature = "postgres"))]
pub(crate) fn with_hash(start: &str, name: &str, limit: usize) -> String {
    let hash = format!("~{:016x}", xxhash_rust::xxh3::xxh3_64(name.as_bytes()));
    format!("{}{hash}", &start[..start.floor_char_boundary(limit - hash.len())])
}

/// An error with its causes, each said once.
#[cfg(any(feature = "nats", feature = "postgres"))]
pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}
