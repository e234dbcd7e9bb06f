//! Where a backup's segments go.
//!
//! A folder takes segments directly. For a remote store they are staged in a local folder, so that a held checkpoint
//! never waits for the network.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use mvcc_log_history::archive::Archive;
use mvcc_log_history::{HistoryError, Next, Remedy, TailReader, lock};
use mvcc_log_store::{Folder, Listed, Location, Recent, Store, private_mode};

use super::BackupOptions;
use super::upkeep::Upkeep;
use super::upload::Uploader;
use crate::ArchiveError;
use crate::claim::ClaimedFolder;
use crate::merge::block_of;
use crate::recorder::Staging;

/// While more than this waits for the network, a pass over the database waits too.
const MAX_STAGED_LEN: u64 = 16 << 20;

/// Which of those that take turns for a backup is wanted. Each can have a thread of its own.
#[derive(Clone)]
pub enum Wake {
    /// [`Backup::turn`](super::Backup::turn), which waits for the disk.
    Recorder,
    /// [`Chores::upload`], which waits for the network.
    Uploader,
    /// [`Chores::merge_and_prune`], which may take long.
    Merger,
    /// Whatever reads the database's files between the recorder's turns, with this reader from now on. A checkpoint that
    /// is not held leaves only milliseconds for that.
    Lookout(Weak<TailReader>),
}

type Waker = Arc<dyn Fn(Wake) + Send + Sync>;

/// The archive of a backup, whether or not that has claimed it.
pub(super) struct Destination {
    location: Location,
    pub(super) archive: Archive,
    /// The layer over a remote store.
    recent: Option<Arc<Recent>>,
    wake: Waker,
}

impl Destination {
    pub(super) fn new(location: &Location, wake: Waker) -> Result<Self, HistoryError> {
        let store = location.open(0o600)?;
        let recent = location.is_remote().then(|| Arc::new(Recent::over(store.clone())));
        let archive = Archive::in_store(recent.clone().map_or(store, |recent| recent));
        Ok(Self { location: location.clone(), archive, recent, wake })
    }

    pub(super) fn forget_recent(&self) {
        self.recent.iter().for_each(|recent| recent.forget());
    }
}

pub(super) struct Outbox {
    pub(super) archive: Archive,
    /// Where the recorder stores: the archive's folder, or the staging folder.
    pub(super) local: Arc<dyn Store>,
    /// Set when `local` is the staging folder of a remote store.
    pub(super) staging: Option<Arc<Staging>>,
    pub(super) chores: Arc<Chores>,
    /// The last segment that is durable on this machine.
    saved: u64,
    _claim: ClaimedFolder,
}

/// The work behind a backup. It asks for turns through the backup's waker.
pub struct Chores {
    archive: Archive,
    wake: Waker,
    uploader: Option<Mutex<Uploader>>,
    upkeep: Mutex<Upkeep>,
    /// The last segment that this run has brought to the archive.
    delivered: AtomicU64,
    /// Set when the backup is ending, so that uploads do not wait for their interval.
    is_hurried: AtomicBool,
    is_closed: AtomicBool,
}

impl Chores {
    /// Uploads the staged segments that are due. After an error, call it again later.
    pub fn upload(&self, now: Instant) -> Result<Next, ArchiveError> {
        let Some(uploader) = &self.uploader else { return Ok(Next::WhenWoken) };
        let mut uploader = lock(uploader);
        if self.is_closed.load(SeqCst) {
            return Ok(Next::WhenWoken);
        }
        uploader.turn(now, self.is_hurried.load(SeqCst), |segment| {
            self.note_delivered(segment);
            (self.wake)(Wake::Recorder);
        })
    }

    /// Merges and prunes what is due. Neither loses anything by failing.
    pub fn merge_and_prune(&self, now: Instant) -> Next {
        let is_open = || !self.is_closed.load(SeqCst);
        let mut upkeep = lock(&self.upkeep);
        if is_open() {
            upkeep.turn(now, self.delivered.load(SeqCst), is_open)
        } else {
            Next::WhenWoken
        }
    }

    fn note_delivered(&self, segment: u64) {
        self.archive.set_written(segment);
        if block_of(segment) > block_of(self.delivered.swap(segment, SeqCst)) {
            (self.wake)(Wake::Merger);
        }
    }
}

impl Outbox {
    /// Claims the archive, and uploads what an earlier run left staged.
    pub(super) fn open(
        database: &Path,
        to: &Destination,
        options: &BackupOptions,
        now: Instant,
    ) -> Result<Self, ArchiveError> {
        let claim = match &to.location {
            Location::Folder(folder) => ClaimedFolder::take(folder)?,
            remote => ClaimedFolder::take(&staging_folder(database, remote, options)).map_err(
                |error| match error {
                    ArchiveError::Io { path, cause } => {
                        let reason = format!("cannot stage here: {cause}");
                        ArchiveError::refused(&path, reason, Remedy::ChooseStaging)
                    }
                    other => other,
                },
            )?,
        };
        let folder = Folder::at(claim.path()).with_mode(private_mode(database));
        let local: Arc<dyn Store> = Arc::new(folder.clone());
        let staging = to.location.is_remote().then(|| Arc::new(Staging::new(folder)));
        let store = if staging.is_some() { to.archive.store() } else { &local };
        let archive = to.archive.through(store.clone());
        let uploader =
            staging.clone().map(|staging| Uploader::new(staging, store.clone(), options));
        let chores = Arc::new(Chores {
            archive: archive.clone(),
            wake: to.wake.clone(),
            uploader: uploader.map(Mutex::new),
            upkeep: Mutex::new(Upkeep::new(to.archive.through(store.clone()), options.retain, now)),
            delivered: AtomicU64::new(0),
            is_hurried: AtomicBool::new(true),
            is_closed: AtomicBool::new(false),
        });
        chores.upload(now)?;
        chores.is_hurried.store(false, SeqCst);
        Ok(Self { archive, local, staging, chores, saved: 0, _claim: claim })
    }

    /// The recorder has saved up to this segment.
    pub(super) fn note_saved(&mut self, segment: u64) {
        self.saved = segment;
        match self.staging {
            Some(_) => self.wake(Wake::Uploader),
            None => self.chores.note_delivered(segment),
        }
    }

    /// The last segment that was saved in this run, and the last that the archive is known to have.
    pub(super) fn segments(&self) -> (u64, u64) {
        (self.saved, self.chores.delivered.load(SeqCst))
    }

    /// A long pass stores segments without saying so, and the uploader hears of them here.
    fn staged(&self) -> Result<Vec<Listed>, ArchiveError> {
        let staged = self.staging.as_deref().map_or(Ok(Vec::new()), Staging::segments)?;
        if !staged.is_empty() {
            self.wake(Wake::Uploader);
        }
        Ok(staged)
    }

    pub(super) fn is_congested(&self) -> bool {
        self.staged().is_ok_and(|staged| {
            staged.iter().map(|segment| segment.len).sum::<u64>() > MAX_STAGED_LEN
        })
    }

    /// An error if the disk that the recorder stores on is known to have less room than this.
    pub(super) fn require_room(&self, len: u64) -> Result<(), ArchiveError> {
        let folder = self.local.location();
        #[cfg(unix)]
        let room = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
        #[cfg(unix)]
        let room = room.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        #[cfg(not(unix))]
        let room = None;
        match room {
            Some(room) if room < len => Err(ArchiveError::io(folder)(std::io::Error::other(
                format!("a checkpoint may need {len} bytes, and {room} are free"),
            ))),
            _ => Ok(()),
        }
    }

    /// Whether the archive has all that was staged.
    pub(super) fn is_drained(&self) -> Result<bool, ArchiveError> {
        Ok(self.staged()?.is_empty())
    }

    pub(super) fn wake(&self, wake: Wake) {
        (self.chores.wake)(wake);
    }

    /// From now on, each segment is uploaded at once.
    pub(super) fn hurry(&self) {
        self.chores.is_hurried.store(true, SeqCst);
    }

    /// Waits for the chores that are under way, and does the merging and pruning that is left.
    pub(super) fn finish(&self) -> Result<(), ArchiveError> {
        self.chores.is_closed.store(true, SeqCst);
        drop(self.chores.uploader.as_ref().map(lock));
        lock(&self.chores.upkeep).finish()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.chores.is_closed.store(true, SeqCst);
    }
}

/// Each archive has its own, so that nothing is ever uploaded to another.
fn staging_folder(database: &Path, archive: &Location, options: &BackupOptions) -> PathBuf {
    let name = database.file_name().unwrap_or_default().to_string_lossy();
    let digest = mvcc_log_format::checksum(0, archive.to_string().as_bytes());
    let parent = options.staging.as_deref().or(database.parent()).unwrap_or(Path::new("."));
    parent.join(format!(".{name}-staging-{digest:08x}"))
}
