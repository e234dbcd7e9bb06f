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
use std::time::{Duration, Instant};

use mvcc_log_archive::Pulses;
use mvcc_log_history::Warning;
use mvcc_log_history::events::FileEvents;

pub(crate) use self::mailbox::{Mailbox, Start};
pub(crate) use self::member::{BackupNews, LEASE_POLL, Member};
use crate::hold::{Application, Happening, Held, Moment};
use crate::lock;
use crate::pool::{Pool, Task};

/// Most of a recorder's turn is a wait for the disk.
const RECORDERS: usize = 16;
const LOOKOUTS: usize = 4;
const UPLOADERS: usize = 8;
const UPKEEPERS: usize = 4;
/// A command that was told to end is not waited for longer than this.
const GRACE: Duration = Duration::from_secs(10);
/// How long the threads that wait for events and paused calls go without looking whether they are still wanted.
const PATIENCE: Duration = Duration::from_millis(250);

/// What all backups of a process share.
pub(crate) struct Backups {
    /// For archives in folders, and for remote ones, which can take long to open.
    recorders: [Pool; 2],
    lookouts: Pool,
    uploaders: Pool,
    upkeepers: Pool,
    /// What renews all leases, and its task.
    pulses: (Arc<Pulses>, Task),
    events: Result<Arc<FileEvents>, Warning>,
    /// Whom each database, log and WAL belongs to, by canonical path.
    owners: Mutex<HashMap<PathBuf, Arc<Mailbox>>>,
    /// In a single run, the backup that gets the calls on unknown files too.
    sole: Mutex<Weak<Mailbox>>,
    members: AtomicU32,
    has_command: AtomicBool,
    /// Whether the command's checkpoints are expected to be held.
    is_holding: AtomicBool,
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
            upkeepers: Pool::new("mvcc-log-upkeep", UPKEEPERS),
            pulses: (Arc::default(), Pool::new("mvcc-log-pulse", 1).task()),
            events: FileEvents::new().map(Arc::new),
            owners: Mutex::default(),
            sole: Mutex::default(),
            members: AtomicU32::new(0),
            has_command: AtomicBool::new(false),
            is_holding: AtomicBool::new(false),
            is_command_unwanted: AtomicBool::new(false),
        });
        let pulses = backups.pulses.0.clone();
        backups.pulses.1.start(move |_| pulses.turn())?;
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
        self.is_holding.store(why_unheld.is_none(), Ordering::Relaxed);
        let (backups, mut told_at) = (self.clone(), None::<Instant>);
        std::thread::Builder::new().name("mvcc-log-hold".into()).spawn(move || {
            let status = loop {
                if backups.is_command_unwanted.load(Ordering::Relaxed) {
                    told_at.get_or_insert_with(|| {
                        application.terminate();
                        Instant::now()
                    });
                }
                if told_at.is_some_and(|at| at.elapsed() > GRACE) {
                    break Err(io::Error::other("it was told to end, and has not"));
                }
                match application.next(PATIENCE) {
                    // It may be the WAL of a new database, which the owner has to look for first.
                    Ok(Happening::Held(held))
                        if held.file.is_none()
                            && starts_wal(&held)
                            && lock(&backups.sole).strong_count() == 0 =>
                    {
                        tell(CommandNews::Stranger(held));
                    }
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

    /// Gives a paused call to the backup of its file, or back if there is none. Every backup gets a call whose file the
    /// application does not let us see.
    pub(crate) fn pass_on(&self, mut held: Held) -> Option<Held> {
        let owners = lock(&self.owners);
        let Some(file) = &held.file else {
            let mut all: Vec<_> = owners.values().cloned().collect();
            drop(owners);
            all.sort_unstable_by_key(Arc::as_ptr);
            all.dedup_by_key(|owner| Arc::as_ptr(owner));
            all.iter().for_each(|owner| drop(owner.hold(held.clone())));
            return None;
        };
        if held.has_another_name() {
            let mut known: Vec<_> = owners.keys().collect();
            known.sort_by_key(|known| known.file_name() != file.file_name());
            let own_name = known.into_iter().find(|known| held.is_on(known));
            let Some(own_name) = own_name else { return Some(held) };
            held.file = Some(own_name.clone());
        }
        let owner = held.file.as_ref().and_then(|file| owners.get(file).cloned());
        drop(owners);
        match owner.or_else(|| lock(&self.sole).upgrade()) {
            Some(owner) => owner.hold(held),
            None => Some(held),
        }
    }
}

impl Drop for Backups {
    fn drop(&mut self) {
        self.pulses.1.cancel();
    }
}

fn starts_wal(held: &Held) -> bool {
    let is_wal = |file: &PathBuf| file.as_os_str().as_encoded_bytes().ends_with(b"-wal");
    held.moment == Moment::WalStart && held.file.as_ref().is_none_or(is_wal)
}
