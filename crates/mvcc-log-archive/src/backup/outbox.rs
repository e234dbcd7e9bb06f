//! Where a backup's segments go, and the jobs that upload, merge and prune behind it.
//!
//! A folder takes segments directly. For a remote store they are staged in a local folder, so that a held checkpoint
//! never waits for the network.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use std::time::{Duration, Instant};

use mvcc_log_cdc::{CdcError, Remedy};
use mvcc_log_history::archive::{Archive, Numbers, current_segments};
use mvcc_log_history::pool::{Backoff, Next, Pool, Task};
use mvcc_log_history::store::{self, Folder, Store, private_mode};

use super::BackupOptions;
use super::upkeep::{self, block_of};
use crate::ArchiveError;
use crate::claim::ClaimedFolder;
use crate::recorder::{Staging, store_once};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// At the end, staged segments are given up on after this long with no progress. They stay for the next run.
const PATIENCE: Duration = Duration::from_secs(120);
/// A rival would need longer than this to store a block of segments, merge it and so free our next name.
const QUIET_BEFORE_LISTING: Duration = Duration::from_secs(1);
/// While more than this waits for the network, a pass over the database waits too.
const MAX_STAGED_LEN: u64 = 16 << 20;

/// The threads behind any number of outboxes.
pub(super) struct Chores {
    uploads: Pool,
    upkeep: Pool,
}

impl Chores {
    pub(super) fn new(uploads_at_once: usize) -> Self {
        Self {
            uploads: Pool::new("mvcc-log-upload", uploads_at_once),
            upkeep: Pool::new("mvcc-log-merge", uploads_at_once.div_ceil(4)),
        }
    }
}

pub(super) struct Outbox {
    pub(super) archive: Archive,
    /// Where the recorder stores.
    pub(super) local: Arc<dyn Store>,
    /// The same place, if the archive is elsewhere.
    pub(super) staging: Option<Arc<Staging>>,
    retain: Option<Duration>,
    shared: Arc<Shared>,
    upload: Task,
    upkeep: Task,
    _claim: ClaimedFolder,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The last segment that is durable here, and the last that the archive has.
    saved: u64,
    delivered: u64,
    /// Why a thread last failed, until the backup has taken that.
    trouble: Option<ArchiveError>,
    is_closed: bool,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    /// The archive has all up to this segment.
    fn deliver(&self, segment: u64, upkeep: &Task) {
        let before = std::mem::replace(&mut self.lock().delivered, segment);
        self.changed.notify_all();
        if block_of(segment) > block_of(before) {
            upkeep.wake();
        }
    }
}

impl Outbox {
    /// Claims the archive, and uploads what an earlier run left staged.
    pub(super) fn open(
        database: &Path,
        location: &Path,
        options: &BackupOptions,
        chores: &Chores,
    ) -> Result<Self, ArchiveError> {
        let (mode, is_staging) = (private_mode(database), store::is_remote(location));
        let remote = store::open(location, mode)?;
        let claim = match is_staging {
            true => ClaimedFolder::take(&staging_folder(database, remote.location(), options))
                .map_err(|error| match error {
                    ArchiveError::Io { path, cause } => ArchiveError::refused(
                        &path,
                        format!("cannot stage here: {cause}"),
                        Remedy::ChooseStaging,
                    ),
                    other => other,
                })?,
            false => ClaimedFolder::take(location)?,
        };
        let local = claim.store(mode);
        let store = if is_staging { remote } else { local.clone() };
        let staging =
            is_staging.then(|| Arc::new(Staging::new(Folder::at(claim.path()).with_mode(mode))));
        let shared = Arc::<Shared>::default();
        let outbox = Self {
            archive: Archive::in_store(store.clone()),
            local: local.clone(),
            staging: staging.clone(),
            retain: options.retain,
            shared: shared.clone(),
            upload: chores.uploads.task(),
            upkeep: chores.upkeep.task(),
            _claim: claim,
        };
        if let Some(staging) = staging {
            let (store, shared) = (store.clone(), shared.clone());
            let upkeep = outbox.upkeep.clone();
            let mut uploader =
                Uploader { local, staging, store, shared, upkeep, last_upload: None, retry: None };
            uploader.upload_all()?;
            outbox.upload.start(move || uploader.turn()).map_err(ArchiveError::io(location))?;
        }
        let progress = move || {
            Some(shared.lock()).filter(|state| !state.is_closed).map(|state| state.delivered)
        };
        let job = upkeep::job(store, options.retain, progress);
        outbox.upkeep.start(job).map_err(ArchiveError::io(location))?;
        Ok(outbox)
    }

    /// The recorder has saved up to this segment.
    pub(super) fn note_saved(&self, segment: u64) {
        self.shared.lock().saved = segment;
        match self.staging {
            Some(_) => self.upload.wake_within(Duration::ZERO),
            None => self.shared.deliver(segment, &self.upkeep),
        }
    }

    /// The last segment that was saved in this run, and the last that the archive is known to have.
    pub(super) fn segments(&self) -> (u64, u64) {
        let state = self.shared.lock();
        (state.saved, state.delivered)
    }

    /// A long pass stores segments without saying so, and the upload hears of them here.
    fn staged(&self) -> Result<Vec<store::Listed>, ArchiveError> {
        let staged = if self.staging.is_some() { staged_in(&*self.local)? } else { Vec::new() };
        if !staged.is_empty() {
            self.upload.wake_within(Duration::ZERO);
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

    pub(super) fn take_trouble(&self) -> Option<ArchiveError> {
        self.shared.lock().trouble.take()
    }

    /// Waits for one more upload or failure. It is an error if there has been no progress `since` for too long.
    pub(super) fn await_upload(&self, since: &mut Instant) -> Result<(), ArchiveError> {
        let before = self.shared.lock().delivered;
        let is_unchanged = |state: &mut State| state.delivered == before && state.trouble.is_none();
        drop(self.shared.changed.wait_timeout_while(self.shared.lock(), FIRST_DELAY, is_unchanged));
        if self.shared.lock().delivered != before {
            *since = Instant::now();
        }
        if since.elapsed() < PATIENCE {
            return Ok(());
        }
        let reason = format!(
            "it cannot be reached, so the latest changes are still in {}",
            self.local.location().display()
        );
        Err(ArchiveError::refused(
            self.archive.path(),
            reason,
            "run the backup again to upload them",
        ))
    }

    /// Ends the jobs, and does what housekeeping is left.
    pub(super) fn finish(&mut self) -> Result<(), ArchiveError> {
        self.close();
        self.upload.join();
        self.upkeep.join();
        upkeep::finish(&self.archive, self.retain)
    }

    fn close(&self) {
        self.shared.update(|state| state.is_closed = true);
        self.upload.cancel();
        self.upkeep.cancel();
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.close();
    }
}

/// Each archive has its own, so that nothing is ever uploaded to another.
fn staging_folder(database: &Path, archive: &Path, options: &BackupOptions) -> PathBuf {
    let name = database.file_name().unwrap_or_default().to_string_lossy();
    let address = archive.to_string_lossy();
    let folder = format!(
        ".{name}-staging-{:08x}",
        mvcc_log_format::checksum(0, address.trim_end_matches('/').as_bytes())
    );
    options.staging.as_deref().or(database.parent()).unwrap_or(Path::new(".")).join(folder)
}

fn staged_in(staging: &dyn Store) -> Result<Vec<store::Listed>, ArchiveError> {
    let mut objects = staging.list().map_err(CdcError::io(staging.location()))?;
    objects.retain(|object| Numbers::parse(&object.name).is_some());
    Ok(objects)
}

struct Uploader {
    local: Arc<dyn Store>,
    staging: Arc<Staging>,
    store: Arc<dyn Store>,
    shared: Arc<Shared>,
    upkeep: Task,
    last_upload: Option<Instant>,
    /// After a failure: the delay, and when it is over.
    retry: Option<(Backoff, Instant)>,
}

impl Uploader {
    fn turn(&mut self) -> Next {
        if let Some(left) =
            self.retry.as_ref().and_then(|(_, at)| at.checked_duration_since(Instant::now()))
        {
            return Next::Retry(left);
        }
        let mut backoff = self.retry.take().map(|(backoff, _)| backoff).unwrap_or_default();
        let Err(error) = self.upload_all() else { return Next::WhenWoken };
        self.shared.update(|state| state.trouble = Some(error));
        let delay = backoff.next_delay().min(LONGEST_DELAY);
        self.retry = Some((backoff, Instant::now() + delay));
        Next::Retry(delay)
    }

    /// What is staged stands in the way of every later run, so this says where it is.
    fn rival(&self) -> ArchiveError {
        let reason = format!(
            "another backup has written to this archive, so the changes that wait in {} no longer fit it",
            self.local.location().display()
        );
        let remedy = "run one backup for each archive; if this is to be that one, stop the other and remove that folder";
        ArchiveError::refused(self.store.location(), reason, remedy)
    }

    fn upload_all(&mut self) -> Result<(), ArchiveError> {
        for numbers in
            staged_in(&*self.local)?.iter().filter_map(|segment| Numbers::parse(&segment.name))
        {
            let (name, began) = (numbers.name(), Instant::now());
            let bytes = self
                .staging
                .take(numbers)
                .map_err(CdcError::io(&self.local.location().join(&name)))?;
            store_once(&*self.store, &name, &bytes).map_err(|error| match error {
                ArchiveError::Refused { .. } => self.rival(),
                other => other,
            })?;
            if self.last_upload.is_none_or(|last| last.elapsed() > QUIET_BEFORE_LISTING) {
                let objects = self.store.list().map_err(CdcError::io(self.store.location()))?;
                if current_segments(&objects).last().is_some_and(|(_, newest)| newest.name != name)
                {
                    return Err(self.rival());
                }
            }
            self.last_upload = Some(began);
            self.local.delete(&[name]).map_err(ArchiveError::io(self.local.location()))?;
            self.shared.deliver(numbers.last, &self.upkeep);
        }
        Ok(())
    }
}
