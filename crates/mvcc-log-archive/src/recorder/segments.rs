//! Cuts records into segments, and stores those in order.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use mvcc_log_history::archive::{Index, Numbers, Record, SegmentBuilder, file_checksum};
use mvcc_log_history::{HistoryError, Remedy, lock};
use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Folder, Listed, Store, sync_folder};

use crate::ArchiveError;

/// A segment is cut at this length. With one more chunk it still fits a conditional write.
const SEGMENT_LEN: u64 = 4 << 20;
/// While the store fails, up to this much waits in memory.
const MAX_UNSAVED_LEN: u64 = 128 << 20;

/// A staged segment grows until it has this many bytes or records. Each time it is written anew.
const GROWN_LEN: u64 = 512 << 10;
const GROWN_RECORDS: usize = 512;

/// A folder where segments wait for their upload.
///
/// Uploads go one at a time, since each claims its name. So that a slow store keeps up, and an absent one is soon
/// caught up with, the newest segment takes further records until its upload begins.
pub(crate) struct Staging {
    folder: Folder,
    /// The last segment whose upload has begun.
    taken: Mutex<u64>,
}

impl Staging {
    pub(crate) fn new(folder: Folder) -> Self {
        Self { folder, taken: Mutex::default() }
    }

    pub(crate) fn folder(&self) -> &Folder {
        &self.folder
    }

    /// The segments that wait, in order.
    pub(crate) fn segments(&self) -> Result<Vec<Listed>, ArchiveError> {
        let mut objects = self.folder.list().map_err(HistoryError::io(self.folder.location()))?;
        objects.retain(|object| Numbers::parse(&object.name).is_some());
        Ok(objects)
    }

    /// Opens a segment, which from now on stays as it is.
    pub(crate) fn take(&self, numbers: Numbers) -> io::Result<Arc<dyn ReadAt>> {
        *self.taken() = numbers.last;
        self.folder.open(&numbers.name())
    }

    fn taken(&self) -> MutexGuard<'_, u64> {
        lock(&self.taken)
    }
}

pub(super) struct Segments {
    out: Arc<dyn Store>,
    /// Set when `out` is the staging folder of a remote store.
    pub(super) staging: Option<Arc<Staging>>,
    /// A copy of the last segment, while that may grow.
    last: Option<SegmentBuilder>,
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
            staging: None,
            last: None,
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

    /// The next record starts a segment.
    pub(super) fn cut(&mut self) -> Result<(), ArchiveError> {
        self.last = None;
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
        if self.builder.records.is_empty()
            || self.grow_last().map_err(|cause| self.failed(cause))?
        {
            return Ok(());
        }
        let may_grow = self.staging.is_some() && is_short(&self.builder);
        let last = may_grow
            .then(|| copy_of(&self.builder))
            .transpose()
            .map_err(|cause| self.failed(cause))?;
        self.cut()?;
        self.last = last;
        self.store_unsaved()
    }

    /// Saves the records in the last segment; `false` if that cannot take them.
    fn grow_last(&mut self) -> io::Result<bool> {
        let last = self.last.take().filter(|last| is_short(last) && is_short(&self.builder));
        let (Some(staging), Some(mut last)) = (&self.staging, last) else { return Ok(false) };
        let (taken, numbers) =
            (staging.taken(), Numbers { first: self.next - 1, last: self.next - 1 });
        if *taken >= numbers.last {
            return Ok(false);
        }
        last.append(&self.builder)?;
        let mut spent = copy_of(&last)?;
        let bytes = spent.finish(self.archive, numbers)?;
        let len = bytes.size()?;
        staging.folder.replace(&numbers.name(), &bytes)?;
        (self.builder, self.last) = (spent, Some(last));
        sync_folder(staging.folder.location()).map(|()| true).inspect_err(|_| {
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
    let mut copy = SegmentBuilder::new()?;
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
