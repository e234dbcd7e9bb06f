//! How a stream begins, and begins again in another generation.

use std::collections::VecDeque;
use std::sync::Arc;

use mvcc_log_history::archive::CommitTimes;
use mvcc_log_history::{self as history, History, Past, Plan};

use super::present::Folding;
use super::{ChangeStream, Queued, State, announce_gap, recovers_by_snapshot};
use crate::cursor::Cursor;
use crate::hiding::{Hiding, Outset};
use crate::old_rows::OldRows;
use crate::snapshot::Snapshot;
use crate::{CdcError, Notice, Position, Source, SourceKind, Start, StreamOptions, TableFilter};

impl ChangeStream {
    /// Finds the start in the source. With [`StreamOptions::follow`], a thread begins to watch its files.
    pub fn open(source: &Source, options: StreamOptions) -> Result<Self, CdcError> {
        let history = History { source: source.clone(), options: options.for_history() };
        let mut queue = VecDeque::new();
        let replays_archive =
            options.start == Start::Snapshot && source.kind() == SourceKind::Archive;
        let planned = match options.start {
            Start::Snapshot | Start::LatestSnapshot => {
                let replays = options.replays_log || replays_archive;
                let start = if replays { options.start } else { Start::LatestSnapshot };
                let mut history = history.clone();
                history.options.wants_past = options.before_images;
                plan_snapshot(&history, options.snapshot_at, start)
            }
            start if options.before_images => history.plan_with_past(start),
            start => history.plan(start),
        };
        let (mut plan, delivered) = match (planned, options.start) {
            (Err(gap), _) if recovers_by_snapshot(&gap, source, &options) => {
                queue.push_back(announce_gap(gap));
                (history.plan(Start::LatestSnapshot)?, None)
            }
            (plan, Start::After(position)) => (plan?, Some(position)),
            (plan, _) => (plan?, None),
        };
        let warnings = std::mem::take(&mut plan.generation.warnings);
        let now =
            (options.start == Start::Now).then(|| plan.resume.unwrap_or(plan.generation.start));
        let mut cursor = Cursor::new(plan.generation, plan.resume, None, &options)?;
        if options.before_images && plan.snapshot.is_none() {
            cursor.old_rows = Some(old_rows_up_to(&cursor, plan.past, &history, &options)?);
        }
        let mut stream = Self {
            history,
            cursor,
            snapshot_goal: options.snapshot_at,
            folding: None,
            has_caught_up: false,
            options,
            state: State::Reading,
            queue,
            snapshot: None,
            delivered,
            retries: None,
            has_checked_filter: false,
            idle_at: None,
            is_abandoned: Arc::default(),
        };
        let resends = source.has_snapshot() && !stream.options.only_logged_rows;
        stream.cursor.source = resends.then(|| source.clone());
        stream.cursor.times =
            source.archive().map(|archive| CommitTimes::new(archive.clone()).into());
        stream.tell(warnings.into_iter().map(Notice::Source));
        if source.has_snapshot() && stream.options.reader.key.is_some() && stream.cipher().is_none()
        {
            stream.tell([Notice::KeyUnused]);
        }
        if plan.snapshot.is_none() {
            stream.start_hiding(None, None)?;
        }
        let is_past =
            replays_archive && stream.queue.iter().all(|it| !matches!(it, Queued::Gap(_)));
        stream.begin(plan.snapshot, !is_past)?;
        if let Some(position) = now.filter(Position::is_provable) {
            stream.delivered = now;
            stream.pass_hidden_frames(position)?;
            stream.give(Queued::Checkpoint(position));
        }
        if delivered.is_some_and(|older| stream.cursor.position.renews(&older)) {
            stream.give_checkpoint();
        }
        Ok(stream)
    }

    /// Gives a snapshot in place of the latest transaction, or a later one if the source no longer has that state. This
    /// is how a consumer that keeps tables gets the rows of one that is renamed into its filter.
    pub fn restart(&mut self) -> Result<(), CdcError> {
        self.snapshot_goal = Some(self.cursor.position);
        let plan = plan_snapshot(&self.history, self.snapshot_goal, Start::LatestSnapshot)?;
        (self.delivered, self.state) = (self.position(), State::Reading);
        self.start_over(plan)
    }

    /// Queues what comes before the first frame of a new cursor. With `folds`, a snapshot waits for the log's frames.
    fn begin(&mut self, snapshot: Option<history::Snapshot>, folds: bool) -> Result<(), CdcError> {
        // A snapshot whose digest comes late is at an empty log, so its pages are the present already.
        let folds = folds
            && !self.options.replays_log
            && snapshot.as_ref().is_some_and(|snapshot| snapshot.late.is_none());
        if let Some(snapshot @ history::Snapshot { image, base, .. }) = &snapshot {
            tracing::info!(
                boundary = base.boundary.0,
                bytes = image.byte_len(),
                "starting from a snapshot"
            );
            self.cursor.decoder.prepare_snapshot();
            self.start_hiding(Some(snapshot), self.delivered)?;
            (self.folding, self.cursor.is_folding, self.cursor.old_rows) = (None, folds, None);
            if self.options.before_images || folds {
                let past = Some(Past::Copied(snapshot.clone()));
                let mut rows = old_rows_up_to(&self.cursor, past, &self.history, &self.options)?;
                rows.keeps_deletes |= folds;
                self.cursor.old_rows = Some(rows);
            }
        }
        if let Some(hiding) = &mut self.cursor.hiding {
            hiding.enter(&self.cursor.decoder)?;
            hiding.give_notices(&mut self.cursor.decoder.catalog.notices);
        }
        self.options.progress.restart(self.cursor.len);
        self.tell_pending();
        let Some(stored) = snapshot else { return Ok(()) };
        let (header, progress) =
            (stored.image.header_bytes().to_vec(), self.options.progress.clone());
        let (snapshot, goal) =
            (Snapshot { stored, overlay: None, header, progress }, self.snapshot_goal.take());
        if folds {
            let tables =
                self.cursor.decoder.catalog.objects.iter().filter(|it| it.table().is_some());
            let tables = tables.map(|it| (it.name().to_owned(), it.clone())).collect();
            self.folding = Some(Folding { snapshot, tables, goal });
        } else {
            self.snapshot = Some(snapshot);
            self.queue.push_back(Queued::Snapshot);
        }
        Ok(())
    }

    /// Works out what is hidden from the cursor's start on, with what was hidden at the consumer's position. That is
    /// `reached` if the stream has been there.
    fn start_hiding(
        &mut self,
        snapshot: Option<&history::Snapshot>,
        reached: Option<Position>,
    ) -> Result<(), CdcError> {
        let (source, options, start) = (&self.history.source, &self.options, self.cursor.position);
        let after = if let Start::After(position) = options.start { Some(position) } else { None };
        let (memory, told) = match self.cursor.hiding.take() {
            Some(earlier) if snapshot.is_some() && self.folding.is_some() => earlier.rewind(),
            Some(earlier) => earlier.hand_over(reached),
            None => (options.columns.memory(after), Default::default()),
        };
        let same_start = if source.archive().is_some() { Start::After(start) } else { Start::Log };
        let mut plain = options.plainly(same_start);
        (plain.filter, plain.progress) = Default::default();
        plain.only_logged_rows = true;
        // A comparison has to see a replica's columns as they were at its position.
        plain.until = options.until.filter(|_| memory.is_some());
        let ahead = || {
            if source.kind() == SourceKind::Pipe {
                return None;
            }
            match Self::open(source, plain.clone()) {
                // A checkpoint has come since this stream's start.
                Ok(ahead) if ahead.cursor.position.boundary() != start.boundary() => None,
                opened => Some(opened),
            }
        };
        let outset = Outset { decoder: &self.cursor.decoder, start, snapshot };
        self.cursor.hiding = Hiding::new((&self.history, options), (outset, memory), ahead, told)?;
        Ok(())
    }

    /// Goes up to a first position at once, so that its tag says what is hidden there.
    fn pass_hidden_frames(&mut self, position: Position) -> Result<(), CdcError> {
        if self.cursor.hiding.is_some() && self.cursor.resume.is_some() {
            self.cursor
                .advance(&StreamOptions { until: Some(position), ..self.options.clone() })?;
            self.tell_pending();
        }
        Ok(())
    }

    /// Reads on in another generation.
    pub(super) fn start_over(&mut self, mut plan: Plan) -> Result<(), CdcError> {
        let has_arrived = self.cursor.resume.is_none();
        self.tell(std::mem::take(&mut plan.generation.warnings).into_iter().map(Notice::Source));
        self.has_caught_up = false;
        self.cursor =
            Cursor::new(plan.generation, plan.resume, Some(&mut self.cursor), &self.options)?;
        if plan.past.is_some() && plan.snapshot.is_none() {
            self.cursor.old_rows =
                Some(old_rows_up_to(&self.cursor, plan.past, &self.history, &self.options)?);
        }
        if plan.snapshot.is_none() && (self.cursor.resume.is_some() || !has_arrived) {
            // The frames up to the position are read again, from the generation's first schema on.
            self.start_hiding(None, plan.resume.filter(|_| has_arrived))?;
        }
        self.begin(plan.snapshot, true)
    }
}

/// A snapshot from which `goal` can be reached, or else the one that `start` asks for.
pub(super) fn plan_snapshot(
    history: &History,
    goal: Option<Position>,
    start: Start,
) -> Result<Plan, CdcError> {
    if goal.is_some() {
        let mut up_to_goal = history.clone();
        up_to_goal.options.until = goal;
        if let Ok(plan) = up_to_goal.plan(start) {
            return Ok(plan);
        }
    }
    history.plan(start)
}

/// The old rows for a cursor that has read nothing yet.
fn old_rows_up_to(
    cursor: &Cursor,
    past: Option<Past>,
    history: &History,
    options: &StreamOptions,
) -> Result<Box<OldRows>, CdcError> {
    let mut earlier =
        past.as_ref().map(|past| history.generations_after(past)).into_iter().flatten();
    let new = |cursor: &Cursor| {
        let catalog = &cursor.decoder.catalog;
        Box::new(OldRows::new(past, history.options.clone(), catalog, options.keeps_state))
    };
    let Some(first) = earlier.next() else { return Ok(new(cursor)) };
    // No table is wanted, so these frames are only taken note of.
    let options = StreamOptions { filter: TableFilter::nothing(), ..options.plainly(Start::Log) };
    let mut reading = Cursor::new(first?, None, None, &options)?;
    reading.old_rows = Some(new(&reading));
    loop {
        while reading.advance(&options)? {}
        reading.feed.is_exhausted(&reading.decoder.path, &reading.reader)?;
        let Some(next) = earlier.next() else { break };
        reading = Cursor::new(next?, None, Some(&mut reading), &options)?;
    }
    let mut old_rows = reading.old_rows.expect("a cursor takes them over from the one before");
    old_rows.expect_new_ids();
    Ok(old_rows)
}
