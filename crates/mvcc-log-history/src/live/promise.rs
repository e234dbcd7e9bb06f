//! Reads that take too long for the tailer's thread, which has to go on watching the log.

use std::sync::{Arc, OnceLock};

use crate::database::{Fingerprint, LiveDatabase};
use crate::{HistoryError, SchemaEntry};

/// A value that may still be in the making. It ends up as `None` if it could not be had.
pub(crate) type Promise<T = Fingerprint> = Arc<OnceLock<Option<T>>>;

/// Keeps a promise with `None` unless something else has, so that nobody waits for ever after an error or a panic.
pub(crate) struct Promiser<T = Fingerprint>(Promise<T>);

impl<T> Promiser<T> {
    pub(crate) fn new() -> Self {
        Self(Promise::default())
    }

    pub(crate) fn promise(&self) -> &Promise<T> {
        &self.0
    }

    /// Only the first call counts.
    pub(crate) fn keep(&self, value: Option<T>) {
        self.0.get_or_init(|| value);
    }
}

impl<T> Drop for Promiser<T> {
    fn drop(&mut self) {
        self.keep(None);
    }
}

pub(super) fn in_background<T: Send + Sync + 'static>(
    database: &LiveDatabase,
    work: impl FnOnce(&mut LiveDatabase) -> Option<T> + Send + 'static,
) -> Result<Promise<T>, HistoryError> {
    let (promiser, mut own) = (Promiser::new(), database.clone());
    let promise = promiser.promise().clone();
    let thread = std::thread::Builder::new().name("mvcc-log-read".into());
    thread
        .spawn(move || promiser.keep(work(&mut own)))
        .map_err(HistoryError::io(&database.path))?;
    Ok(promise)
}

/// Frames were read too late to rule out a checkpoint among them that left the log uncut, as a passive or a crashed
/// one does. Frames after it would call the tables that this log created by their root pages.
#[derive(Clone)]
pub struct UnseenCheckpoint(Promise<Arc<[SchemaEntry]>>);

impl UnseenCheckpoint {
    pub(super) fn in_history_of(database: &LiveDatabase) -> Result<Self, HistoryError> {
        in_background(database, |database| Some(database.base().ok()?.1.schema)).map(Self)
    }

    /// The schema just after those frames, which has the root pages. It is empty if it could not be read.
    pub fn later_schema(&self) -> &[SchemaEntry] {
        self.0.wait().as_deref().unwrap_or_default()
    }
}
