//! `/metrics` and `/health`, for `serve` and for a backup by itself.

mod http;
mod metrics;

use std::io;
use std::net::TcpListener;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use self::metrics::Picture;
use crate::output;

/// Answers requests from now on, each with what `picture` gives then.
pub(crate) fn listen(
    listener: TcpListener,
    picture: impl Fn() -> Picture + Send + Sync + 'static,
) -> io::Result<()> {
    output::note(format_args!("listening on http://{}", listener.local_addr()?));
    http::serve(listener, picture)
}

pub(crate) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
