//! Waits until archives are free, and keeps their databases up to date meanwhile.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mvcc_log_archive::{
    ArchiveError, BackupOptions, FleetLease, Holder, Location, Standby, in_parallel, is_blank,
};
use mvcc_log_history::Progress;

use crate::Report;
use crate::backups::Backups;

/// How often the lease is looked at, and an archive that has just changed.
const POLL: Duration = Duration::from_millis(250);
/// An archive that stays as it is gets looked at this often, or less so among many.
const IDLE_POLL: Duration = Duration::from_secs(1);
const IDLE_POLL_FOR_EACH: Duration = Duration::from_millis(50);
/// How often new archives are looked for.
const ROSTER_INTERVAL: Duration = Duration::from_secs(15);

/// A database that may have to be restored, with its archive and the options of its backup.
pub type Candidate = (PathBuf, Location, BackupOptions);

/// What standing by needs of its owner.
pub struct Waiting<'a> {
    /// Finds the databases. It is asked again and again, and once more before the end.
    pub find: &'a mut dyn FnMut() -> Result<Vec<Candidate>, ArchiveError>,
    /// Hears of what happens to a database, or with `None` to all.
    pub report: &'a mut dyn FnMut(Option<&Path>, Report),
    /// Counts the databases of each pass.
    pub progress: &'a Progress,
    /// Setting this gives up.
    pub stop: &'a AtomicBool,
}

pub(crate) struct Member {
    pub(crate) standby: Standby,
    /// Whether it is a standby. If not, it only restores a missing database, and a live holder is an error.
    waits: bool,
    due: Instant,
    pause: Duration,
    trouble: Option<String>,
}

pub(crate) struct Standbys<'w, 'a> {
    backups: &'w Backups,
    waiting: &'w mut Waiting<'a>,
    pub(crate) members: BTreeMap<PathBuf, Member>,
    found_at: Option<Instant>,
    /// The member whose archive was found to be held last. One is enough to watch.
    watched: Option<PathBuf>,
    told_holder: Option<String>,
    trouble: Option<String>,
}

impl<'w, 'a> Standbys<'w, 'a> {
    pub(crate) fn new(backups: &'w Backups, waiting: &'w mut Waiting<'a>) -> Self {
        let (members, found_at, watched, told_holder, trouble) = Default::default();
        Self { backups, waiting, members, found_at, watched, told_holder, trouble }
    }

    /// Returns once nobody else has an archive and every database has all of its own; `false` if it was stopped.
    pub(crate) fn wait(
        &mut self,
        mut fleet: Option<&mut FleetLease>,
    ) -> Result<bool, ArchiveError> {
        while !self.waiting.stop.load(Relaxed) {
            match self.turn(fleet.as_deref_mut()) {
                Ok(true) => {
                    if self.told_holder.take().is_some() {
                        (self.waiting.report)(None, Report::TakingOver);
                    }
                    for (path, member) in self.members.iter().filter(|(path, _)| is_blank(path)) {
                        let archive = member.standby.archive().path().to_owned();
                        (self.waiting.report)(Some(path), Report::NothingToRestore(archive));
                    }
                    return Ok(true);
                }
                Ok(false) => {
                    if self.trouble.take().is_some() {
                        (self.waiting.report)(None, Report::Recovered);
                    }
                }
                Err(error)
                    if error.may_pass()
                        && (fleet.is_some() || self.members.values().any(|it| it.waits)) =>
                {
                    if is_new_trouble(&mut self.trouble, &error) {
                        (self.waiting.report)(None, Report::Behind(error));
                    }
                }
                Err(error) => return Err(error),
            }
            std::thread::sleep(POLL);
        }
        Ok(false)
    }

    fn turn(&mut self, fleet: Option<&mut FleetLease>) -> Result<bool, ArchiveError> {
        let mut holder = fleet.map_or(Ok(Holder::Nobody), FleetLease::take)?;
        self.backups.pulse_task.wake();
        let watched = self.watched.as_ref().and_then(|path| self.members.get_mut(path));
        if let (Holder::Nobody, Some(member)) = (&holder, watched) {
            holder = member.holder()?;
        }
        let is_roster_old = self.found_at.is_none_or(|at| at.elapsed() > ROSTER_INTERVAL);
        if holder == Holder::Nobody || is_roster_old {
            self.find()?;
        }
        if holder == Holder::Nobody {
            let holders = in_parallel(&mut self.members, |(path, member)| {
                Ok((path.clone(), member.holder()?))
            });
            let holders = holders.into_iter().collect::<Result<Vec<_>, ArchiveError>>()?;
            let held = holders.into_iter().find(|(_, holder)| *holder != Holder::Nobody);
            (self.watched, holder) =
                held.map_or((None, Holder::Nobody), |(path, holder)| (Some(path), holder));
        }
        if let Some(name) = name_of(&holder).filter(|&it| self.told_holder.as_deref() != Some(it)) {
            self.told_holder = Some(name.to_owned());
            (self.waiting.report)(None, Report::StandingBy(name.to_owned()));
        }
        Ok(self.follow(&holder)? && holder == Holder::Nobody)
    }

    fn find(&mut self) -> Result<(), ArchiveError> {
        for (database, archive, mut options) in (self.waiting.find)()? {
            let is_wanted = options.is_standby || (options.restores && is_blank(&database));
            if is_wanted && !self.members.contains_key(&database) {
                options.pulses = self.backups.pulses.clone();
                let standby = Standby::new(&database, &archive, &options)?;
                let waits = options.is_standby;
                let member =
                    Member { standby, waits, due: Instant::now(), pause: POLL, trouble: None };
                self.members.insert(database, member);
            }
        }
        self.found_at = Some(Instant::now());
        Ok(())
    }

    /// Follows those that are due, and with no holder all. Returns whether each has succeeded.
    fn follow(&mut self, holder: &Holder) -> Result<bool, ArchiveError> {
        let now = Instant::now();
        let longest = IDLE_POLL.max(IDLE_POLL_FOR_EACH * self.members.len() as u32);
        let is_free = *holder == Holder::Nobody;
        let due =
            Vec::from_iter(self.members.iter_mut().filter(|(_, it)| is_free || it.due <= now));
        let (progress, stop) = (self.waiting.progress, self.waiting.stop);
        progress.restart(due.len() as u64);
        let outcomes = in_parallel(due, |(path, member)| {
            let outcome =
                if stop.load(Relaxed) { Ok(false) } else { member.standby.follow(holder, now) };
            member.pause = match outcome {
                Ok(true) => Duration::ZERO,
                _ => (member.pause * 2).clamp(POLL, longest),
            };
            member.due = Instant::now() + member.pause;
            progress.add_one();
            (path, member, outcome)
        });
        let (mut is_whole, mut failure) = (!stop.load(Relaxed), None);
        for (path, member, outcome) in outcomes {
            let mut report = |report| (self.waiting.report)(Some(path), report);
            member.standby.take_kept().into_iter().map(Report::Kept).for_each(&mut report);
            is_whole &= outcome.is_ok();
            match outcome {
                Ok(has_changed) => {
                    if member.trouble.take().is_some() {
                        report(Report::Recovered);
                    }
                    if has_changed && !member.waits {
                        report(Report::Restored);
                    }
                }
                Err(error) if !(error.may_pass() && member.waits) => {
                    failure = failure.or(Some(error))
                }
                Err(error) if is_new_trouble(&mut member.trouble, &error) => {
                    report(Report::Behind(error))
                }
                Err(_) => {}
            }
        }
        failure.map_or(Ok(is_whole), Err)
    }
}

impl Member {
    fn holder(&mut self) -> Result<Holder, ArchiveError> {
        let holder = self.standby.holder()?;
        match name_of(&holder).filter(|_| !self.waits && !matches!(holder, Holder::Silent(_))) {
            Some(name) => Err(ArchiveError::taken(self.standby.archive().path(), name)),
            None => Ok(holder),
        }
    }
}

/// Remembers an error's text, and says whether it differs from the one before.
pub(crate) fn is_new_trouble(last: &mut Option<String>, error: &ArchiveError) -> bool {
    let before = last.replace(error.to_string());
    before != *last
}

fn name_of(holder: &Holder) -> Option<&str> {
    match holder {
        Holder::Nobody => None,
        Holder::Silent(name) | Holder::Alive(name) => Some(name),
        Holder::Here => Some("another process on this machine"),
    }
}
