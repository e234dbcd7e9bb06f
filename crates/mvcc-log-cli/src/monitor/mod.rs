//! `/metrics` and `/health`, for `serve` and for a backup by itself.

mod http;
mod metrics;

use std::io;
use std::net::TcpListener;

pub(crate) use self::metrics::Picture;
use crate::output;

/// Answers requests from now on, each with what `picture` gives then.
pub(crate) fn listen(
    listener: TcpListener,
    picture: impl Fn() -> Picture + Send + Sync + 'static,
) -> io::Result<()> {
    output::note(format!("listening on http://{}", listener.local_addr()?));
    http::serve(listener, picture)
}
