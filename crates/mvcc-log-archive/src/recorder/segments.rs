//! Cuts records into segments, and stores those in order.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use mvcc_log_history::archive::{
    Blob, Head, Label, Numbers, Record, SegmentBuilder, file_checksum, place_guard,
};
use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Store, sync_folder};

use super::Setup;
use crate::staging::Staging;
use crate::{ArchiveError, random};

/// A segment is cut at this length. With one more chunk it still fits a conditional write.
const SEGMENT_LEN: u64 = 4 << 20;
/// While the store fails, up to this much waits in memory.
const MAX_UNSAVED_LEN: u64 = 128 << 20;

/// A staged segment grows until it has this many bytes or records. Each time it is written anew.
const GROWN_LEN: u64 = 512 << 10;
const GROWN_RECORDS: usize = 512;

pub(super) struct Segments {
    out: Arc<dyn Store>,
    /// Set when `out` is the staging folder of a remote store.
    staging: Option<Arc<Staging>>,
    /// A copy of the last segment, while that may grow.
    last: Option<SegmentBuilder>,
    archive: u64,
    pub(super) writer: u64,
    /// The number of this writer's first segment, and the writer of the one before.
    first: (u64, u64),
    /// An uploader places the guard of a remote store.
    lacks_guard: bool,
    /// The number of the one being built.
    pub(super) next: u64,
    pub(super) builder: SegmentBuilder,
    unsaved: VecDeque<(Numbers, Arc<dyn ReadAt>)>,
    unsaved_len: u64,
}

impl Segments {
    /// Goes on after segment `last` of the archive with this id, which `follows` has written.
    pub(super) fn after(archive: Option<u64>, (last, follows): (u64, u64), setup: &Setup) -> Self {
        Self {
            out: setup.out.clone(),
            staging: setup.staging.clone(),
            last: None,
            archive: archive.unwrap_or_else(random),
            writer: random().max(1),
            first: (last + 1, follows),
            lacks_guard: setup.staging.is_none(),
            next: last + 1,
            builder: SegmentBuilder::default(),
            unsaved: VecDeque::new(),
            unsaved_len: 0,
        }
    }

    fn label(&self, number: u64, head: Option<Head>) -> Label {
        let follows = if number == self.first.0 { self.first.1 } else { self.writer };
        let numbers = Numbers::single(number);
        Label { archive: self.archive, numbers, writer: self.writer, follows, head }
    }

    pub(super) fn location(&self) -> &std::path::Path {
        self.out.location()
    }

    pub(super) fn failed(&self, cause: io::Error) -> ArchiveError {
        ArchiveError::io(self.out.location())(cause)
    }

    pub(super) fn add_blob(&mut self, bytes: &[u8], compress: bool) -> Result<Blob, ArchiveError> {
        self.builder.add(bytes, compress).map_err(|cause| self.failed(cause))
    }

    /// A failure to store counts here only once too much is waiting; [`save`](Self::save) reports it.
    pub(super) fn push(&mut self, record: Record) -> Result<(), ArchiveError> {
        self.builder.records.push(record);
        if self.builder.stored_len() < SEGMENT_LEN {
            return Ok(());
        }
        self.cut(None)?;
        self.store_unsaved().or_else(|error| if self.is_overfull() { Err(error) } else { Ok(()) })
    }

    /// The next record starts a segment.
    pub(super) fn cut(&mut self, head: Option<Head>) -> Result<(), ArchiveError> {
        self.last = None;
        if !self.builder.records.is_empty() {
            let label = self.label(self.next, head);
            let bytes = self.builder.finish(label).map_err(|cause| self.failed(cause))?;
            self.unsaved_len += bytes.size().map_err(|cause| self.failed(cause))?;
            self.unsaved.push_back((label.numbers, bytes));
            self.next += 1;
        }
        Ok(())
    }

    /// Makes every record durable. After an error it can be tried again.
    pub(super) fn save(&mut self, head: Option<Head>) -> Result<(), ArchiveError> {
        self.store_unsaved()?;
        if self.builder.records.is_empty()
            || self.grow_last(head).map_err(|cause| self.failed(cause))?
        {
            return Ok(());
        }
        let may_grow = self.staging.is_some() && is_short(&self.builder);
        let last = may_grow.then(|| copy_of(&self.builder)).transpose();
        let last = last.map_err(|cause| self.failed(cause))?;
        self.cut(head)?;
        self.last = last;
        self.store_unsaved()
    }

    /// Saves the records in the last segment; `false` if that cannot take them.
    fn grow_last(&mut self, head: Option<Head>) -> io::Result<bool> {
        let last = self.last.take().filter(|last| is_short(last) && is_short(&self.builder));
        let (Some(staging), Some(mut last)) = (&self.staging, last) else { return Ok(false) };
        let (taken, numbers) = (staging.taken(), Numbers::single(self.next - 1));
        if *taken >= numbers.last {
            return Ok(false);
        }
        last.append(&self.builder)?;
        let mut spent = copy_of(&last)?;
        let bytes = spent.finish(self.label(numbers.last, head))?;
        let len = bytes.size()?;
        staging.folder().replace(&numbers.name(), &bytes)?;
        (self.builder, self.last) = (spent, Some(last));
        sync_folder(staging.folder().location()).map(|()| true).inspect_err(|_| {
            self.unsaved_len += len;
            self.unsaved.push_back((numbers, bytes));
        })
    }

    pub(super) fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty() || !self.builder.records.is_empty()
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.unsaved_len > MAX_UNSAVED_LEN
    }

    fn store_unsaved(&mut self) -> Result<(), ArchiveError> {
        while let Some((numbers, bytes)) = self.unsaved.front() {
            if self.lacks_guard {
                place_guard(&*self.out, self.archive).map_err(|cause| self.failed(cause))?;
                self.lacks_guard = false;
            }
            store_once(&*self.out, &numbers.name(), bytes)?;
            self.unsaved_len -= bytes.size().map_err(|cause| self.failed(cause))?;
            self.unsaved.pop_front();
        }
        Ok(())
    }
}

fn is_short(builder: &SegmentBuilder) -> bool {
    builder.stored_len() < GROWN_LEN && builder.records.len() < GROWN_RECORDS
}

fn copy_of(builder: &SegmentBuilder) -> io::Result<SegmentBuilder> {
    let mut copy = SegmentBuilder::default();
    copy.append(builder).map(|()| copy)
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
    if store.create_if_free(name, bytes).map_err(ArchiveError::io(&path))? {
        tracing::debug!(segment = name, "stored");
    } else if !is_ours().map_err(ArchiveError::io(&path))? {
        return Err(ArchiveError::taken(store.location(), &format!("it has stored {name}")));
    }
    Ok(())
}
