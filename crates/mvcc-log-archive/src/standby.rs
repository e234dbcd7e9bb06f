//! What a backup does while another has its archive: it follows that, and watches the lease.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use mvcc_log_history::archive::{Archive, Sealed, is_missing};
use mvcc_log_store::{Location, Store, create_folder};

use crate::backup::staging_folder;
use crate::claim::ClaimedFolder;
use crate::lease::{Holder, Lease, Witness, seat_of};
use crate::restore::IfForeign;
use crate::{ArchiveError, BackupOptions, Follower, Kept, RestoreOptions, random};

/// One database that waits for its archive. It writes nothing there. Drop it before the backup starts.
pub struct Standby {
    follower: Follower,
    /// For a remote archive: its lease, the staging folder, and the lock on that folder once it is taken.
    lease: Option<(Lease, PathBuf, Option<ClaimedFolder>)>,
}

impl Standby {
    /// Makes the database's folder. Nothing is read yet.
    pub fn new(
        database: &Path,
        archive: &Location,
        options: &BackupOptions,
    ) -> Result<Self, ArchiveError> {
        Self::in_store(database, archive.open(0o600)?, options)
    }

    /// Like [`new`](Self::new) with any store, which counts as remote if its location is a URL.
    #[doc(hidden)]
    pub fn in_store(
        database: &Path,
        store: Arc<dyn Store>,
        options: &BackupOptions,
    ) -> Result<Self, ArchiveError> {
        // A later turn tries again.
        store.stop_waiting_at(&Arc::new(AtomicBool::new(true)));
        if let Some(folder) = database.parent().filter(|folder| !folder.as_os_str().is_empty()) {
            create_folder(folder).map_err(ArchiveError::io(folder))?;
        }
        let archive = Archive::in_store(Sealed::over(store.clone(), options.archive_key.as_ref()));
        let lease = archive.is_remote().then(|| {
            let staging = staging_folder(database, store.location(), options);
            (Lease::new(store, random(), Witness::blank(), options), staging, None)
        });
        let mut restoring = RestoreOptions::new();
        restoring.reading.reader = options.reader.clone();
        Ok(Self { follower: Follower::of(archive, database, &restoring)?, lease })
    }

    /// The archive, as far as it has been read.
    pub fn archive(&self) -> &Archive {
        &self.follower.archive
    }

    /// Who has the archive now.
    pub fn holder(&mut self) -> Result<Holder, ArchiveError> {
        let is_here = self.is_backed_up_here()?;
        Ok(match &self.lease {
            _ if is_here => Holder::Here,
            Some((lease, ..)) => lease.holder()?,
            None => ClaimedFolder::holder_of(self.archive().path())
                .map_or(Holder::Nobody, Holder::Alive),
        })
    }

    fn is_backed_up_here(&mut self) -> Result<bool, ArchiveError> {
        let Some((lease, staging, claim @ None)) = &mut self.lease else {
            let is_held =
                self.lease.is_none() && ClaimedFolder::holder_of(self.archive().path()).is_some();
            return Ok(is_held
                && self.archive().refresh().and_then(|_| self.follower.is_last_written())?);
        };
        if ClaimedFolder::holder_of(staging).is_none() {
            lease.seat = seat_of(claim.insert(ClaimedFolder::take(staging)?));
        }
        Ok(claim.is_none())
    }

    /// Brings the database up to date, and says whether that changed it. Only a holder that is alive makes it give up
    /// commits that a backup could go on from. With no holder it lists the archive, so that it misses nothing.
    pub fn follow(&mut self, holder: &Holder, now: Instant) -> Result<bool, ArchiveError> {
        if self.is_backed_up_here()? {
            return Ok(false);
        }
        let looked = match holder {
            Holder::Nobody => self.archive().refresh().map(drop),
            _ => self.follower.look(now),
        };
        match looked {
            Err(error) if is_missing(&error) && self.lease.is_none() => return Ok(false),
            looked => looked?,
        }
        let index = self.archive().index()?;
        // Its first backup was cut short, or is still storing the pages.
        let has_state = index.damage().next().is_some()
            || index.generations.iter().any(|it| index.has_image(it));
        drop(index);
        let if_foreign = if let Holder::Alive(_) = holder {
            IfForeign::KeptIfRelated
        } else {
            IfForeign::MayLead
        };
        Ok(has_state && self.follower.update(if_foreign)?.is_some())
    }

    /// See [`Follower::take_kept`].
    pub fn take_kept(&mut self) -> Vec<Kept> {
        self.follower.take_kept()
    }
}

/// One lease for a whole fleet, so that two standbys never take over a part each. It is held until this is dropped.
pub struct FleetLease(Claim);

enum Claim {
    Remote(Box<Lease>),
    Folder(PathBuf, Option<ClaimedFolder>),
}

impl FleetLease {
    /// The lease of the archives under `root`, which is not taken yet.
    pub fn new(root: &Location, options: &BackupOptions) -> Result<Self, ArchiveError> {
        Ok(Self(match root.join(".fleet") {
            Location::Folder(folder) => Claim::Folder(folder, None),
            remote => {
                let store = remote.open(0)?;
                store.stop_waiting_at(&Arc::new(AtomicBool::new(true)));
                Claim::Remote(Lease::new(store, random(), Witness::blank(), options).into())
            }
        }))
    }

    /// Takes it if it is free, and returns who else has it.
    pub fn take(&mut self) -> Result<Holder, ArchiveError> {
        let taken = match &mut self.0 {
            Claim::Remote(lease) if lease.is_held() => Ok(()),
            Claim::Remote(lease) => match lease.holder()? {
                Holder::Nobody => lease.take().map(drop),
                holder => return Ok(holder),
            },
            Claim::Folder(_, Some(_)) => Ok(()),
            Claim::Folder(folder, claim) => match ClaimedFolder::holder_of(folder) {
                Some(holder) => return Ok(Holder::Alive(holder)),
                None => ClaimedFolder::take(folder).map(|taken| *claim = Some(taken)),
            },
        };
        match taken {
            Err(ArchiveError::Leased { .. } | ArchiveError::Taken { .. }) => {
                Ok(Holder::Silent("a process that started at the same moment".into()))
            }
            taken => taken.map(|()| Holder::Nobody),
        }
    }
}

impl Drop for FleetLease {
    fn drop(&mut self) {
        if let Claim::Remote(lease) = &self.0 {
            lease.release();
        }
    }
}
