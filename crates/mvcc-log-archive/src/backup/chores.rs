//! The work behind a backup that may wait for the network, or take long.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use mvcc_log_history::archive::Archive;
use mvcc_log_history::{HistoryError, Next, TailReader, lock};

use super::upkeep::Upkeep;
use super::upload::Uploader;
use crate::ArchiveError;
use crate::lease::Lease;
use crate::merge::block_of;

/// Which of those that take turns for a backup is wanted. Each can have a thread of its own.
#[derive(Clone)]
pub enum Wake {
    /// [`Backup::turn`](super::Backup::turn), which waits for the disk.
    Recorder,
    /// [`Chores::upload`], which waits for the network.
    Uploader,
    /// [`Chores::keep_up`], which may take long.
    Upkeep,
    /// Nobody, but [`Chores::has_stored`] may now hold for a commit that waits.
    Stored,
    /// [`Pulses::turn`](crate::Pulses::turn), which must not wait for any of the others.
    Pulse,
    /// Whatever reads the database's files between the recorder's turns, with this reader from now on. A checkpoint that
    /// is not held leaves only milliseconds for that.
    Lookout(Weak<TailReader>),
}

pub(super) type Waker = Arc<dyn Fn(Wake) + Send + Sync>;

/// What the recorder and the upkeep leave for each other.
#[derive(Default)]
pub(super) struct Findings {
    /// Whether commits have come since the archive was last listed.
    pub(super) has_commits: bool,
    /// Whether the archive is to be checked now, and not at the usual time.
    pub(super) wants_audit: bool,
    /// The pass whose pages are to have their structure checked.
    pub(super) unchecked_pass: Option<u64>,
    /// How that went for a pass.
    pub(super) structure: Option<(u64, Result<(), HistoryError>)>,
    /// What keeps the archive from being restored, as it was up to this segment.
    pub(super) damage: Option<(u64, HistoryError)>,
    /// An object that the store will not give. No restore gets past that, so a new base would not help.
    pub(super) refusal: Option<HistoryError>,
}

/// The work behind a backup. It asks for turns through the backup's waker.
pub struct Chores {
    archive: Archive,
    pub(super) wake: Waker,
    pub(super) uploader: Option<Mutex<Uploader>>,
    pub(super) lease: Option<Arc<Lease>>,
    pub(super) upkeep: Mutex<Upkeep>,
    pub(super) findings: Mutex<Findings>,
    /// The last segment that this run has brought to the archive.
    delivered: AtomicU64,
    /// Set when the backup is ending, so that uploads do not wait for their interval.
    pub(super) is_hurried: AtomicBool,
    is_closed: AtomicBool,
}

impl Chores {
    pub(super) fn new(
        archive: Archive,
        wake: Waker,
        uploader: Option<Uploader>,
        upkeep: Upkeep,
    ) -> Self {
        let (findings, delivered, is_hurried, is_closed) = Default::default();
        let (lease, upkeep) = (uploader.as_ref().map(|it| it.lease.clone()), Mutex::new(upkeep));
        let uploader = uploader.map(Mutex::new);
        Self { archive, wake, uploader, lease, upkeep, findings, delivered, is_hurried, is_closed }
    }

    /// Takes the lease if need be, and uploads the staged segments that are due. After an error, call it again later.
    pub fn upload(&self, now: Instant) -> Result<Next, ArchiveError> {
        let Some(uploader) = &self.uploader else { return Ok(Next::WhenWoken) };
        let mut uploader = lock(uploader);
        if self.is_closed.load(SeqCst) {
            return Ok(Next::WhenWoken);
        }
        uploader.turn(now, self.is_hurried.load(SeqCst), |segment| self.note_delivered(segment))
    }

    /// Whether the archive has this segment, and no other backup can have taken it over.
    pub fn has_stored(&self, segment: u64) -> bool {
        self.delivered() >= segment && self.has_archive()
    }

    /// Checks, merges and prunes what is due. None of that loses anything by failing.
    pub fn keep_up(&self, now: Instant) -> Next {
        let mut upkeep = lock(&self.upkeep);
        if self.is_closed.load(SeqCst) {
            return Next::WhenWoken;
        }
        let next = upkeep.turn(now, self);
        let findings = lock(&self.findings);
        if findings.structure.is_some() || findings.damage.is_some() {
            (self.wake)(Wake::Recorder);
        }
        next
    }

    /// Whether the archive is this backup's to change.
    pub(super) fn has_archive(&self) -> bool {
        !self.is_closed.load(SeqCst) && self.lease.as_ref().is_none_or(|lease| lease.is_held())
    }

    pub(super) fn delivered(&self) -> u64 {
        self.delivered.load(SeqCst)
    }

    pub(super) fn note_delivered(&self, segment: u64) {
        self.archive.set_written(segment);
        if block_of(segment) > block_of(self.delivered.swap(segment, SeqCst)) {
            (self.wake)(Wake::Upkeep);
        }
        (self.wake)(Wake::Stored);
    }

    /// Waits for an upload that is under way. No other chore begins after this.
    pub(super) fn close(&self) {
        self.is_closed.store(true, SeqCst);
        drop(self.uploader.as_ref().map(lock));
    }
}
