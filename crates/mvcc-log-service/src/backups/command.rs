//! Runs the application: routes its paused calls, and ends it when it must not go on.

use std::io;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Backups, PATIENCE};
use crate::deadline::Deadlines;
use crate::hold::{Application, Happening, Held, Moment, is_wal};
use crate::lock;

/// A command that was told to end is not waited for longer than this.
const GRACE: Duration = Duration::from_secs(10);
/// How often a command's deadline is renewed.
const FENCE_TICK: Duration = Duration::from_millis(50);

/// What the application has done.
pub(crate) enum CommandNews {
    /// It is about to start the WAL of a database that no backup has, or to commit there. The call goes on when this is
    /// dropped.
    Stranger(Held),
    /// It has ended, or cannot be waited for and was told to end.
    Exited(io::Result<ExitStatus>),
}

/// What the backups know of the application, and ask of it.
#[derive(Default)]
pub(crate) struct CommandState {
    pub(super) has_started: AtomicBool,
    pub(super) holds_checkpoints: AtomicBool,
    pub(super) holds_commits: AtomicBool,
    pub(super) has_succeeded: AtomicBool,
    /// Set to have the application told to end.
    pub(crate) must_end: AtomicBool,
    /// Whether it must end because a lease was lost.
    pub(crate) is_fenced: AtomicBool,
}

impl CommandState {
    pub(super) fn fence(&self) {
        self.is_fenced.store(true, Relaxed);
        self.must_end.store(true, Relaxed);
    }
}

impl Backups {
    /// Starts the application with its checkpoints held, and with `holds_commits` those too. `id` has its process id
    /// while it runs. The result is why checkpoints cannot be held, if so.
    pub(crate) fn run(
        self: &Arc<Self>,
        mut command: Command,
        id: Arc<AtomicU32>,
        holds_commits: bool,
        tell: impl Fn(CommandNews) + Send + 'static,
    ) -> io::Result<Option<io::Error>> {
        let mut deadlines = None;
        if let Some([_, left]) = self.pulses.time_to_fence() {
            deadlines.insert(Deadlines::pass_to(&mut command)?).0.send(left);
        }
        let (mut application, why_unheld) = Application::start(command, holds_commits)?;
        let deadlines = deadlines.map(|(deadlines, _)| deadlines);
        id.store(application.id(), Relaxed);
        self.command.has_started.store(true, Relaxed);
        self.command.holds_checkpoints.store(why_unheld.is_none(), Relaxed);
        self.command.holds_commits.store(holds_commits, Relaxed);
        let backups = self.clone();
        std::thread::Builder::new().name("mvcc-log-hold".into()).spawn(move || {
            let status = backups.supervise(&mut application, deadlines, &tell);
            id.store(0, Relaxed);
            let has_succeeded = status.as_ref().is_ok_and(ExitStatus::success);
            backups.command.has_succeeded.store(has_succeeded, Relaxed);
            tell(CommandNews::Exited(status));
        })?;
        Ok(why_unheld)
    }

    fn supervise(
        &self,
        application: &mut Application,
        mut deadlines: Option<Deadlines>,
        tell: &dyn Fn(CommandNews),
    ) -> io::Result<ExitStatus> {
        let (mut told_at, mut renewed_at) = (None::<Instant>, Instant::now());
        loop {
            let tick = if deadlines.is_some() { FENCE_TICK } else { PATIENCE };
            let happening = application.next(tick).inspect_err(|_| application.terminate())?;
            if let Some(deadlines) = deadlines.as_mut()
                && (renewed_at.elapsed() >= FENCE_TICK || matches!(happening, Happening::Exited(_)))
            {
                self.renew(deadlines);
                renewed_at = Instant::now();
            }
            match happening {
                Happening::Held(held) => self.route(held, tell),
                Happening::Nothing => {}
                Happening::Exited(status) => return Ok(status),
            }
            if self.command.must_end.load(Relaxed) && told_at.is_none() {
                application.terminate();
                told_at = Some(Instant::now());
            }
            if told_at.is_some_and(|at| at.elapsed() > GRACE) {
                return Err(io::Error::other("it was told to end, and has not"));
            }
        }
    }

    /// Moves the command's deadline on, unless it is too late for that.
    fn renew(&self, deadlines: &mut Deadlines) {
        let [to_notice, to_kill] = self.pulses.time_to_fence().unwrap_or_default();
        // If this process was paused past the deadline, the lease may have lapsed, whatever the newest beat says.
        if to_notice.is_zero() || deadlines.has_passed() {
            self.command.fence();
        }
        if !self.command.is_fenced.load(Relaxed) {
            deadlines.send(to_kill);
        }
    }

    fn route(&self, held: Held, tell: &dyn Fn(CommandNews)) {
        if held.moment == Moment::Sync && self.command.must_end.load(Relaxed) {
            // Its backup may be gone, so nothing would hold the commit.
            held.fail();
        } else if held.file.is_none() && starts_wal(&held) && lock(&self.sole).strong_count() == 0 {
            // It may be the WAL of a new database, which the owner has to look for first.
            tell(CommandNews::Stranger(held));
        } else if let Some(held) = self.pass_on(held)
            && (starts_wal(&held) || held.moment == Moment::Sync)
        {
            tell(CommandNews::Stranger(held));
        }
    }
}

fn starts_wal(held: &Held) -> bool {
    held.moment == Moment::WalStart && held.file.as_deref().is_none_or(is_wal)
}
