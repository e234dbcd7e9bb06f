//! Runs any number of backups on shared threads, with one source of file events and one held application.

mod lookout;
mod mailbox;
mod member;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use mvcc_log_history::Warning;
use mvcc_log_history::events::FileEvents;

pub(crate) use self::mailbox::Mailbox;
pub(crate) use self::member::{BackupNews, Member};
use crate::hold::{Application, Happening, Held, Moment};
use crate::lock;
use crate::pool::Pool;

/// Most of a recorder's turn is a wait for the disk.
const RECORDERS: usize = 16;
const LOOKOUTS: usize = 4;
const UPLOADERS: usize = 8;
const MERGERS: usize = 2;
/// How long the threads that wait for events and paused calls go without looking whether they are still wanted.
const PATIENCE: Duration = Duration::from_millis(250);

/// What all backups of a process share.
pub(crate) struct Backups {
    /// For archives in folders, and for remote ones, which can take long to open.
    recorders: [Pool; 2],
    lookouts: Pool,
    uploaders: Pool,
    mergers: Pool,
    events: Result<Arc<FileEvents>, Warning>,
    /// Whom each database, log and WAL belongs to, by canonical path.
    owners: Mutex<HashMap<PathBuf, Arc<Mailbox>>>,
    /// In a single run, the backup that gets the calls on unknown files too.
    sole: Mutex<Weak<Mailbox>>,
    members: AtomicU32,
    has_command: AtomicBool,
    /// Set to have the command told to end.
    pub(crate) is_command_unwanted: AtomicBool,
}

/// What the application has done.
pub(crate) enum CommandNews {
    /// It is about to start the WAL of a database that no backup has. The call goes on when this is dropped.
    Stranger(Held),
    /// It has ended, or cannot be waited for and was told to end.
    Exited(io::Result<ExitStatus>),
}

impl Backups {
    pub(crate) fn start() -> io::Result<Arc<Self>> {
        let backups = Arc::new(Self {
            recorders: [(); 2].map(|()| Pool::new("mvcc-log-backup", RECORDERS)),
            lookouts: Pool::new("mvcc-log-tail", LOOKOUTS),
            uploaders: Pool::new("mvcc-log-upload", UPLOADERS),
            mergers: Pool::new("mvcc-log-merge", MERGERS),
            events: FileEvents::new().map(Arc::new),
            owners: Mutex::default(),
            sole: Mutex::default(),
            members: AtomicU32::new(0),
            has_command: AtomicBool::new(false),
            is_command_unwanted: AtomicBool::new(false),
        });
        if let Ok(events) = backups.events.clone() {
            let backups = Arc::downgrade(&backups);
            std::thread::Builder::new().name("mvcc-log-watch".into()).spawn(move || {
                while backups.strong_count() > 0 {
                    events.wait(PATIENCE, &mut |file| {
                        backups.upgrade().inspect(|backups| backups.note_event(file));
                    });
                }
            })?;
        }
        Ok(backups)
    }

    fn note_event(&self, file: Option<&Path>) {
        let owners = lock(&self.owners);
        match file {
            Some(file) => owners.get(file).into_iter().for_each(|owner| owner.lookout.wake()),
            None => owners.values().for_each(|owner| owner.lookout.wake()),
        }
    }

    /// Starts the application with its checkpoints held. `id` has its process id while it runs. The result is why they
    /// cannot be held, if so.
    pub(crate) fn run(
        self: &Arc<Self>,
        command: Command,
        id: Arc<AtomicU32>,
        tell: impl Fn(CommandNews) + Send + 'static,
    ) -> io::Result<Option<io::Error>> {
        let (mut application, why_unheld) = Application::start(command)?;
        id.store(application.id(), Ordering::Relaxed);
        self.has_command.store(true, Ordering::Relaxed);
        let backups = self.clone();
        std::thread::Builder::new().name("mvcc-log-hold".into()).spawn(move || {
            let status = loop {
                if backups.is_command_unwanted.swap(false, Ordering::Relaxed) {
                    application.terminate();
                }
                match application.next(PATIENCE) {
                    Ok(Happening::Held(held)) => {
                        backups
                            .pass_on(held)
                            .filter(starts_wal)
                            .map(CommandNews::Stranger)
                            .map(&tell);
                    }
                    Ok(Happening::Nothing) => {}
                    Ok(Happening::Exited(status)) => break Ok(status),
                    Err(error) => {
                        application.terminate();
                        break Err(error);
                    }
                }
            };
            id.store(0, Ordering::Relaxed);
            tell(CommandNews::Exited(status));
        })?;
        Ok(why_unheld)
    }

    /// Gives a paused call to the backup of its file, or back if there is none.
    pub(crate) fn pass_on(&self, held: Held) -> Option<Held> {
        let owner = held.file.as_ref().and_then(|file| lock(&self.owners).get(file).cloned());
        match owner.or_else(|| lock(&self.sole).upgrade()) {
            Some(owner) => owner.hold(held),
            None => Some(held),
        }
    }
}

fn starts_wal(held: &Held) -> bool {
    let is_wal = |file: &PathBuf| file.as_os_str().as_encoded_bytes().ends_with(b"-wal");
    held.moment == Moment::WalStart && held.file.as_ref().is_some_and(is_wal)
}
