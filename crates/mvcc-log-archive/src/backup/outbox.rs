//! Where a backup's segments go.
//!
//! A folder takes segments directly. For a remote store they are staged in a local folder, so that a held checkpoint
//! never waits for the network.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use mvcc_log_history::archive::{Archive, Sealed, is_keys};
use mvcc_log_history::{ErrorKind, HistoryError, Remedy, lock};
use mvcc_log_store::{Folder, Listed, Location, Recent, Store, private_mode};

use super::chores::{Chores, Wake, Waker};
use super::upkeep::Upkeep;
use super::upload::Uploader;
use super::{BackupMode, BackupOptions};
use crate::ArchiveError;
use crate::claim::ClaimedFolder;
use crate::lease::{Lease, Pulse, Witness, seat_of};
use crate::staging::Staging;

/// While more than this waits for the network, a pass over the database waits too.
const MAX_STAGED_LEN: u64 = 16 << 20;

/// The archive of a backup, whether or not that has claimed it.
pub(super) struct Destination {
    store: Arc<dyn Store>,
    pub(super) archive: Archive,
    /// The layer over a remote store.
    recent: Option<Arc<Recent>>,
    wake: Waker,
    /// Whether the staging folder showed, when it was last claimed, that this machine wrote the archive last.
    pub(super) wrote_last: bool,
}

impl Destination {
    pub(super) fn new(store: Arc<dyn Store>, options: &BackupOptions, wake: Waker) -> Self {
        let store = Sealed::over(store, options.archive_key.as_ref());
        let recent =
            Location::is_url(store.location()).then(|| Arc::new(Recent::over(store.clone())));
        let cached = recent.clone().map_or(store.clone(), |recent| recent);
        let archive = match &options.known {
            Some(known) => known.through(cached),
            None => Archive::in_store(cached),
        };
        let destination = Self { store, archive, recent, wake, wrote_last: false };
        destination.stop_waiting();
        destination
    }

    /// Has requests wait for a server that stalls or throttles, until `stop` is set.
    pub(super) fn wait_until(&self, stop: &Arc<AtomicBool>) {
        self.store.stop_waiting_at(stop);
    }

    /// Has them fail within seconds, since a later turn tries again.
    pub(super) fn stop_waiting(&self) {
        self.wait_until(&Arc::new(AtomicBool::new(true)));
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
    pub(super) witness: Arc<Witness>,
    /// Whether an earlier run had an archive key, and this one has none.
    pub(super) was_sealed: bool,
    /// The last segment that is durable on this machine.
    saved: u64,
    claim: Arc<ClaimedFolder>,
    /// Whether the folder was found to have lost its files.
    was_emptied: bool,
    /// The pulse of an archive in a folder. A remote archive's pulse belongs to its lease.
    _pulse: Option<Arc<Pulse>>,
}

impl Outbox {
    /// Claims the archive's folder, or the staging folder of a remote one. It makes no request.
    pub(super) fn open(
        database: &Path,
        to: &Destination,
        options: &BackupOptions,
        now: Instant,
    ) -> Result<Self, ArchiveError> {
        let (location, is_remote) = (to.store.location(), to.recent.is_some());
        let cannot_stage = |error| match error {
            ArchiveError::Io { path, cause } => {
                let reason = format!("cannot stage here: {cause}");
                ArchiveError::refused(&path, reason, Remedy::ChooseStaging)
            }
            other => other,
        };
        let claim = Arc::new(if is_remote {
            ClaimedFolder::take(&staging_folder(database, location, options))
                .map_err(cannot_stage)?
        } else {
            ClaimedFolder::take(location)?
        });
        let folder = Folder::at(claim.path()).with_mode(private_mode(database));
        let (folder, key) = (Arc::new(folder), options.archive_key.as_ref());
        let has_keys = || folder.list().is_ok_and(|all| all.iter().any(|it| is_keys(&it.name)));
        let was_sealed = is_remote && key.is_none() && has_keys();
        let local =
            if is_remote { Sealed::over_staging(folder, key) } else { Sealed::over(folder, key) };
        let staging = is_remote.then(|| Arc::new(Staging::new(local.clone())));
        let (store, uncached) =
            if is_remote { (to.archive.store(), &to.store) } else { (&local, &local) };
        let through = |store: &Arc<dyn Store>| to.archive.through(store.clone());
        let wake = to.wake.clone();
        let witness = Arc::new(Witness {
            completeness: Mutex::default(),
            wake: Box::new(move || wake(Wake::Uploader)),
        });
        let uploader = staging.clone().map(|staging| {
            let lease = Lease::new(to.store.clone(), seat_of(&claim), witness.clone(), options);
            Uploader::new(staging, through(store), lease, to.wake.clone(), options)
        });
        let pulse = (!is_remote && options.mode != BackupMode::Once).then(|| {
            let pulse = options.pulses.in_folder(&claim, options.lease, &options.clock);
            // Without its beats, readers have the segments' own times.
            let _ = pulse.join(&witness).map(|_| (to.wake)(Wake::Pulse));
            pulse
        });
        let upkeep = Upkeep::new(database, [store, uncached].map(through), options, now);
        let chores = Arc::new(Chores::new(through(store), to.wake.clone(), uploader, upkeep));
        chores.is_hurried.store(options.is_durable, SeqCst);
        Ok(Self {
            archive: through(store),
            local,
            staging,
            chores,
            witness,
            was_sealed,
            saved: 0,
            claim,
            was_emptied: false,
            _pulse: pulse,
        })
    }

    /// Takes the lease, uploads what an earlier run left staged, and reads the index. If that no longer fits the archive
    /// it is set aside, and `unsent` hears where.
    pub(super) fn connect(
        &self,
        now: Instant,
        unsent: impl FnOnce(ArchiveError),
    ) -> Result<(), ArchiveError> {
        match &self.chores.uploader {
            Some(uploader) => lock(uploader).connect(now, unsent)?,
            None => drop(self.archive.refresh()?),
        }
        self.archive.set_written(self.archive.index()?.last_segment);
        Ok(())
    }

    /// Fails if an archive's folder is gone, and has one that was emptied checked at once. A folder is not made anew,
    /// since it may be on a disk that is only unmounted.
    pub(super) fn check_folder(&mut self) -> Result<(), HistoryError> {
        if self.staging.is_some() || self.claim.is_in_place() {
            return Ok(());
        }
        if !self.claim.path().is_dir() {
            let remedy = "put it back, or start the backup again to begin a new archive";
            let cause = "the archive's folder is gone";
            return Err(HistoryError::new(ErrorKind::Io, self.archive.path(), cause, remedy));
        }
        if !std::mem::replace(&mut self.was_emptied, true) {
            lock(&self.chores.findings).wants_audit = true;
            self.wake(Wake::Upkeep);
        }
        Ok(())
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
        (self.saved, self.chores.delivered())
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
        let staged = self.staged().unwrap_or_default();
        staged.iter().map(|segment| segment.len).sum::<u64>() > MAX_STAGED_LEN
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

    /// Uploads what is staged now, unless the lease has yet to be taken.
    pub(super) fn flush(&self, now: Instant) -> Result<(), ArchiveError> {
        if !self.chores.has_archive() {
            return Ok(());
        }
        let was_hurried = self.chores.is_hurried.swap(true, SeqCst);
        let outcome = self.chores.upload(now);
        self.chores.is_hurried.store(was_hurried, SeqCst);
        outcome.map(drop).or_else(|error| error.outage().map(drop).ok_or(error))
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.chores.close();
        self.chores.lease.iter().for_each(|lease| lease.release());
        self.claim.release();
    }
}

/// Where segments wait for their upload. Each archive has its own folder, so that nothing is ever uploaded to another.
pub(crate) fn staging_folder(database: &Path, archive: &Path, options: &BackupOptions) -> PathBuf {
    let name = database.file_name().unwrap_or_default().to_string_lossy();
    let digest = mvcc_log_format::checksum(0, archive.as_os_str().as_encoded_bytes());
    let parent = options.staging.as_deref().or(database.parent()).unwrap_or(Path::new("."));
    parent.join(format!(".{name}-staging-{digest:08x}"))
}
