//! Backs many databases up in one process, with one file watcher and a bounded number of threads.

mod mailbox;
mod member;
mod progress;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mvcc_log_history::SharedWatch;
use mvcc_log_history::pool::Pool;

use self::mailbox::{Mailbox, Settings};
use self::member::Member;
pub use self::progress::BackupStatus;
use super::outbox::Chores;
use super::{BackupEvent, BackupOptions};
use crate::ArchiveError;
use crate::hold::{Application, Happening, Held, Moment};

/// Most of a turn is a wait for the disk.
const RECORDERS: usize = 16;
const LOOKERS: usize = 4;
const UPLOADERS: usize = 8;

/// Any number of following backups. Each runs only when its database has changed, and its failures are retried.
///
/// Do not use this in the process that runs the engine: see [`Source`](mvcc_log_cdc::Source).
pub struct BackupGroup {
    shared: Arc<Shared>,
    news: (Sender<News>, Receiver<News>),
    /// A call on a file that no backup knew, which waits while the owner may add one.
    stranger: Option<(Held, Instant)>,
}

/// What [`BackupGroup::wait`] has met.
#[derive(Debug)]
#[non_exhaustive]
pub enum GroupEvent {
    /// The command is about to write a database that is not in the group. It waits until the next call of `wait`, so a
    /// backup that is added before that misses nothing.
    UnknownDatabase,
    /// The command has ended, or cannot be waited for and was told to end.
    Exited(io::Result<ExitStatus>),
}

enum News {
    Stranger(Held, Instant),
    Exited(io::Result<ExitStatus>),
}

struct Shared {
    /// For archives in folders, and for remote ones, which can take long to open.
    recorders: [Pool; 2],
    lookers: Pool,
    chores: Chores,
    watch: SharedWatch,
    /// Whom each log and WAL belongs to, by canonical path.
    owners: Mutex<HashMap<PathBuf, Arc<Mailbox>>>,
}

/// One backup of a [`BackupGroup`]. Dropping it has it finish in the background.
pub struct GroupedBackup(Arc<Mailbox>);

impl Default for BackupGroup {
    fn default() -> Self {
        let shared = Shared {
            recorders: [(); 2].map(|()| Pool::new("mvcc-log-backup", RECORDERS)),
            lookers: Pool::new("mvcc-log-tail", LOOKERS),
            chores: Chores::new(UPLOADERS),
            watch: SharedWatch::default(),
            owners: Mutex::default(),
        };
        Self { shared: Arc::new(shared), news: channel(), stranger: None }
    }
}

impl BackupGroup {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts to follow a database, which need not exist yet. The options `follow`, `stop` and `command_id` are not
    /// used. `report` runs on the group's threads.
    pub fn add(
        &self,
        database: &Path,
        archive: &Path,
        options: &BackupOptions,
        report: impl Fn(BackupEvent) + Send + Sync + 'static,
    ) -> Result<GroupedBackup, ArchiveError> {
        let settings = Settings { archive: archive.to_owned(), options: options.clone() };
        Member::start(&self.shared, database, settings, Arc::new(report))
            .map(GroupedBackup)
            .map_err(ArchiveError::io(archive))
    }

    /// Runs the application, and holds its checkpoints as [`backup_command`](crate::backup_command) does. `id` has its
    /// process id while it runs. The result may be [`BackupEvent::Unheld`].
    pub fn run(&self, command: Command, id: Arc<AtomicU32>) -> io::Result<Option<BackupEvent>> {
        let (mut application, unheld) = Application::start(command)?;
        id.store(application.id(), Ordering::Relaxed);
        let (shared, news) = (self.shared.clone(), self.news.0.clone());
        std::thread::Builder::new().name("mvcc-log-hold".into()).spawn(move || {
            let status = loop {
                match application.next(Duration::from_secs(1)) {
                    Ok(Happening::Held(held)) => match shared.pass_on(held, Instant::now()) {
                        Some((held, at)) if starts_wal(&held) => {
                            drop(news.send(News::Stranger(held, at)))
                        }
                        Some((held, _)) => held.release(),
                        None => {}
                    },
                    Ok(Happening::Nothing) => {}
                    Ok(Happening::Exited(status)) => break Ok(status),
                    Err(error) => {
                        application.terminate();
                        break Err(error);
                    }
                }
            };
            id.store(0, Ordering::Relaxed);
            let _ = news.send(News::Exited(status));
        })?;
        Ok(unheld.map(BackupEvent::Unheld))
    }

    /// Waits up to `limit` for news of the command. Keep calling it while that runs.
    pub fn wait(&mut self, limit: Duration) -> Option<GroupEvent> {
        let stranger = self.stranger.take();
        if let Some((held, _)) = stranger.and_then(|(held, at)| self.shared.pass_on(held, at)) {
            held.release();
        }
        Some(match self.news.1.recv_timeout(limit).ok()? {
            News::Stranger(held, at) => {
                self.stranger = Some((held, at));
                GroupEvent::UnknownDatabase
            }
            News::Exited(status) => GroupEvent::Exited(status),
        })
    }
}

fn starts_wal(held: &Held) -> bool {
    let is_wal = |file: &PathBuf| file.as_os_str().as_encoded_bytes().ends_with(b"-wal");
    held.moment == Moment::WalStart && held.file.as_ref().is_some_and(is_wal)
}

impl Shared {
    /// Gives a paused call to the backup of its file, or back if there is none.
    fn pass_on(&self, held: Held, at: Instant) -> Option<(Held, Instant)> {
        let owner = held.file.as_ref().and_then(|file| lock(&self.owners).get(file).cloned());
        match owner {
            Some(owner) => owner.hold(held, at),
            None => Some((held, at)),
        }
    }
}

impl GroupedBackup {
    /// How it stands.
    pub fn status(&self) -> BackupStatus {
        lock(&self.0.status).clone()
    }

    /// Starts again with these settings, with no wait after a failure. Checkpoints are held meanwhile.
    pub fn restart(&self, archive: &Path, options: &BackupOptions) {
        let settings = Settings { archive: archive.to_owned(), options: options.clone() };
        self.0.post(|mail| mail.settings = Some(settings));
    }

    /// Has it store all that the database has now, and end.
    pub fn finish(&self) {
        self.0.post(|mail| mail.is_leaving = true);
    }

    /// Whether it has ended.
    pub fn is_finished(&self) -> bool {
        self.0.task.is_done()
    }
}

impl Drop for GroupedBackup {
    fn drop(&mut self) {
        self.finish();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
