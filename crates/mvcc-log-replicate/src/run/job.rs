//! What a [`Replica`] does in a turn, and after each kind of failure.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_cdc::{
    ErrorKind as SourceErrorKind, HiddenColumns, OnGap, Position, Source, SourceKind,
};
use mvcc_log_history::Next;
use tracing::info;

use super::{Batch, Pause, Reading, ReplicateOptions, Summary};
use crate::{
    Context, ErrorKind, Event, Heartbeat, ReplicateError, Selection, Target, TargetProfile,
    check_separate,
};

/// How often a follower that has caught up says so in its target, by default.
pub const HEARTBEAT: Duration = Duration::from_secs(5);
/// How often in a row a run starts again because the source or the target moved under it.
const MAX_RESTARTS: u32 = 20;

/// A [`Target`] that is owned or borrowed.
pub trait TargetRef: std::ops::DerefMut<Target: Target> + std::fmt::Display {}

impl<T: std::ops::DerefMut<Target: Target> + std::fmt::Display> TargetRef for T {}

/// Keeps a target in step with a source, one [`turn`](Self::turn) at a time. Its stream and its connection last between
/// turns. [`replicate`](crate::replicate) drives one, and `mvcc-log-service` many.
pub struct Replica<T, R> {
    pub(super) source: Source,
    pub(super) target: T,
    pub(super) profile: TargetProfile,
    pub(super) options: ReplicateOptions,
    report: R,
    /// Set while a failed batch is gone through again, whose events were reported before.
    pub(super) is_muted: bool,
    pub(super) context: Context,
    /// What its target had hidden, and where that was, before it was emptied.
    pub(super) hidden_before: Option<(HiddenColumns, Position)>,
    pub(super) summary: Summary,
    pub(super) batch: Batch,
    reading: Option<Reading>,
    /// Reading ends as soon as the batch has this many transactions and can be committed.
    pub(super) limit: Option<u64>,
    /// Whether the target has the context's origin, or would not keep it.
    pub(super) is_origin_stored: bool,
    /// The source's latest `schema_version` that is known.
    pub(super) schema_version: u32,
    pub(super) restarts: u32,
    duty: Duty,
    /// Whether the target's state was read on its present connection.
    is_state_known: bool,
    /// Whether the target has an error on record.
    pub(super) has_error: bool,
    pub(super) backup_failure: Option<String>,
    heartbeat: Duration,
    /// The part of the heartbeat's interval after which the next one comes.
    phase: f64,
    /// When the target gets its next heartbeat or error; `None` for as soon as may be.
    pub(super) report_at: Option<Instant>,
    pub(super) rows: u64,
    pub(super) committed_at: Option<SystemTime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Duty {
    /// Its archive is not known to be up to date yet, so it only records why.
    AwaitBackup,
    /// Its source may have more.
    Read,
    /// It has all that its backup has stored, and only reports that.
    Report,
}

impl<T: TargetRef, R: FnMut(Event)> Replica<T, R> {
    /// Nothing is opened before the first turn. With [`follow`](mvcc_log_cdc::StreamOptions::follow), each turn waits a
    /// while for the source.
    pub fn new(
        source: Source,
        target: T,
        options: &ReplicateOptions,
        report: R,
    ) -> Result<Self, ReplicateError> {
        check_separate(&source, &*target)?;
        let (mut options, profile) = (options.clone(), target.profile());
        let stream = &mut options.stream;
        stream.before_images |= profile.wants_old_rows;
        stream.restarts = !profile.holds_events;
        stream.resends_altered_tables |= profile.lacks_schema_changes;
        stream.snapshot_in_place = profile.can_take_snapshot_back;
        (stream.on_gap, stream.repeat_idle) = (OnGap::Snapshot, Some(HEARTBEAT / 5));
        Ok(Self {
            context: Context { selection: Selection::of(&stream.filter), ..Context::default() },
            source,
            target,
            profile,
            options,
            report,
            is_muted: false,
            hidden_before: None,
            summary: Summary::default(),
            batch: Batch::default(),
            reading: None,
            limit: None,
            is_origin_stored: true,
            schema_version: 0,
            restarts: 0,
            duty: Duty::Read,
            is_state_known: false,
            has_error: false,
            backup_failure: None,
            heartbeat: HEARTBEAT,
            phase: 1.0,
            report_at: None,
            rows: 0,
            committed_at: None,
        })
    }

    /// Has it follow a backup of `database` in this process, whose archive is its source. Its turns then never wait for
    /// the source, and it reads only after a [`wake`](Self::wake).
    ///
    /// Its second heartbeat comes after the part `phase` of the interval, so that many do not all report together.
    pub fn fed_by_backup(mut self, database: &Path, phase: f64) -> Self {
        (self.options.resync, self.options.backup_of) = (false, Some(database.to_owned()));
        let stream = &mut self.options.stream;
        (stream.follow, stream.never_waits, stream.until) = (true, true, None);
        Self { duty: Duty::AwaitBackup, phase, ..self }
    }

    /// Has it take over from a replica whose target was emptied, and hide what that had followed to other names.
    pub fn succeeding(self, earlier: &Self) -> Self {
        let hidden = earlier.context.selection.columns.clone();
        Self { hidden_before: earlier.summary.position.map(|at| (hidden, at)), ..self }
    }

    /// Applies what the source has, up to the end of one batch, and says when to call again.
    ///
    /// After an error the next turn starts from the target's position. Unless a follower's error [may
    /// pass](ReplicateError::may_pass), the transactions before it are committed, and it is recorded in the target.
    ///
    /// One that is fed by a backup is also done when its target has been emptied, since its epoch is gone too.
    pub fn turn(&mut self, now: Instant) -> Result<Next, ReplicateError> {
        let error = match self.work(now) {
            Ok(next) => return Ok(next),
            Err(error) => error,
        };
        self.target.rollback();
        (self.reading, self.is_state_known, self.report_at) = (None, false, None);
        // The source may not have been at rest after all.
        self.options.stream.snapshot_in_place = false;
        let can_reopen = self.source.kind() != SourceKind::Pipe;
        // A gap in the middle of a transaction is one that the stream could not bridge by itself.
        let has_moved = error.kind() == ErrorKind::Moved
            || (error.kind() == ErrorKind::Source(SourceErrorKind::Gap)
                && self.source.has_snapshot());
        if has_moved && can_reopen && self.restarts < MAX_RESTARTS {
            self.restarts += 1;
            info!(kind = ?error.kind(), restarts = self.restarts, "starting again from the target's position");
            Ok(Next::In(Duration::ZERO))
        } else if error.may_pass() && self.options.stream.follow && can_reopen {
            Err(error)
        } else {
            Err(self.give_up(error, can_reopen))
        }
    }

    /// Says that its backup has stored more.
    pub fn wake(&mut self) {
        self.duty = Duty::Read;
    }

    /// Whether the target has all that it was woken for.
    pub fn is_caught_up(&self) -> bool {
        self.duty != Duty::Read
    }

    /// Says why its backup fails, or that it does not. The target records that in place of a heartbeat.
    pub fn set_backup_failure(&mut self, message: Option<String>) {
        if self.backup_failure != message {
            (self.backup_failure, self.report_at) = (message, None);
        }
    }

    /// Sets how often it tells the target that it is alive.
    pub fn set_heartbeat(&mut self, interval: Duration) {
        self.heartbeat = interval;
    }

    /// Whether the target has been used since it was last disconnected.
    pub fn is_connected(&self) -> bool {
        self.is_state_known
    }

    /// Closes the target's connection until it is needed again.
    pub fn disconnect(&mut self) {
        self.target.disconnect();
        self.is_state_known = false;
        // An open batch is lost with the connection, and the stream is past it.
        self.reading.take_if(|_| self.batch.end.is_some());
    }

    /// Frees the stream. Opening it again reads its generation from the start.
    pub fn close_stream(&mut self) {
        self.source.archive().inspect(|archive| archive.rest());
        if self.reading.take().is_some() && self.batch.end.is_some() {
            self.disconnect();
        }
    }

    /// Whether its stream keeps old rows. Opening that again may fetch all of the database's pages.
    pub fn has_old_rows(&self) -> bool {
        self.options.stream.before_images
    }

    /// What it has committed.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The rows that it has committed. Counting takes another pass over them, so only one that a backup feeds does it.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// When the target last committed, in this run or before.
    pub fn committed_at(&self) -> Option<SystemTime> {
        self.committed_at
    }

    pub(super) fn tell(&mut self, event: Event) {
        if !self.is_muted {
            (self.report)(event);
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.options.stream.stop.load(Ordering::Relaxed)
    }

    fn work(&mut self, now: Instant) -> Result<Next, ReplicateError> {
        let is_fed = self.options.backup_of.is_some();
        if self.duty == Duty::AwaitBackup && self.backup_failure.is_none() {
            return Ok(Next::WhenWoken);
        }
        if self.must_read_state(now) && !self.take_up_state()? {
            return Ok(Next::Done);
        }
        if let Some(mut reading) = self.reading.take_if(|_| self.duty == Duty::Read) {
            let pause = self.read(&mut reading)?;
            self.reading = Some(reading);
            match pause {
                Pause::Ended => return Ok(Next::Done),
                Pause::Committed => return Ok(Next::In(Duration::ZERO)),
                Pause::CaughtUp if is_fed => self.duty = Duty::Report,
                Pause::CaughtUp => {}
            }
        }
        let report_at = self.report_at.filter(|&at| at > now).unwrap_or_else(|| self.report(now));
        Ok(Next::In(if is_fed { report_at - now } else { Duration::ZERO }))
    }

    fn must_read_state(&mut self, now: Instant) -> bool {
        let is_due = self.report_at.is_none_or(|at| at <= now) && self.options.backup_of.is_some();
        // Only opening a file again shows that it was deleted or replaced.
        if is_due && self.batch.end.is_none() && !self.target.written_files().is_empty() {
            self.disconnect();
        }
        (self.duty == Duty::Read || is_due) && (self.reading.is_none() || !self.is_state_known)
    }

    /// Reads the target's state, and opens a stream from there unless it has one. `false` if a backup feeds it and it has
    /// been emptied.
    fn take_up_state(&mut self) -> Result<bool, ReplicateError> {
        self.batch = Batch::default();
        let state = self.target.state()?;
        (self.profile, self.is_state_known) = (self.target.profile(), true);
        self.has_error = state.as_ref().is_some_and(|state| state.last_error.is_some());
        let updated_at = state.as_ref().and_then(|state| state.updated_at).map(Duration::from_secs);
        self.committed_at = updated_at.and_then(|at| SystemTime::UNIX_EPOCH.checked_add(at));
        let position = state.as_ref().map(|state| state.position);
        let was_emptied = position.is_none() && self.summary.position.is_some();
        if was_emptied && self.options.backup_of.is_some() {
            return Ok(false);
        }
        let is_stream_outdated = position != self.summary.position || self.profile.needs_snapshot;
        if is_stream_outdated && self.duty != Duty::AwaitBackup {
            (self.reading, self.duty) = (None, Duty::Read);
        }
        if self.duty == Duty::Read && self.reading.is_none() {
            self.reading = Some(self.open(state)?);
        }
        Ok(true)
    }

    /// Tells the target that it has all of the source, or why its backup fails. Returns when that is due again.
    fn report(&mut self, now: Instant) -> Instant {
        let had_error = std::mem::replace(&mut self.has_error, self.backup_failure.is_some());
        // Not every target keeps heartbeats, which would clear an error.
        if had_error || self.has_error {
            self.target.record_error(self.backup_failure.as_deref());
        }
        if !self.has_error {
            self.target.record_heartbeat(Some(Heartbeat::now(self.heartbeat)));
        }
        // A turn that waits for its source may come a second late.
        let interval = match self.options.stream.never_waits {
            true => self.heartbeat,
            false => self.heartbeat.saturating_sub(HEARTBEAT / 5),
        };
        *self.report_at.insert(now + interval.mul_f64(std::mem::replace(&mut self.phase, 1.0)))
    }
}
