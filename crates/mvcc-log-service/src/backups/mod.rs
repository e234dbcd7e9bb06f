//! Runs any number of backups on shared threads, with one source of file events and one held application.

mod command;
mod commits;
mod lookout;
mod mailbox;
mod member;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use mvcc_log_archive::Pulses;
use mvcc_log_history::Warning;
use mvcc_log_history::events::FileEvents;

pub(crate) use self::command::CommandNews;
use self::command::CommandState;
pub(crate) use self::mailbox::Mailbox;
pub(crate) use self::member::{BackupNews, LEASE_POLL, Member};
use crate::hold::Held;
use crate::lock;
use crate::pool::{Pool, Task};

/// Most of a recorder's turn is a wait for the disk.
const RECORDERS: usize = 16;
const LOOKOUTS: usize = 4;
const UPLOADERS: usize = 8;
const UPKEEPERS: usize = 4;
/// How often the threads that wait for events and paused calls check whether they should end.
const PATIENCE: Duration = Duration::from_millis(250);

/// What all backups of a process share.
pub(crate) struct Backups {
    recorders: Pool,
    /// A remote archive can take long to open, which must not hold up the archives in folders.
    remote_recorders: Pool,
    lookouts: Pool,
    uploaders: Pool,
    upkeepers: Pool,
    /// Renews all leases. A standby shares it with the backup that takes over from it.
    pub(crate) pulses: Arc<Pulses>,
    pub(crate) pulse_task: Task,
    events: Result<Arc<FileEvents>, Warning>,
    /// Whom each database, log and WAL belongs to, by canonical path.
    owners: Mutex<HashMap<PathBuf, Arc<Mailbox>>>,
    /// In a single run, the backup that gets the calls on unknown files too.
    sole: Mutex<Weak<Mailbox>>,
    members: AtomicU32,
    pub(crate) command: CommandState,
}

impl Backups {
    pub(crate) fn start() -> io::Result<Arc<Self>> {
        let backups = Arc::new(Self {
            recorders: Pool::new("mvcc-log-backup", RECORDERS),
            remote_recorders: Pool::new("mvcc-log-backup", RECORDERS),
            lookouts: Pool::new("mvcc-log-tail", LOOKOUTS),
            uploaders: Pool::new("mvcc-log-upload", UPLOADERS),
            upkeepers: Pool::new("mvcc-log-upkeep", UPKEEPERS),
            pulses: Arc::default(),
            pulse_task: Pool::new("mvcc-log-pulse", 1).task(),
            events: FileEvents::new().map(Arc::new),
            owners: Mutex::default(),
            sole: Mutex::default(),
            members: AtomicU32::new(0),
            command: CommandState::default(),
        });
        let pulses = backups.pulses.clone();
        backups.pulse_task.start(move |_| pulses.turn())?;
        if let Ok(events) = backups.events.clone() {
            let backups = Arc::downgrade(&backups);
            std::thread::Builder::new().name("mvcc-log-watch".into()).spawn(move || {
                mvcc_log_history::events::wake_promptly();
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

    /// Gives a paused call to the backup of its file, or returns it if there is none. A call whose file cannot be seen
    /// goes to every backup.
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
        self.pulse_task.cancel();
    }
}
