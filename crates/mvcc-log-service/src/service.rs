//! The roster: the databases that are served, as they come, change and go.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mvcc_log_archive::{ArchiveError, BackupOptions, FleetLease, Location};

use crate::backups::{Backups, CommandNews};
use crate::database::Database;
use crate::hold::{Held, Moment};
use crate::standby::Standbys;
use crate::targets::Targets;
use crate::{DatabasePlan, Failure, Observer, Status, Waiting, lock};

/// How often the end of the jobs is looked for.
const ENDING_POLL: Duration = Duration::from_millis(20);
/// After a signal, targets get this long to take the last of their backups.
const LAST_CALL: Duration = Duration::from_secs(5);

/// Any number of databases, each with a backup and the targets that this feeds. Failures are tried again for ever.
pub struct Service {
    backups: Arc<Backups>,
    targets: Targets,
    observer: Arc<dyn Observer>,
    roster: Mutex<Roster>,
    to_inbox: Sender<CommandNews>,
    /// The command's news, and a call on a file that no backup knew, which waits while the owner may add one.
    inbox: Mutex<(Receiver<CommandNews>, Option<Held>)>,
}

#[derive(Default)]
struct Roster {
    served: BTreeMap<PathBuf, Database>,
    /// Those that were dismissed, until their targets have all of their backups.
    leaving: Vec<Database>,
    /// Databases whose commits are to be durable, and that cannot be served.
    unserved: Vec<PathBuf>,
    /// The lease that all standbys of these databases share. It is released after every job has ended.
    fleet: Option<FleetLease>,
}

/// What [`Service::wait`] has met.
#[derive(Debug)]
pub enum CommandEvent {
    /// The command is about to write a database that is not served. It waits until the next call of `wait`, so a backup
    /// that is started before that misses nothing.
    UnknownDatabase,
    /// The command has ended, or cannot be waited for and was told to end.
    Exited(io::Result<ExitStatus>),
}

impl Service {
    /// A service with no database yet.
    pub fn start(observer: impl Observer + 'static) -> io::Result<Self> {
        let (to_inbox, news) = channel();
        Ok(Self {
            backups: Backups::start()?,
            targets: Targets::default(),
            observer: Arc::new(observer),
            roster: Mutex::default(),
            to_inbox,
            inbox: Mutex::new((news, None)),
        })
    }

    /// Restores the databases that ask for that, and for standbys waits until their archives are free. Returns `false` if
    /// it was stopped. `fleet` is where all standbys of these databases have one lease, which the service then keeps.
    pub fn stand_by(
        &self,
        fleet: Option<(Location, BackupOptions)>,
        waiting: &mut Waiting<'_>,
    ) -> Result<bool, ArchiveError> {
        let open = |(root, mut options): (Location, BackupOptions)| {
            options.pulses = self.backups.pulses.clone();
            FleetLease::new(&root, &options)
        };
        let mut fleet = fleet.map(open).transpose()?;
        let is_free = Standbys::new(&self.backups, waiting).wait(fleet.as_mut())?;
        lock(&self.roster).fleet = fleet;
        Ok(is_free)
    }

    /// Has the commits of these databases fail, since they are to be durable and no backup has them.
    pub fn refuse_commits(&self, databases: Vec<PathBuf>) {
        lock(&self.roster).unserved = databases;
    }

    /// Whether the command was ended because a lease was lost, or could not be renewed.
    pub fn is_fenced(&self) -> bool {
        self.backups.command.is_fenced.load(Ordering::Relaxed)
    }

    /// Starts to serve a database under this label. If it is served already, that starts anew whatever has other
    /// settings now, or is failing.
    pub fn serve(&self, label: &str, plan: &DatabasePlan) -> Result<(), Failure> {
        let served = &mut lock(&self.roster).served;
        if let Some(database) = served.get_mut(&plan.database) {
            return database.change(plan, &self.targets);
        }
        tracing::info!(database = label, "serving");
        let database = Database::start(label, plan, &self.backups, &self.targets, &self.observer)?;
        served.insert(plan.database.clone(), database);
        Ok(())
    }

    /// Has a database's backup end, and its targets after they have taken all of that.
    pub fn dismiss(&self, database: &Path) {
        let mut roster = lock(&self.roster);
        if let Some(dismissed) = roster.served.remove(database) {
            tracing::info!(database = %database.display(), "no longer served");
            dismissed.finish();
            roster.leaving.push(dismissed);
        }
    }

    /// Waits until each backup has tried to claim its archive. Returns those for which the application must not start:
    /// another backup has the archive, or the database does not go on from it.
    pub fn await_claims(&self) -> Vec<Status> {
        while lock(&self.roster).served.values().any(|database| database.may_start().is_none()) {
            std::thread::sleep(ENDING_POLL);
        }
        let roster = lock(&self.roster);
        let refused = roster.served.values().filter(|database| database.may_start() == Some(false));
        refused.filter_map(|database| database.statuses().into_iter().next()).collect()
    }

    /// Whether the command was told to end because a backup has lost its archive, or cannot make its commits durable.
    pub fn has_ended_command(&self) -> bool {
        self.backups.command.must_end.load(Ordering::Relaxed)
    }

    /// Runs the application, and holds its checkpoints. `id` has its process id while it runs. The result is why they
    /// cannot be held, if so.
    ///
    /// With `holds_commits` it also holds the commits of the databases that are to be durable, or does not run.
    pub fn run(
        &self,
        command: Command,
        id: Arc<AtomicU32>,
        holds_commits: bool,
    ) -> io::Result<Option<io::Error>> {
        let to_inbox = self.to_inbox.clone();
        self.backups.run(command, id, holds_commits, move |news| drop(to_inbox.send(news)))
    }

    /// Waits up to `limit` for news of the command. Keep calling it, with a command or without.
    pub fn wait(&self, limit: Duration) -> Option<CommandEvent> {
        let (news, stranger) = &mut *lock(&self.inbox);
        // A call that still has no backup goes on, unless it is a commit that was to be durable.
        if let Some(held) = stranger.take().and_then(|held| self.backups.pass_on(held))
            && held.moment == Moment::Sync
            && lock(&self.roster).unserved.iter().any(|database| held.is_on_log_of(database))
        {
            held.fail();
        }
        lock(&self.roster).leaving.retain(|database| !database.is_drained());
        Some(match news.recv_timeout(limit).ok()? {
            CommandNews::Stranger(held) => {
                *stranger = Some(held);
                CommandEvent::UnknownDatabase
            }
            CommandNews::Exited(status) => CommandEvent::Exited(status),
        })
    }

    /// Each served database's backup, followed by its targets.
    pub fn statuses(&self) -> Vec<Status> {
        lock(&self.roster).served.values().flat_map(Database::statuses).collect()
    }

    /// Finishes the backups, lets the targets take what those stored, and stops them between transactions. Once `hurry` is
    /// set, targets get only a few seconds for that.
    pub fn wind_down(&self, hurry: &AtomicBool) {
        let wait_until = |holds: &dyn Fn(&Database) -> bool| loop {
            let roster = lock(&self.roster);
            // `all` would stop at the first, and `stop_targets` has to reach every database.
            if roster.served.values().chain(&roster.leaving).filter(|it| !holds(it)).count() == 0 {
                return;
            }
            drop(roster);
            std::thread::sleep(ENDING_POLL);
        };
        lock(&self.roster).served.values().for_each(Database::finish);
        wait_until(&Database::is_backed_up);
        let began = Instant::now();
        let is_too_late = || hurry.load(Ordering::Relaxed) && began.elapsed() > LAST_CALL;
        wait_until(&|database| database.is_drained() || is_too_late());
        wait_until(&Database::stop_targets);
        let fleet = lock(&self.roster).fleet.take();
        drop(fleet);
    }
}
