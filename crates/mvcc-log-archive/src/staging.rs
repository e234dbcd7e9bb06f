//! A folder where segments wait for their upload.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, io};

use mvcc_log_history::archive::{Label, Numbers, Time};
use mvcc_log_history::{HistoryError, lock};
use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Listed, Store, create_folder, sync_folder};

use crate::ArchiveError;

/// The segment that was uploaded last. Its label lets a backup go on while the store is away.
const SENT: &str = "sent";

/// Uploads go one at a time, since each claims its name. So that a slow store keeps up, and an absent one is soon
/// caught up with, the newest segment takes further records until its upload begins.
pub(crate) struct Staging {
    folder: Arc<dyn Store>,
    /// The last segment whose upload has begun.
    taken: Mutex<u64>,
}

impl Staging {
    pub(crate) fn new(folder: Arc<dyn Store>) -> Self {
        Self { folder, taken: Mutex::default() }
    }

    pub(crate) fn folder(&self) -> &dyn Store {
        &*self.folder
    }

    /// The segments that wait, in order.
    pub(crate) fn segments(&self) -> Result<Vec<Listed>, ArchiveError> {
        let mut objects = self.folder.list().map_err(HistoryError::io(self.folder.location()))?;
        objects.retain(|object| Numbers::parse(&object.name).is_some());
        Ok(objects)
    }

    pub(crate) fn label_of(&self, name: &str) -> Option<Label> {
        Label::of(&*self.folder.open(name).ok()?)
    }

    /// The label of the newest segment, if this machine has written the archive last as far as it knows.
    pub(crate) fn last_label(&self) -> Result<Option<Label>, ArchiveError> {
        let (sent, staged) = (self.label_of(SENT), self.segments()?);
        let begins_archive =
            staged.first().is_some_and(|first| first.name == Numbers::single(1).name());
        Ok(match staged.last() {
            Some(last) if sent.is_some() || begins_archive => self.label_of(&last.name),
            _ => sent,
        })
    }

    /// Opens a segment, which from now on stays as it is.
    pub(crate) fn take(&self, numbers: Numbers) -> io::Result<Arc<dyn ReadAt>> {
        *self.taken() = numbers.last;
        self.folder.open(&numbers.name())
    }

    pub(crate) fn taken(&self) -> MutexGuard<'_, u64> {
        lock(&self.taken)
    }

    pub(crate) fn note_sent(&self, name: &str) -> Result<(), ArchiveError> {
        let folder = self.folder.location();
        let renamed = fs::rename(folder.join(name), folder.join(SENT));
        renamed.and_then(|()| sync_folder(folder)).map_err(ArchiveError::io(folder))
    }

    /// Notes that another machine has written the archive since this one.
    pub(crate) fn forget_sent(&self) -> Result<(), ArchiveError> {
        self.folder.delete(&[SENT.into()]).map_err(ArchiveError::io(self.folder.location()))
    }

    /// Moves the segments that wait into a folder of their own, and returns that. The newest goes first, so that a kill
    /// leaves none that seems to fit.
    pub(crate) fn set_aside(&self) -> Result<PathBuf, ArchiveError> {
        let from = self.folder.location();
        let to = from.join(format!("unsent-{}", Time::now()).replace(':', ""));
        let staged = self.segments()?;
        let move_all = || {
            create_folder(&to)?;
            for Listed { name, .. } in staged.iter().rev() {
                fs::rename(from.join(name), to.join(name))?;
            }
            sync_folder(&to).and_then(|()| sync_folder(from))
        };
        move_all().map_err(ArchiveError::io(from))?;
        *self.taken() = 0;
        Ok(to)
    }
}
