//! Where a backup's segments go, and the threads that upload, merge and prune behind it.
//!
//! A folder takes segments directly. For a remote store they are staged in a local folder, so that a held checkpoint
//! never waits for the network.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mvcc_log_cdc::{CdcError, Remedy};
use mvcc_log_history::archive::{Archive, Numbers, current_segments};
use mvcc_log_history::store::{self, Folder, Store, private_mode};

use super::BackupOptions;
use crate::claim::ClaimedFolder;
use crate::merge::{FAN_IN, merge_due};
use crate::prune::prune_archive;
use crate::recorder::{Staging, store_once};
use crate::{ArchiveError, PruneOptions};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// At the end, staged segments are given up on after this long with no progress. They stay for the next run.
const PATIENCE: Duration = Duration::from_secs(120);
/// A rival would need longer than this to store a block of segments, merge it and so free our next name.
const QUIET_BEFORE_LISTING: Duration = Duration::from_secs(1);
/// While more than this waits for the network, a pass over the database waits too.
const MAX_STAGED_LEN: u64 = 16 << 20;

pub(super) struct Outbox {
    pub(super) archive: Archive,
    /// Where the recorder stores.
    pub(super) local: Arc<dyn Store>,
    /// The same place, if the archive is elsewhere.
    pub(super) staging: Option<Arc<Staging>>,
    retain: Option<Duration>,
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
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

    /// Waits up to `limit` for `is_ready`; `None` once the outbox is closed.
    fn wait(
        &self,
        limit: Duration,
        is_ready: impl Fn(&State) -> bool,
    ) -> Option<MutexGuard<'_, State>> {
        let waited = self
            .changed
            .wait_timeout_while(self.lock(), limit, |state| !state.is_closed && !is_ready(state));
        Some(waited.unwrap_or_else(PoisonError::into_inner).0).filter(|state| !state.is_closed)
    }
}

impl Outbox {
    /// Claims the archive, and uploads what an earlier run left staged.
    pub(super) fn open(
        database: &Path,
        location: &Path,
        options: &BackupOptions,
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
        let mut outbox = Self {
            archive: Archive::in_store(store.clone()),
            local: local.clone(),
            staging: staging.clone(),
            retain: options.retain,
            shared: shared.clone(),
            threads: Vec::new(),
            _claim: claim,
        };
        if let Some(staging) = staging {
            let (store, shared) = (store.clone(), shared.clone());
            let mut uploader = Uploader { local, staging, store, shared, last_upload: None };
            uploader.upload_all()?;
            outbox.spawn("mvcc-log-upload", move || uploader.run())?;
        }
        let retain = options.retain;
        outbox.spawn("mvcc-log-merge", move || {
            keep_house(&Archive::in_store(store), &shared, retain)
        })?;
        Ok(outbox)
    }

    fn spawn(
        &mut self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<(), ArchiveError> {
        let thread = std::thread::Builder::new().name(name.into()).spawn(work);
        self.threads.push(thread.map_err(ArchiveError::io(self.archive.path()))?);
        Ok(())
    }

    /// The recorder has saved up to this segment.
    pub(super) fn note_saved(&self, segment: u64) {
        if self.shared.lock().saved != segment {
            self.shared.update(|state| {
                state.saved = segment;
                state.delivered = if self.staging.is_some() { state.delivered } else { segment };
            });
        }
    }

    fn staged(&self) -> Result<Vec<store::Listed>, ArchiveError> {
        if self.staging.is_some() { staged_in(&*self.local) } else { Ok(Vec::new()) }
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
        let now = self
            .shared
            .wait(FIRST_DELAY, |state| state.delivered != before || state.trouble.is_some())
            .map(|state| state.delivered);
        if now != Some(before) {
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

    /// Ends the threads, and does what housekeeping is left.
    pub(super) fn finish(&mut self) -> Result<(), ArchiveError> {
        self.close();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        if self.archive.refresh()?.is_empty() {
            return Ok(());
        }
        merge_due(&self.archive, || true)?;
        self.retain.map_or(Ok(()), |retain| prune_older_than(&self.archive, retain))
    }

    fn close(&self) {
        self.shared.update(|state| state.is_closed = true);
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
    last_upload: Option<Instant>,
}

impl Uploader {
    fn run(mut self) {
        let (mut delay, mut seen) = (FIRST_DELAY, 0);
        // Long passes store segments without saying so, hence the limit.
        while let Some(saved) = self
            .shared
            .wait(Duration::from_millis(500), |state| state.saved != seen)
            .map(|state| state.saved)
        {
            match self.upload_all() {
                Ok(()) => (delay, seen) = (FIRST_DELAY, saved),
                Err(error) => {
                    self.shared.update(|state| state.trouble = Some(error));
                    drop(self.shared.wait(delay, |_| false));
                    delay = (delay * 2).min(LONGEST_DELAY);
                }
            }
        }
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
            self.shared.update(|state| state.delivered = numbers.last);
        }
        Ok(())
    }
}

fn keep_house(archive: &Archive, shared: &Shared, retain: Option<Duration>) {
    let block = |state: &State| state.delivered.saturating_sub(1) / FAN_IN;
    let interval = retain.map_or(Duration::MAX, |retain| {
        (retain / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600))
    });
    let (mut merged, mut pruned_at) = (0, Instant::now());
    while let Some(now) = shared
        .wait(interval.min(Duration::from_secs(3600)), |state| block(state) > merged)
        .map(|state| block(&state))
    {
        let mut outcome = if std::mem::replace(&mut merged, now) < now {
            merge_due(archive, || !shared.lock().is_closed)
        } else {
            Ok(())
        };
        if let Some(retain) =
            retain.filter(|_| pruned_at.elapsed() >= interval && shared.lock().delivered > 0)
        {
            (outcome, pruned_at) =
                (outcome.and_then(|()| prune_older_than(archive, retain)), Instant::now());
        }
        // Neither loses anything by failing, and each is tried again.
        if let Err(error) = outcome {
            tracing::warn!(%error, "old segments were not merged or pruned");
        }
    }
}

fn prune_older_than(archive: &Archive, age: Duration) -> Result<(), ArchiveError> {
    let report =
        prune_archive(archive, &PruneOptions { older_than: Some(age), ..PruneOptions::new() })?;
    if report.generations > 0 {
        tracing::info!(generations = report.generations, bytes = report.bytes, "pruned");
    }
    Ok(())
}
