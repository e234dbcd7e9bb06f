//! One running database: its backup, its targets, and what has been heard of each.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::Result;
use mvcc_log_archive::{BackupEvent, BackupGroup, GroupedBackup};
use mvcc_log_replicate::{Event, GroupedReplica, ReplicaGroup, ReplicateError};

use super::plan::{Plan, TargetPlan};
use crate::{advice, output};

/// A target's run starts anew at each turn, and would repeat its warnings. So many are remembered.
const REMEMBERED_WARNINGS: usize = 256;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the events of a backup or a target add up to.
#[derive(Clone, Default)]
pub(super) struct Tally {
    pub(super) gaps: u64,
    pub(super) errors: u64,
    pub(super) failure: Option<String>,
}

impl Tally {
    /// Says it unless it is the same failure again.
    fn fail(&mut self, part: &str, message: String) {
        self.errors += 1;
        if self.failure.as_ref() != Some(&message) {
            output::warn(format_args!("{part}: {message}; trying again"));
        }
        self.failure = Some(message);
    }
}

pub(super) struct Served {
    pub(super) label: String,
    /// The line of its entry.
    pub(super) line: usize,
    pub(super) backup: GroupedBackup,
    pub(super) heard: Arc<Mutex<Heard>>,
    archive: PathBuf,
    words: Vec<OsString>,
}

/// What the backup's threads write to.
#[derive(Default)]
pub(super) struct Heard {
    pub(super) tally: Tally,
    pub(super) targets: Vec<ServedTarget>,
    is_stored: bool,
}

pub(super) struct ServedTarget {
    pub(super) label: String,
    pub(super) replica: GroupedReplica,
    tally: Arc<Mutex<Tally>>,
    words: Vec<OsString>,
}

impl Served {
    pub(super) fn start(
        plan: Plan,
        (label, line): (String, usize),
        backups: &BackupGroup,
        replicas: &mut ReplicaGroup,
    ) -> Result<Self> {
        let heard = Arc::<Mutex<Heard>>::default();
        let (hearing, part) = (heard.clone(), format!("{label}: backup"));
        let report = move |event| lock(&hearing).note(&part, event);
        // The targets have to be there for the first event.
        let mut waiting = lock(&heard);
        let backup = backups.add(&plan.database, &plan.archive, &plan.options, report)?;
        let (archive, words) = (plan.archive.clone(), plan.words.clone());
        let served = Self { label, line, backup, heard: heard.clone(), archive, words };
        served.add_targets(&plan, &mut waiting, replicas)?;
        Ok(served)
    }

    /// Starts again whatever has other settings now, or is failing.
    pub(super) fn change(&mut self, plan: Plan, replicas: &mut ReplicaGroup) -> Result<()> {
        let mut heard = lock(&self.heard);
        let is_same = (&plan.archive, &plan.words) == (&self.archive, &self.words);
        let restarts = !is_same || heard.tally.failure.is_some();
        heard.is_stored &= plan.archive == self.archive;
        heard.targets.retain(|target| {
            let is_wanted = plan.targets.iter().any(|wanted| wanted.words == target.words);
            is_wanted && !restarts && !target.replica.status().is_failing
        });
        drop(heard);
        if restarts {
            self.backup.restart(&plan.archive, &plan.options);
        }
        (self.archive, self.words) = (plan.archive.clone(), plan.words.clone());
        self.add_targets(&plan, &mut lock(&self.heard), replicas)
    }

    fn add_targets(
        &self,
        plan: &Plan,
        heard: &mut Heard,
        replicas: &mut ReplicaGroup,
    ) -> Result<()> {
        for TargetPlan { address, options, words } in &plan.targets {
            if heard.targets.iter().any(|target| target.words == *words) {
                continue;
            }
            let (label, tally) = (address.to_string(), Arc::<Mutex<Tally>>::default());
            let report = reporter(format!("{}: {label}", self.label), tally.clone());
            let replica = replicas.add(&plan.database, &plan.archive, address, options, report)?;
            if heard.is_stored {
                replica.announce(0, SystemTime::now());
            }
            replica.set_source_failure(heard.tally.failure.clone());
            heard.targets.push(ServedTarget { label, replica, tally, words: words.clone() });
        }
        Ok(())
    }

    /// Whether its backup has ended, and its targets have all of that or are failing.
    pub(super) fn is_drained(&self) -> bool {
        self.backup.is_finished() && self.all_targets(GroupedReplica::is_settled)
    }

    pub(super) fn all_targets(&self, holds: impl Fn(&GroupedReplica) -> bool) -> bool {
        lock(&self.heard).targets.iter().all(|target| holds(&target.replica))
    }
}

impl ServedTarget {
    pub(super) fn tally(&self) -> Tally {
        let is_failing = self.replica.status().is_failing;
        let mut tally = lock(&self.tally).clone();
        tally.failure.take_if(|_| !is_failing);
        tally
    }
}

impl Heard {
    fn note(&mut self, part: &str, event: BackupEvent) {
        let replicas = self.targets.iter().map(|target| &target.replica);
        match event {
            BackupEvent::Stored { bytes, seen_at, .. } => {
                self.is_stored = true;
                replicas.for_each(|replica| replica.announce(bytes, seen_at));
            }
            BackupEvent::Failed(error) => {
                self.tally.fail(part, advice::explain(&error.into()));
                replicas.for_each(|replica| replica.set_source_failure(self.tally.failure.clone()));
            }
            BackupEvent::Recovered => {
                self.tally.failure = None;
                output::note(format_args!("{part}: {event}"));
                replicas.for_each(|replica| replica.set_source_failure(None));
            }
            BackupEvent::Source(notice) => {
                output::warn(format_args!("{part}: {}", advice::notice(&notice)))
            }
            event => {
                self.tally.gaps += u64::from(matches!(event, BackupEvent::Break { .. }));
                self.tally.errors += u64::from(matches!(event, BackupEvent::Trouble(_)));
                output::warn(format_args!("{part}: {event}"));
            }
        }
    }
}

fn reporter(part: String, tally: Arc<Mutex<Tally>>) -> impl FnMut(Result<Event, ReplicateError>) {
    let mut said = HashSet::new();
    move |event| match event {
        Err(error) => lock(&tally).fail(&part, advice::explain(&error.into())),
        Ok(event @ Event::Gap { .. }) => {
            lock(&tally).gaps += 1;
            output::warn(format_args!("{part}: {event}"));
        }
        Ok(event @ Event::Reconciled { .. }) => output::note(format_args!("{part}: {event}")),
        Ok(event) => {
            if said.len() >= REMEMBERED_WARNINGS {
                said.clear();
            }
            let text = match &event {
                Event::Source(notice) => advice::notice(notice),
                _ => advice::event(&event),
            };
            if said.insert(text.clone()) || matches!(event, Event::Parked { .. }) {
                output::warn(format_args!("{part}: {text}"));
            }
        }
    }
}
