//! Cuts records into segments, and stores those in order.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use mvcc_log_cdc::Remedy;
use mvcc_log_cdc::reader::ReadAt;
use mvcc_log_history::archive::{Index, Numbers, Record, SegmentBuilder, file_checksum};
use mvcc_log_history::store::Store;

use crate::ArchiveError;

/// A segment is cut at this length. With one more chunk it still fits a conditional write.
const SEGMENT_LEN: u64 = 4 << 20;
/// While the store fails, up to this much waits in memory.
const MAX_UNSAVED_LEN: u64 = 128 << 20;

pub(super) struct Segments {
    out: Arc<dyn Store>,
    archive: u64,
    /// The number of the one being built.
    pub(super) next: u64,
    pub(super) builder: SegmentBuilder,
    unsaved: VecDeque<(Numbers, Arc<dyn ReadAt>)>,
    unsaved_len: u64,
}

impl Segments {
    pub(super) fn after(index: &Index, out: Arc<dyn Store>) -> Result<Self, ArchiveError> {
        let archive = match index.segments.first() {
            Some(first) => first.contents.archive,
            None => mvcc_log_crypto::random_u64()
                .map_err(|cause| ArchiveError::write(out.location())(cause.into()))?,
        };
        let builder = SegmentBuilder::new().map_err(ArchiveError::io(out.location()))?;
        Ok(Self {
            out,
            archive,
            next: index.last_segment + 1,
            builder,
            unsaved: VecDeque::new(),
            unsaved_len: 0,
        })
    }

    pub(super) fn location(&self) -> &std::path::Path {
        self.out.location()
    }

    pub(super) fn failed(&self, cause: io::Error) -> ArchiveError {
        ArchiveError::io(self.out.location())(cause)
    }

    /// A failure to store counts here only once too much is waiting; [`save`](Self::save) reports it.
    pub(super) fn push(&mut self, record: Record) -> Result<(), ArchiveError> {
        self.builder.records.push(record);
        if self.builder.stored_len() < SEGMENT_LEN {
            return Ok(());
        }
        self.cut()?;
        self.store_unsaved().or_else(|error| if self.is_overfull() { Err(error) } else { Ok(()) })
    }

    pub(super) fn cut(&mut self) -> Result<(), ArchiveError> {
        if !self.builder.records.is_empty() {
            let numbers = Numbers { first: self.next, last: self.next };
            let bytes =
                self.builder.finish(self.archive, numbers).map_err(|cause| self.failed(cause))?;
            self.unsaved_len += bytes.size().map_err(|cause| self.failed(cause))?;
            self.unsaved.push_back((numbers, bytes));
            self.next += 1;
        }
        Ok(())
    }

    /// Makes every record durable. After an error it can be tried again.
    pub(super) fn save(&mut self) -> Result<(), ArchiveError> {
        self.store_unsaved()?;
        self.cut()?;
        self.store_unsaved()
    }

    pub(super) fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty() || !self.builder.records.is_empty()
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.unsaved_len > MAX_UNSAVED_LEN
    }

    fn store_unsaved(&mut self) -> Result<(), ArchiveError> {
        while let Some((numbers, bytes)) = self.unsaved.front() {
            store_once(&*self.out, &numbers.name(), bytes)?;
            self.unsaved_len -= bytes.size().map_err(|cause| self.failed(cause))?;
            self.unsaved.pop_front();
        }
        Ok(())
    }
}

/// Stores a segment unless its name is taken. That is no error if it has these bytes: an answer was lost.
pub(crate) fn store_once(
    store: &dyn Store,
    name: &str,
    bytes: &dyn ReadAt,
) -> Result<(), ArchiveError> {
    let path = store.location().join(name);
    let is_ours = || {
        store.list()?;
        let stored = store.open(name)?;
        Ok(stored.size()? == bytes.size()? && file_checksum(&stored)? == file_checksum(bytes)?)
    };
    match store.create(name, bytes) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            if is_ours().map_err(ArchiveError::io(&path))? { Ok(()) } else { Err(rival(store)) }
        }
        created => created
            .inspect(|()| tracing::debug!(segment = name, "stored"))
            .map_err(ArchiveError::io(&path)),
    }
}

fn rival(store: &dyn Store) -> ArchiveError {
    let remedy = Remedy::Other("run one backup for each archive, and give each database its own");
    ArchiveError::refused(store.location(), "another backup writes to this archive", remedy)
}
