mod present;
mod start;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mvcc_log_history::{History, Plan, Turn};

use self::present::Folding;
use crate::cursor::Cursor;
use crate::snapshot::Snapshot;
use crate::{
    CdcError, ErrorKind, Notice, OnGap, Position, Source, SourceKind, Start, StreamOptions,
    Transaction,
};

/// How long a wait goes on before the stop flag is looked at.
const WAIT: Duration = Duration::from_millis(100);

/// Quick checkpoints can take the live log from a stream again before it has got a frame further.
const ARCHIVE_RETRIES: u32 = 8;

/// What a [`ChangeStream`] has next.
#[non_exhaustive]
pub enum Step<'a> {
    /// A transaction or a snapshot.
    Transaction(Transaction<'a>),
    /// A checkpoint was crossed with nothing missed. Resume from this position rather than the last transaction's,
    /// whose log is gone. A stream that starts at [`Start::Now`] gives its first position this way too.
    Checkpoint(Position),
    /// Changes were missed, for this reason, and a snapshot follows. Only with [`OnGap::Snapshot`].
    Gap(CdcError),
    /// Something to tell a person.
    Notice(Notice),
    /// A follower has caught up, and the next call waits. Flush now.
    Idle,
}

/// A [`Step`] that borrows nothing yet.
enum Queued {
    /// The cursor's current frame.
    Frame,
    Snapshot,
    Checkpoint(Position),
    Gap(CdcError),
    Notice(Notice),
    Idle,
    Failure(CdcError),
}

/// What the stream does once its queue is empty.
enum State {
    /// Looks for the next frame.
    Reading,
    /// Has just lent a frame, and looks for the next. The cursor is at the consumer's position.
    LentFrame,
    /// Has said that it is idle, and waits for more.
    Waiting,
    /// Has met this gap, and would meet it again after a snapshot until there is another checkpoint.
    AwaitingCheckpoint(CdcError),
    /// Gives `None`.
    Ended,
    /// Gives an error.
    Failed,
}

/// A source's changes, in order: each once, or else an error or a [`Step::Gap`]. It can move to another thread.
pub struct ChangeStream {
    pub(crate) history: History,
    options: StreamOptions,
    pub(crate) cursor: Cursor,
    state: State,
    /// The steps to give before anything more is read.
    queue: VecDeque<Queued>,
    /// What [`Queued::Snapshot`] lends.
    snapshot: Option<Snapshot>,
    /// The snapshot that comes next, while the frames that belong in it are read.
    folding: Option<Folding>,
    /// Where the next snapshot is to end, if that is before the present.
    snapshot_goal: Option<Position>,
    /// Whether the follower of the live log has had all that was there at its start.
    has_caught_up: bool,
    /// The latest position that the consumer was given, or started from. It is not kept up for each frame.
    delivered: Option<Position>,
    /// Where the archive was last searched after a gap, and how often.
    retries: Option<(Position, u32)>,
    has_checked_filter: bool,
    /// When it last said that it is idle.
    idle_at: Option<std::time::Instant>,
    /// Set once nobody waits for the stream's events.
    pub(crate) is_abandoned: Arc<AtomicBool>,
}

impl ChangeStream {
    /// The next step; `None` at the end of the source, at `until`, or once the stop flag is set.
    /// After an error the stream gives nothing more.
    #[inline(always)]
    pub fn next_step(&mut self) -> Result<Option<Step<'_>>, CdcError> {
        let mut read = None;
        // Most steps are one frame after another, and those need none of the checks in `next_queued`.
        if matches!(self.state, State::LentFrame)
            && !self.options.stopped()
            && self.options.until.is_none()
        {
            match self.cursor.advance(&self.options) {
                Ok(true) if self.cursor.decoder.catalog.notices.is_empty() => {
                    return Ok(Some(Step::Transaction(Transaction {
                        cursor: &self.cursor,
                        snapshot: None,
                    })));
                }
                other => read = Some(other),
            }
        }
        self.other_step(read)
    }

    /// `read` is what the cursor has just found, if it was moved.
    #[inline(never)]
    fn other_step(
        &mut self,
        read: Option<Result<bool, CdcError>>,
    ) -> Result<Option<Step<'_>>, CdcError> {
        if matches!(self.state, State::LentFrame) {
            let has_moved = matches!(read, Some(Ok(true)));
            self.delivered =
                Some(if has_moved { self.cursor.previous() } else { self.cursor.position });
            self.state = State::Reading;
        }
        let next = read.map_or(Ok(()), |read| self.act_on(read)).and_then(|()| self.next_queued());
        Ok(match next.inspect_err(|_| self.state = State::Failed)? {
            None => None,
            Some(Queued::Checkpoint(position)) => Some(Step::Checkpoint(position)),
            Some(Queued::Gap(reason)) => Some(Step::Gap(reason)),
            Some(Queued::Notice(notice)) => Some(Step::Notice(notice)),
            Some(Queued::Idle) => Some(Step::Idle),
            Some(Queued::Failure(error)) => {
                self.state = State::Failed;
                return Err(error);
            }
            Some(Queued::Frame) => {
                self.state = State::LentFrame;
                Some(Step::Transaction(Transaction { cursor: &self.cursor, snapshot: None }))
            }
            Some(Queued::Snapshot) => {
                self.delivered = Some(self.cursor.position);
                Some(Step::Transaction(Transaction {
                    cursor: &self.cursor,
                    snapshot: self.snapshot.as_ref(),
                }))
            }
        })
    }

    /// The position of the latest transaction or checkpoint, or else the one that the stream started after.
    pub fn position(&self) -> Option<Position> {
        if matches!(self.state, State::LentFrame) {
            Some(self.cursor.position)
        } else {
            self.delivered
        }
    }

    /// The text to put after the latest position, so that it is a [`TaggedPosition`](crate::TaggedPosition).
    pub fn position_tag(&self) -> &str {
        self.cursor.position_tag()
    }

    /// The cipher of an encrypted source. A log by itself shows it with its first frame.
    pub fn cipher(&self) -> Option<mvcc_log_crypto::Cipher> {
        self.cursor.cipher()
    }

    /// Whether the next step may be long in coming.
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.state, State::Waiting | State::AwaitingCheckpoint(_))
    }

    /// Queues these notices, and any that the catalog has.
    fn tell(&mut self, notices: impl IntoIterator<Item = Notice>) {
        let all = notices.into_iter().chain(self.cursor.decoder.catalog.notices.drain(..));
        self.queue.extend(all.map(Queued::Notice));
    }

    /// Queues the notices that the catalog has.
    fn tell_pending(&mut self) {
        self.tell([])
    }

    fn next_queued(&mut self) -> Result<Option<Queued>, CdcError> {
        loop {
            if matches!(self.state, State::Failed) {
                let (path, remedy) =
                    (self.history.source.path(), "open a new one from its position");
                return Err(CdcError::unsupported(path, "the stream has failed", remedy));
            }
            if let Some(next) = self.queue.pop_front() {
                return Ok(Some(next));
            }
            if let Some(snapshot) = self.snapshot.take() {
                self.options.progress.restart(self.cursor.len);
                if let Some(overlay) = snapshot.overlay.filter(|_| self.options.before_images) {
                    self.cursor.old_rows = Some(overlay.into_rows());
                }
                if self.has_caught_up {
                    self.check_filter();
                    continue;
                }
                if let Some(position) = snapshot.stored.complete(self.cursor.position)? {
                    self.cursor.position = position;
                    self.give_checkpoint();
                    continue;
                }
            }
            if matches!(self.state, State::Ended) {
                return Ok(None);
            }
            if self.options.stopped()
                || self.is_abandoned.load(Ordering::Relaxed)
                || (self.is_at_until() && self.folding.is_none())
            {
                self.end();
            } else if let State::AwaitingCheckpoint(_) = self.state {
                std::thread::sleep(WAIT);
                if let State::AwaitingCheckpoint(gap) =
                    std::mem::replace(&mut self.state, State::Waiting)
                {
                    self.bridge(gap)?;
                }
            } else if self.folding.is_some() {
                self.fold().or_else(|error| self.recover(error))?;
            } else {
                let read = self.cursor.advance(&self.options);
                self.act_on(read)?;
            }
        }
    }

    /// `read` says whether the cursor has found a frame.
    fn act_on(&mut self, read: Result<bool, CdcError>) -> Result<(), CdcError> {
        self.tell_pending();
        let outcome = read.and_then(|has_frame| match has_frame {
            true => {
                self.give(Queued::Frame);
                Ok(())
            }
            false if self.is_at_until() => Ok(()),
            false => self.refill(),
        });
        outcome.or_else(|error| self.recover(error))
    }

    /// Queues a step that the consumer will want to flush.
    fn give(&mut self, step: Queued) {
        self.state = State::Reading;
        self.queue.push_back(step);
    }

    #[inline]
    fn is_at_until(&self) -> bool {
        // A position that the reader has yet to reach is not known to be in this history.
        self.cursor.resume.is_none() && self.options.ends_at(&self.cursor.position)
    }

    fn end(&mut self) {
        self.state = State::Ended;
        self.check_filter();
        let notices = self.cursor.report(!self.options.follow);
        self.tell(notices);
        if !self.history.source.has_snapshot()
            && self.options.reader.key.is_some()
            && self.cursor.is_past_a_frame()
            && self.cipher().is_none()
        {
            self.tell([Notice::KeyUnused]);
        }
    }

    /// The input has ended: gets more, or waits, or ends the stream.
    fn refill(&mut self) -> Result<(), CdcError> {
        let wait = if matches!(self.state, State::Waiting) { WAIT } else { Duration::ZERO };
        self.next_turn(wait).and_then(|turn| self.take_turn(turn))
    }

    fn next_turn(&mut self, wait: Duration) -> Result<Turn, CdcError> {
        let cursor = &mut self.cursor;
        if cursor.feed.is_exhausted(&cursor.decoder.path, &cursor.reader)?
            && cursor.resume.is_some()
        {
            return Err(cursor.not_reached());
        }
        self.history.turn(&mut cursor.feed, wait)
    }

    fn take_turn(&mut self, turn: Turn) -> Result<(), CdcError> {
        let cursor = &mut self.cursor;
        match turn {
            Turn::More => cursor.decoder.set_unseen_checkpoint(cursor.feed.unseen_checkpoint()),
            Turn::CaughtUp if cursor.resume.is_some() => return Err(cursor.not_reached()),
            Turn::CaughtUp => {
                // A stream that waited while it sought its position has not said yet that it is idle.
                self.state = State::Reading;
                self.check_filter();
            }
            Turn::Rebase(base) => cursor.rebase(base, &self.options)?,
            Turn::Cut(input, base) => cursor.restart(input, base, &self.options)?,
            Turn::Anchor(position) => {
                cursor.position = position;
                self.give_checkpoint();
            }
            Turn::Next(generation) => {
                self.start_over((*generation).into())?;
                self.give_checkpoint();
            }
            Turn::Same(generation) => {
                let resume = cursor.resume.or(cursor.is_past_a_frame().then_some(cursor.position));
                self.start_over(Plan { resume, ..(*generation).into() })?;
                self.give_checkpoint();
            }
            Turn::Idle if self.options.never_waits && cursor.resume.is_some() => {
                let (path, cause) =
                    (self.history.source.path(), "it has not come to the position yet");
                return Err(CdcError::new(ErrorKind::Busy, path, cause, "try again"));
            }
            Turn::Idle => {
                if cursor.feed.is_archive() {
                    self.check_filter();
                }
                self.idle();
            }
            Turn::End => self.end(),
        }
        Ok(())
    }

    /// Tells of patterns and a metadata table that match nothing. It does so once, when the stream has the present schema.
    fn check_filter(&mut self) {
        if !std::mem::replace(&mut self.has_checked_filter, true) {
            self.tell(self.cursor.decoder.idle_patterns());
            let catalog = &self.cursor.decoder.catalog;
            if let Some(name) = self.options.meta_table.as_ref().filter(|_| catalog.is_complete)
                && catalog.objects.named(name).is_none()
            {
                tracing::warn!("there is no table {name:?} to take metadata from");
            }
        }
    }

    fn idle(&mut self) {
        let notices = self.cursor.report(false);
        self.tell(notices);
        let is_due = self.idle_at.zip(self.options.repeat_idle);
        let is_due = is_due.is_some_and(|(at, interval)| at.elapsed() >= interval);
        if (is_due || !matches!(self.state, State::Waiting)) && self.cursor.resume.is_none() {
            self.idle_at = Some(std::time::Instant::now());
            self.queue.push_back(Queued::Idle);
        }
        self.state = if self.options.never_waits { State::Reading } else { State::Waiting };
    }

    /// Queues the cursor's position at the start of a generation, unless the consumer has that already.
    fn give_checkpoint(&mut self) {
        let position = self.cursor.position;
        if position.is_provable()
            && self.delivered != Some(position)
            && self.cursor.resume.is_none()
            && self.folding.is_none()
        {
            self.delivered = Some(position);
            self.give(Queued::Checkpoint(position));
        }
    }

    /// Goes on after a gap from the archive or with a snapshot, where that is possible. Any other error is returned.
    #[cold]
    fn recover(&mut self, mut error: CdcError) -> Result<(), CdcError> {
        let delivered = self.delivered.filter(|_| self.folding.is_none());
        let reached = delivered.or(self.cursor.resume).unwrap_or(self.cursor.position);
        let retries = self.retries.filter(|&(at, _)| at == reached).map_or(0, |(_, count)| count);
        // What the live log has lost, the archive has. And if the pages for old rows were pruned, it has newer ones.
        let has_lost_pages =
            self.cursor.old_rows.as_ref().is_some_and(|old_rows| old_rows.is_torn());
        if error.kind() == ErrorKind::Gap
            && self.history.source.archive().is_some()
            && (!self.cursor.feed.is_archive() || has_lost_pages)
            && !(has_lost_pages && self.folding.is_some())
            && retries < ARCHIVE_RETRIES
        {
            self.retries = Some((reached, retries + 1));
            tracing::info!(position = %reached, "looking in the archive for what a checkpoint cut");
            let start = Start::After(reached);
            let planned = match has_lost_pages {
                true => self.history.plan_with_past(start),
                false => self.history.plan(start),
            };
            match planned {
                Ok(plan) => return self.start_over(plan),
                Err(again) => error = again,
            }
        }
        if !recovers_by_snapshot(&error, &self.history.source, &self.options) {
            return Err(error);
        }
        self.bridge(error)
    }

    /// Goes on after a gap with a snapshot, unless that would only lead to the same frame.
    fn bridge(&mut self, gap: CdcError) -> Result<(), CdcError> {
        let is_live = self.history.source.kind() == SourceKind::Database;
        if let (Some(_), Some(boundary)) = (gap.offset(), self.cursor.position.boundary())
            && !(is_live && self.history.has_checkpointed_since(boundary)?)
        {
            if !(is_live && self.options.follow) {
                return Err(gap);
            }
            self.idle();
            self.state = State::AwaitingCheckpoint(gap);
            return Ok(());
        }
        let plan = self.history.plan(Start::LatestSnapshot)?;
        self.give(announce_gap(gap));
        self.start_over(plan)
    }
}

fn recovers_by_snapshot(error: &CdcError, source: &Source, options: &StreamOptions) -> bool {
    error.kind() == ErrorKind::Gap && options.on_gap == OnGap::Snapshot && source.has_snapshot()
}

fn announce_gap(gap: CdcError) -> Queued {
    tracing::info!(cause = gap.cause(), "gap");
    Queued::Gap(gap)
}
