//! How a stream begins, and begins again in another generation.

use std::collections::VecDeque;
use std::sync::Arc;

use mvcc_log_format::TableId;
use mvcc_log_history::archive::CommitTimes;
use mvcc_log_history::{self as history, Generation, History, Past, Plan};

use super::{ChangeStream, Queued, State, announce_gap, recovers_by_snapshot};
use crate::carried::Carried;
use crate::cursor::Cursor;
use crate::hiding::{Hiding, Outset};
use crate::old_rows::OldRows;
use crate::snapshot::Snapshot;
use crate::{
    CdcError, ErrorKind, Notice, Position, Source, SourceKind, Start, StreamOptions, TableFilter,
};

impl ChangeStream {
    /// Finds the start in the source. With [`StreamOptions::follow`], a thread begins to watch its files.
    pub fn open(source: &Source, options: StreamOptions) -> Result<Self, CdcError> {
        let history = History { source: source.clone(), options: options.for_history() };
        let mut queue = VecDeque::new();
        let planned = if options.before_images {
            history.plan_with_past(options.start)
        } else {
            history.plan(options.start)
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
        stream.begin(plan.snapshot)?;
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

    /// Starts again from the latest snapshot, and keeps these tables of the latest transaction whatever the filter
    /// says of their names, up to that transaction. This is how a consumer gets the rows of a table that is renamed
    /// into its filter.
    pub fn restart_carrying(&mut self, tables: &[TableId]) -> Result<(), CdcError> {
        let (renamed_at, decoder) = (self.cursor.position, &self.cursor.decoder);
        let objects = tables.iter().filter_map(|&id| decoder.catalog.objects.with_id(id));
        let names: Vec<String> = objects.map(|object| object.name().to_owned()).collect();
        // The tables have other names in the snapshot, so it needs the pages of all.
        let mut unchosen = self.history.clone();
        (unchosen.options.tables, unchosen.options.snapshot_in_place) = (None, false);
        let plan = unchosen.plan(Start::LatestSnapshot)?;
        let start = plan.generation.start;
        let unfiltered = StreamOptions {
            until: Some(renamed_at),
            filter: TableFilter::default(),
            only_logged_rows: true,
            ..self.options.plainly(Start::After(start))
        };
        let traced = Self::open(&self.history.source, unfiltered)
            .and_then(|history| decoder.carried.adding(&names, (start, renamed_at), history));
        let carried = match traced {
            // The snapshot is past the rename, so it has the tables under their new names.
            Err(error) if matches!(error.kind(), ErrorKind::Diverged | ErrorKind::Gap) => {
                Carried::default()
            }
            traced => traced?,
        };
        (self.delivered, self.state) = (self.position(), State::Reading);
        self.switch(plan.generation, None)?;
        let decoder = &mut self.cursor.decoder;
        decoder.carried = carried;
        decoder.carried.follow(None, &decoder.catalog);
        self.begin(plan.snapshot)
    }

    /// Queues what comes before the first frame of a new cursor.
    fn begin(&mut self, snapshot: Option<history::Snapshot>) -> Result<(), CdcError> {
        if let Some(snapshot @ history::Snapshot { image, base, .. }) = &snapshot {
            tracing::info!(
                boundary = base.boundary.0,
                bytes = image.byte_len(),
                "starting from a snapshot"
            );
            self.cursor.decoder.prepare_snapshot();
            self.start_hiding(Some(snapshot), self.delivered)?;
            if self.options.before_images {
                let past = Some(Past::Copied(snapshot.clone()));
                self.cursor.old_rows =
                    Some(old_rows_up_to(&self.cursor, past, &self.history, &self.options)?);
            }
        }
        if let Some(hiding) = &mut self.cursor.hiding {
            hiding.enter(&self.cursor.decoder)?;
            hiding.give_notices(&mut self.cursor.decoder.catalog.notices);
        }
        self.options.progress.restart(self.cursor.len);
        let progress = self.options.progress.clone();
        self.snapshot = snapshot.map(|stored| Snapshot { stored, progress });
        self.tell([]);
        self.queue.extend(self.snapshot.as_ref().map(|_| Queued::Snapshot));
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
            Some(earlier) => earlier.hand_over(reached),
            None => (options.columns.memory(after), Default::default()),
        };
        let mut plain = options.plainly(if source.archive().is_some() {
            Start::After(start)
        } else {
            Start::Log
        });
        (plain.filter, plain.progress) = Default::default();
        plain.only_logged_rows = true;
        // A comparison has to see a replica's columns as they were at its position.
        plain.until = options.until.filter(|_| memory.is_some());
        let ahead = || {
            let opened =
                (source.kind() != SourceKind::Pipe).then(|| Self::open(source, plain.clone()));
            // A checkpoint may have come since this stream's start.
            opened.filter(|opened| {
                opened
                    .as_ref()
                    .map_or(true, |ahead| ahead.cursor.position.boundary() == start.boundary())
            })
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
            self.tell([]);
        }
        Ok(())
    }

    /// Reads on in another generation.
    fn switch(
        &mut self,
        mut generation: Generation,
        resume: Option<Position>,
    ) -> Result<(), CdcError> {
        self.tell(std::mem::take(&mut generation.warnings).into_iter().map(Notice::Source));
        self.cursor = Cursor::new(generation, resume, Some(&mut self.cursor), &self.options)?;
        Ok(())
    }

    pub(super) fn start_over(&mut self, plan: Plan) -> Result<(), CdcError> {
        let has_arrived = self.cursor.resume.is_none();
        self.switch(plan.generation, plan.resume)?;
        if plan.past.is_some() {
            self.cursor.old_rows =
                Some(old_rows_up_to(&self.cursor, plan.past, &self.history, &self.options)?);
        }
        if plan.snapshot.is_some() {
            self.cursor.decoder.carried = Carried::default();
        } else if self.cursor.resume.is_some() || !has_arrived {
            // The frames up to the position are read again, from the generation's first schema on.
            self.start_hiding(None, plan.resume.filter(|_| has_arrived))?;
        }
        self.begin(plan.snapshot)
    }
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
    old_rows.leave_catalog();
    Ok(old_rows)
}
