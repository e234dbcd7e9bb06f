//! The hosts, each with a database and perhaps a running backup, and what they share.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_archive::{
    ArchiveError, Backup, BackupEvent, BackupMode, BackupOptions, Outlook, Pause, RestoreOptions,
    RestoreReport, RestoreTo, Standby, restore,
};
use mvcc_log_cdc::Position;
use mvcc_log_history::Next;
use mvcc_log_history::archive::Numbers;
use mvcc_log_store::{Folder, Store};
use mvcc_log_testkit::simulated::{Call, Checkpoint};
use tempfile::TempDir;

use crate::application::{Application, Rows, read};
use crate::bucket::Bucket;

pub(crate) const A: usize = 0;
pub(crate) const B: usize = 1;
pub(crate) const LEASE: Duration = Duration::from_secs(15);
/// The clocks are this many seconds behind, so that skipped time does not lead into a reader's future.
pub(crate) const LAG: i64 = -1000 * 86_400;

pub(crate) const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) struct Host {
    pub(crate) db: PathBuf,
    pub(crate) options: BackupOptions,
    pub(crate) application: Option<Application>,
    pub(crate) backup: Option<Backup>,
    pub(crate) standby: Option<Standby>,
    pub(crate) events: Vec<BackupEvent>,
}

pub(crate) struct World {
    pub(crate) hosts: [Host; 2],
    pub(crate) bucket: Arc<Bucket>,
    /// The archive's objects, which readers reach with no faults.
    pub(crate) archive: PathBuf,
    pub(crate) is_remote: bool,
    counter: u64,
    pub(crate) folder: TempDir,
}

impl World {
    pub(crate) fn new(is_remote: bool) -> Self {
        // Nothing here outlasts a power cut, and syncs to a disk would take most of the time.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let hosts = ["a", "b"].map(|name| {
            let (db, mut options) = (folder.path().join(name).join("app.db"), BackupOptions::new());
            fs::create_dir(db.parent().unwrap()).unwrap();
            options.mode = BackupMode::AwaitAndFollow;
            options.clock.set_wrong_by(LAG);
            Host { db, options, application: None, backup: None, standby: None, events: Vec::new() }
        });
        let (bucket, archive) = (Bucket::at(folder.path()), folder.path().join("archive"));
        Self { hosts, bucket, archive, is_remote, counter: 0, folder }
    }

    /// Host A has backed up rows 1 to 3, with a checkpoint after the second, and has ended.
    pub(crate) fn with_history(is_remote: bool) -> (Self, [Position; 3]) {
        let mut world = Self::new(is_remote);
        world.start(A).unwrap();
        let [first, second] = [1, 2].map(|rowid| world.commit(A, rowid));
        world.checkpoint(A);
        let third = world.commit(A, 3);
        world.end(A).unwrap();
        (world, [first, second, third])
    }

    pub(crate) fn application(&mut self, host: usize) -> &mut Application {
        self.counter += 1;
        let Host { db, application, .. } = &mut self.hosts[host];
        application.get_or_insert_with(|| Application::open(db, self.counter))
    }

    /// Starts a process, which has its own pulses.
    pub(crate) fn start(&mut self, host: usize) -> Result<(), ArchiveError> {
        self.hosts[host].options.pulses = Arc::default();
        self.start_in_same_process(host)
    }

    pub(crate) fn start_in_same_process(&mut self, host: usize) -> Result<(), ArchiveError> {
        self.application(host);
        let store = self.store(host);
        let Host { db, options, backup, events, .. } = &mut self.hosts[host];
        let mut new = Backup::in_store(db, store, options, drop);
        let outcome = new.start(options.clock.instant());
        events.extend(new.take_events());
        outcome.map(|()| *backup = Some(new))
    }

    pub(crate) fn store(&self, host: usize) -> Arc<dyn Store> {
        match self.is_remote {
            true => self.bucket.connect(host, "archive"),
            false => Arc::new(Folder::at(&self.archive)),
        }
    }

    /// Time passes in which no host has a turn.
    pub(crate) fn skip(&self, span: Duration) {
        let clocks = self.hosts.iter().map(|host| &host.options.clock);
        clocks.chain([&self.bucket.clock]).for_each(|clock| clock.skip(span));
    }

    /// Gives each part of a backup a turn, as a service would, and ends the run at an error that lasts.
    pub(crate) fn turn(&mut self, host: usize) -> Result<Next, ArchiveError> {
        let Host { options, backup: Some(backup), events, .. } = &mut self.hosts[host] else {
            return Ok(Next::Done);
        };
        let now = options.clock.instant();
        options.pulses.turn();
        let first = backup.turn(now);
        let uploaded = backup.chores().map_or(Ok(Next::WhenWoken), |chores| chores.upload(now));
        backup.chores().map(|chores| chores.keep_up(now));
        let outcome = match (first, uploaded) {
            (Ok(Next::Done), _) => Ok(Next::Done),
            (Err(error), _) | (_, Err(error)) => Err(error),
            _ => backup.turn(now),
        };
        events.extend(backup.take_events());
        let is_over = match &outcome {
            Ok(next) => *next == Next::Done,
            Err(error) => backup.outlook(error) == Outlook::Lasting,
        };
        if is_over {
            backup.close();
            self.hosts[host].backup = None;
        }
        outcome
    }

    /// Time passes in which this host has its turns.
    pub(crate) fn run_for(&mut self, host: usize, span: Duration) -> Result<(), ArchiveError> {
        (0..span.as_secs()).try_for_each(|_| {
            self.skip(seconds(1));
            self.turn(host).map(drop)
        })
    }

    /// A commit, and the turn that stores it.
    pub(crate) fn commit(&mut self, host: usize, rowid: i64) -> Position {
        let position = self.application(host).commit(rowid);
        let _ = self.run_for(host, seconds(1));
        position
    }

    /// Makes the engine's next call, after the pause that a command's would have; `false` if it is refused.
    pub(crate) fn call(&mut self, host: usize) -> bool {
        let Host { options, backup, application: Some(application), events, .. } =
            &mut self.hosts[host]
        else {
            return false;
        };
        let pause = match application.engine.next_call() {
            Some(Call::WalHeader) => Some(Pause::BeforeWal),
            Some(Call::CutLog) => Some(Pause::BeforeLogCut),
            Some(Call::CutWal) => Some(Pause::Other),
            _ => None,
        };
        if let (Some(backup), Some(pause), BackupMode::AwaitAndFollow) =
            (backup, pause, options.mode)
        {
            let may_go_on = backup.hold(pause, options.clock.instant()).0;
            events.extend(backup.take_events());
            if !may_go_on {
                return false;
            }
        }
        application.engine.advance(1);
        true
    }

    pub(crate) fn checkpoint(&mut self, host: usize) {
        self.application(host).begin_checkpoint(Checkpoint::Whole);
        while self.application(host).engine.next_call().is_some() {
            assert!(self.call(host), "the checkpoint was refused");
        }
    }

    /// Ends a backup in order.
    pub(crate) fn end(&mut self, host: usize) -> Result<(), ArchiveError> {
        self.hosts[host].backup.iter_mut().for_each(Backup::end);
        let mut turns = std::iter::repeat_with(|| self.turn(host)).take(1000);
        let last = turns.find(|outcome| !matches!(outcome, Ok(Next::In(_)))).expect("it ends");
        self.hosts[host].backup = None;
        last.map(drop)
    }

    /// Ends a backup with no further word to the store.
    pub(crate) fn kill(&mut self, host: usize) {
        let was_away = std::mem::replace(&mut self.bucket.state().away[host], true);
        self.hosts[host].backup = None;
        self.bucket.state().away[host] = was_away;
    }

    /// Restores over a host's database.
    pub(crate) fn restore(
        &mut self,
        host: usize,
        to: RestoreTo,
    ) -> Result<RestoreReport, ArchiveError> {
        let mut options = RestoreOptions::new();
        (options.to, options.overwrite) = (to, true);
        let report = restore(&self.archive, &self.hosts[host].db, &options)?;
        self.hosts[host].application = None;
        Ok(report)
    }

    /// What a restore gives, and at which position.
    pub(crate) fn restored(&self, to: RestoreTo) -> Result<(Rows, Position), ArchiveError> {
        let (folder, mut options) =
            (tempfile::tempdir_in(self.folder.path()).unwrap(), RestoreOptions::new());
        options.to = to;
        let report = restore(&self.archive, &folder.path().join("out.db"), &options)?;
        Ok((read(&folder.path().join("out.db")).0, report.position))
    }

    #[track_caller]
    pub(crate) fn rows(&self, to: RestoreTo) -> Rows {
        self.restored(to).unwrap().0
    }

    pub(crate) fn segments(&self) -> Vec<PathBuf> {
        segments_in(&self.archive)
    }

    /// What a host's backups have reported since the last call, but for what they have stored.
    pub(crate) fn said(&mut self, host: usize) -> String {
        let events = self.hosts[host]
            .events
            .drain(..)
            .filter(|it| !matches!(it, BackupEvent::Stored { .. }));
        events.map(|event| format!("{event}\n")).collect()
    }
}

pub(crate) fn segments_in(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let segments =
        files.filter(|file| Numbers::parse(&file.file_name().to_string_lossy()).is_some());
    let mut segments: Vec<_> = segments.map(|file| file.path()).collect();
    segments.sort();
    segments
}

pub(crate) fn flip(file: &Path, at: impl FnOnce(usize) -> usize) {
    let mut bytes = fs::read(file).unwrap();
    let at = at(bytes.len());
    bytes[at] ^= 4;
    fs::write(file, bytes).unwrap();
}

/// The message of an error that has to come.
#[track_caller]
pub(crate) fn refusal<T: std::fmt::Debug>(outcome: Result<T, ArchiveError>, words: &str) -> String {
    let said = outcome.unwrap_err().to_string();
    assert!(said.contains(words), "{said}");
    said
}
