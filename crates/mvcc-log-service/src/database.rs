//! One served database: the rules that tie its targets to its backup.
//!
//! A target reads the backup's archive and never the database. It waits until the backup has stored something, is woken
//! each time that it stores more, and records the backup's failure as its own error. When the backup starts anew, so do
//! its targets.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use mvcc_log_archive::{BackupEvent, BackupMode, BackupOptions, Location};
use mvcc_log_replicate::{Address, ReplicateOptions};

use crate::backups::{BackupNews, Backups, Mailbox, Member};
use crate::targets::{Feed, Handle, Targets};
use crate::{Failure, Observer, Part, Report, Status, lock};

/// What to run for one database, which need not exist yet.
#[derive(Debug, Clone)]
pub struct DatabasePlan {
    /// Its file.
    pub database: PathBuf,
    /// Where its backup is.
    pub archive: Location,
    /// The backup's options. Their `mode` and `stop` are not used.
    pub options: BackupOptions,
    /// The words that the options were read from. A change in them restarts the backup.
    pub words: Vec<OsString>,
    /// What the backup feeds.
    pub targets: Vec<TargetPlan>,
}

/// What to run for one target.
#[derive(Debug, Clone)]
pub struct TargetPlan {
    /// Where it is.
    pub address: Address,
    /// Its options. Their `resync`, `follow`, `until` and `stop` are not used.
    pub options: ReplicateOptions,
    /// The words that the address and the options were read from. A change in them restarts the target.
    pub words: Vec<OsString>,
}

pub(crate) struct Database {
    backup: Arc<Mailbox>,
    feed: Feed,
    /// What the backup was started with.
    settings: (Location, Vec<OsString>),
    ties: Arc<Mutex<Ties>>,
}

/// The state that the backup's threads update with its news.
struct Ties {
    observer: Arc<dyn Observer>,
    /// The backup's counts and failure.
    status: Status,
    /// Each with the words of its plan.
    targets: Vec<(Vec<OsString>, Handle)>,
    has_stored: bool,
}

/// A served backup ends as soon as it can be restored, and leaves a base that is under way for its next start.
fn served(plan: &DatabasePlan) -> BackupOptions {
    let mut options = plan.options.clone();
    (options.mode, options.stop) = (BackupMode::AwaitAndFollow, Arc::default());
    options.finishes_base = false;
    options
}

impl Database {
    pub(crate) fn start(
        label: &str,
        plan: &DatabasePlan,
        backups: &Arc<Backups>,
        targets: &Targets,
        observer: &Arc<dyn Observer>,
    ) -> Result<Self, Failure> {
        let status = Status { part: Part::backup(label), ..Status::default() };
        let ties =
            Ties { observer: observer.clone(), status, targets: Vec::new(), has_stored: false };
        let ties = Arc::new(Mutex::new(ties));
        let shared = ties.clone();
        let tell = move |news| lock(&shared).hear(news);
        let member = Member::new(backups, &plan.database, &plan.archive, &served(plan), tell)
            .map_err(Failure::Backup)?;
        let feed =
            Feed { database: plan.database.clone(), archive: member.backup.archive().clone() };
        lock(&ties).add_targets(plan, &feed, targets)?;
        let backup = member.start().map_err(Failure::Backup)?;
        Ok(Self { backup, feed, settings: (plan.archive.clone(), plan.words.clone()), ties })
    }

    /// Starts again whatever has other settings now, or is failing.
    pub(crate) fn change(&mut self, plan: &DatabasePlan, targets: &Targets) -> Result<(), Failure> {
        let (settings, mut ties) = ((plan.archive.clone(), plan.words.clone()), lock(&self.ties));
        if settings != self.settings || ties.status.failure.is_some() {
            let restarted = self.backup.restart(&plan.archive, &served(plan));
            (self.feed.archive, self.settings) = (restarted.map_err(Failure::Backup)?, settings);
            (ties.targets, ties.has_stored) = (Vec::new(), false);
        }
        ties.targets.retain(|(words, target)| {
            plan.targets.iter().any(|wanted| wanted.words == *words)
                && target.status().failure.is_none()
        });
        ties.add_targets(plan, &self.feed, targets)
    }

    /// Has the backup store all that the database has now, and end.
    pub(crate) fn finish(&self) {
        self.backup.finish();
    }

    /// Whether an application may start on it, once that is known.
    pub(crate) fn may_start(&self) -> Option<bool> {
        self.backup.may_start()
    }

    pub(crate) fn is_backed_up(&self) -> bool {
        self.backup.is_finished()
    }

    /// Whether its backup has ended, and its targets have all of that or are failing.
    pub(crate) fn is_drained(&self) -> bool {
        self.is_backed_up() && lock(&self.ties).handles().all(Handle::is_settled)
    }

    /// Has its targets end between transactions, and says whether they have.
    pub(crate) fn stop_targets(&self) -> bool {
        let ties = lock(&self.ties);
        ties.handles().for_each(Handle::stop);
        ties.handles().all(Handle::is_stopped)
    }

    /// The backup's status, and then each target's.
    pub(crate) fn statuses(&self) -> Vec<Status> {
        let ties = lock(&self.ties);
        let own = self.backup.status(ties.status.clone());
        let targets = ties.handles().map(Handle::status).map(|target| Status {
            behind_since: target.behind_since.into_iter().chain(own.behind_since).min(),
            behind_bytes: target.behind_bytes + own.behind_bytes,
            ..target
        });
        [own.clone()].into_iter().chain(targets).collect()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.finish();
        lock(&self.ties).targets.clear();
    }
}

impl Ties {
    fn handles(&self) -> impl Iterator<Item = &Handle> {
        self.targets.iter().map(|(_, target)| target)
    }

    fn add_targets(
        &mut self,
        plan: &DatabasePlan,
        feed: &Feed,
        targets: &Targets,
    ) -> Result<(), Failure> {
        for wanted in &plan.targets {
            if self.targets.iter().any(|(words, _)| *words == wanted.words) {
                continue;
            }
            let part = Part { name: wanted.address.to_string(), ..self.status.part.clone() };
            let target =
                targets.add(part, feed, wanted, &self.observer).map_err(Failure::Target)?;
            if self.has_stored {
                target.announce(0, SystemTime::now());
            }
            target.set_backup_failure(self.status.failure.clone());
            self.targets.push((wanted.words.clone(), target));
        }
        Ok(())
    }

    fn hear(&mut self, news: BackupNews) {
        match news {
            BackupNews::Event(BackupEvent::Stored { bytes, seen_at, .. }) => {
                self.has_stored = true;
                self.handles().for_each(|target| target.announce(bytes, seen_at));
            }
            BackupNews::Event(BackupEvent::Unrestorable(error)) => {
                self.status.fail(Failure::Backup(error.into()), &*self.observer)
            }
            BackupNews::Event(BackupEvent::Restorable) => {}
            BackupNews::Unheld => self.observer.hear(&self.status.part, Report::UnheldCheckpoint),
            BackupNews::Event(event) => {
                self.status.count_gap(&event);
                self.status.errors += u64::from(matches!(event, BackupEvent::Trouble(_)));
                self.observer.hear(&self.status.part, Report::Backup(event));
            }
            BackupNews::Failed(error, _) | BackupNews::Ended(_, Some((error, _))) => {
                self.status.fail(Failure::Backup(error), &*self.observer)
            }
            BackupNews::Recovered => {
                self.status.failure = None;
                self.observer.hear(&self.status.part, Report::Recovered);
            }
            BackupNews::Ended(_, None) => {}
        }
        self.handles().for_each(|target| target.set_backup_failure(self.status.failure.clone()));
    }
}
