use std::collections::VecDeque;
use std::time::Duration;

use mvcc_log_format::{Position as LogPosition, Salt, TableId};
use mvcc_log_reader::LogEnd;

use crate::archive::{Manifest, damaged};
use crate::cursor::Cursor;
use crate::live::Message;
use crate::plan::{Feed, Plan, Planner};
use crate::transaction::Snapshot;
use crate::{
    Base, CdcError, DatabaseImage, ErrorKind, Notice, OnGap, Position, Source, Start,
    StreamOptions, Transaction,
};

/// How long a wait goes on before the stop flag is looked at.
const WAIT: Duration = Duration::from_millis(100);

/// What a [`ChangeStream`] has next.
#[non_exhaustive]
pub enum Step<'a> {
    /// A transaction or a snapshot.
    Transaction(Transaction<'a>),
    /// A checkpoint was crossed with nothing missed. Resume from this position rather than the last transaction's,
    /// whose log is gone.
    Checkpoint(Position),
    /// Changes were missed, for this reason, and a snapshot follows. Only with [`OnGap::Snapshot`].
    Gap(CdcError),
    /// Something to tell a person.
    Notice(Notice),
    /// A follower has caught up, and the next call waits. Flush now.
    Idle,
}

/// A [`Step`] that borrows nothing yet.
enum Next {
    Frame,
    Snapshot,
    Other(Step<'static>),
    End,
}

/// A source's changes, in order: each once, or else an error or a [`Step::Gap`].
pub struct ChangeStream {
    source: Source,
    options: StreamOptions,
    cursor: Cursor,
    feed: Feed,
    snapshot: Option<Snapshot>,
    /// A step that waits for the notices before it.
    ready: Option<Next>,
    notices: VecDeque<Notice>,
    gap: Option<CdcError>,
    /// The latest position that the consumer was given, or started from.
    delivered: Option<Position>,
    /// Where the archive was last searched after a gap.
    retried_at: Option<Position>,
    /// The latest step was a frame, so `delivered` is stale and the cursor's position stands for it.
    is_after_frame: bool,
    is_idle: bool,
    has_checked_filter: bool,
    has_ended: bool,
    has_failed: bool,
}

impl ChangeStream {
    /// Finds the start in the source. With [`StreamOptions::follow`], a thread begins to watch its files.
    pub fn open(source: &Source, options: StreamOptions) -> Result<Self, CdcError> {
        let planner = Planner { source, options: &options };
        let (plan, gap) = match planner.plan(options.start) {
            Err(error) if recovers_by_snapshot(&error, source, &options) => {
                (planner.plan(Start::LatestSnapshot)?, Some(error))
            }
            plan => (plan?, None),
        };
        let (cursor, feed, notices) = Cursor::new(plan.generation, plan.resume, &options)?;
        let mut stream = Self {
            source: source.clone(),
            cursor,
            feed,
            snapshot: None,
            ready: None,
            notices: notices.into(),
            delivered: if let (Start::After(position), None) = (options.start, &gap) {
                Some(position)
            } else {
                None
            },
            gap,
            retried_at: None,
            is_after_frame: false,
            is_idle: false,
            has_checked_filter: false,
            has_ended: false,
            has_failed: false,
            options,
        };
        stream.begin(plan.snapshot);
        if source.has_snapshot() && stream.options.reader.key.is_some() && stream.cipher().is_none()
        {
            stream.notices.push_back(Notice::KeyUnused);
        }
        Ok(stream)
    }

    /// The next step; `None` at the end of the source, at `until`, or once the stop flag is set.
    /// After an error the stream gives nothing more.
    #[inline(always)]
    pub fn next_step(&mut self) -> Result<Option<Step<'_>>, CdcError> {
        let mut read = None;
        // Most steps are one frame after another, and those need none of the checks in `advance`.
        if self.is_after_frame && !self.options.stopped() && self.options.until.is_none() {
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
        if std::mem::take(&mut self.is_after_frame) {
            self.delivered = Some(if matches!(read, Some(Ok(true))) {
                self.cursor.previous()
            } else {
                self.cursor.position
            });
        }
        let next = read.map_or(Ok(()), |read| self.digest(read)).and_then(|()| self.advance());
        Ok(match next.inspect_err(|_| self.has_failed = true)? {
            Next::End => None,
            Next::Other(step) => Some(step),
            Next::Frame => {
                self.is_after_frame = true;
                Some(Step::Transaction(Transaction { cursor: &self.cursor, snapshot: None }))
            }
            Next::Snapshot => {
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
        if self.is_after_frame { Some(self.cursor.position) } else { self.delivered }
    }

    /// The cipher of an encrypted source. A log by itself shows it with its first frame.
    pub fn cipher(&self) -> Option<mvcc_log_crypto::Cipher> {
        self.cursor.cipher()
    }

    /// Starts again from the latest snapshot, and keeps these tables of the current generation whatever the filter
    /// says of their names. This is how a consumer gets the rows of a table that is renamed into its filter.
    pub fn restart_carrying(&mut self, tables: &[TableId]) -> Result<(), CdcError> {
        let (boundary, mut carried) =
            (self.cursor.position.boundary, self.cursor.decoder.carried.clone());
        carried.extend(tables);
        (self.delivered, self.is_after_frame) = (self.position(), false);
        let plan = self.planner().plan(Start::LatestSnapshot)?;
        if plan.generation.start.boundary != boundary {
            carried.clear();
        }
        self.switch(Plan { snapshot: None, ..Plan::from(plan.generation) })?;
        self.cursor.decoder.carried = carried;
        self.begin(plan.snapshot);
        Ok(())
    }

    pub(crate) fn cursor(&mut self) -> &mut Cursor {
        &mut self.cursor
    }

    fn planner(&self) -> Planner<'_> {
        Planner { source: &self.source, options: &self.options }
    }

    fn begin(&mut self, snapshot: Option<(DatabaseImage, Base)>) {
        self.options.progress.restart(self.cursor.len);
        self.snapshot = snapshot.map(|(image, base)| Snapshot {
            image,
            header: base.header,
            progress: self.options.progress.clone(),
        });
        if self.snapshot.is_some() {
            self.cursor.decoder.prepare_snapshot();
            self.ready = Some(Next::Snapshot);
        }
    }

    fn switch(&mut self, plan: Plan) -> Result<(), CdcError> {
        let tolerant = self.cursor.decoder.tolerant;
        let notices;
        (self.cursor, self.feed, notices) =
            Cursor::new(plan.generation, plan.resume, &self.options)?;
        self.cursor.decoder.tolerant = tolerant;
        self.notices.extend(notices);
        self.begin(plan.snapshot);
        Ok(())
    }

    fn advance(&mut self) -> Result<Next, CdcError> {
        if self.has_failed {
            return Err(CdcError::new(
                ErrorKind::Unsupported,
                self.source.path(),
                "the stream has failed; open a new one from its position",
            ));
        }
        loop {
            if self.gap.is_some()
                || !self.notices.is_empty()
                || !self.cursor.decoder.catalog.notices.is_empty()
            {
                return Ok(self.announcement());
            }
            if let Some(next) = self.ready.take() {
                return Ok(next);
            }
            if self.snapshot.take().is_some() {
                self.options.progress.restart(self.cursor.len);
            }
            if self.has_ended {
                return Ok(Next::End);
            }
            if self.options.stopped() || self.is_at_until() {
                self.end();
                continue;
            }
            let read = self.cursor.advance(&self.options);
            self.digest(read)?;
        }
    }

    /// Acts on what the cursor found.
    fn digest(&mut self, read: Result<bool, CdcError>) -> Result<(), CdcError> {
        let next = read.and_then(|has_frame| match has_frame {
            true => Ok(Some(Next::Frame)),
            false if self.is_at_until() => Ok(None),
            false => self.refill(),
        });
        match next {
            Ok(Some(next)) => {
                self.is_idle = matches!(next, Next::Other(Step::Idle));
                self.ready = Some(next);
                Ok(())
            }
            Ok(None) => Ok(()),
            Err(error) => self.recover(error),
        }
    }

    #[cold]
    fn announcement(&mut self) -> Next {
        self.notices.extend(self.cursor.decoder.catalog.notices.drain(..));
        let step =
            self.gap.take().map(Step::Gap).or_else(|| self.notices.pop_front().map(Step::Notice));
        step.map_or(Next::End, Next::Other)
    }

    #[inline]
    fn is_at_until(&self) -> bool {
        // A position that the reader has yet to reach is not known to be in this history.
        self.cursor.resume.is_none() && self.options.ends_at(&self.cursor.position)
    }

    fn end(&mut self) {
        self.has_ended = true;
        self.check_filter();
        self.cursor.report(!self.options.follow, &mut self.notices);
        let has_read_a_frame =
            self.cursor.position.log.is_some_and(|log| log != LogPosition::start(log.salt));
        if !self.source.has_snapshot()
            && self.options.reader.key.is_some()
            && has_read_a_frame
            && self.cipher().is_none()
        {
            self.notices.push_back(Notice::KeyUnused);
        }
    }

    /// The input has ended: gets more, or waits, or ends the stream.
    fn refill(&mut self) -> Result<Option<Next>, CdcError> {
        match &mut self.feed {
            Feed::Live(follower) => {
                match follower.receive(if self.is_idle { WAIT } else { Duration::ZERO }) {
                    Some(Message::Frames(_)) => {}
                    Some(Message::CaughtUp) if self.cursor.resume.is_some() => {
                        return Err(self.cursor.not_reached());
                    }
                    Some(Message::CaughtUp) => self.check_filter(),
                    Some(Message::Rebase(base)) => self.cursor.rebase(base, &self.options)?,
                    Some(Message::NewGeneration(base)) => {
                        self.cursor.restart(follower.new_input(), base, &self.options)?
                    }
                    Some(Message::Anchor(position)) => {
                        self.cursor.position = position;
                        return Ok(self.checkpoint());
                    }
                    Some(Message::Failed(error)) => return Err(error),
                    None => return Ok(self.idle()),
                }
            }
            Feed::Archive(manifest) => {
                let manifest = manifest.clone();
                self.check_seal(&manifest)?;
                return self.go_on_to(manifest.sequence + 1, Some(&manifest), None);
            }
            Feed::Awaited(sequence, previous) if self.options.follow => {
                let (sequence, previous) = (*sequence, previous.clone());
                if !self.is_idle {
                    return Ok(self.idle());
                }
                std::thread::sleep(WAIT);
                return self.go_on_to(sequence, previous.as_ref(), self.cursor.resume);
            }
            // The position is in the live log, so the archive has nothing after it yet.
            Feed::Awaited(..) => self.end(),
            Feed::Nothing if self.cursor.resume.is_some() => return Err(self.cursor.not_reached()),
            Feed::Nothing if self.options.until.is_some() => {
                return Err(self.planner().until_is_behind());
            }
            Feed::Nothing => self.end(),
        }
        Ok(None)
    }

    /// Once, when the stream first has the present schema.
    fn check_filter(&mut self) {
        if !std::mem::replace(&mut self.has_checked_filter, true)
            && self.cursor.decoder.keeps_nothing()
        {
            self.notices.push_back(Notice::FilterKeepsNothing);
        }
    }

    fn idle(&mut self) -> Option<Next> {
        self.cursor.report(false, &mut self.notices);
        (!self.is_idle && self.cursor.resume.is_none()).then_some(Next::Other(Step::Idle)).or_else(
            || {
                self.is_idle = true;
                None
            },
        )
    }

    /// A step for the cursor's position at the start of a generation, unless the consumer has that already.
    fn checkpoint(&mut self) -> Option<Next> {
        let position = self.cursor.position;
        let is_usable = position.log.is_some() || position.fingerprint.is_some();
        let is_news = self.delivered != Some(position) && self.cursor.resume.is_none();
        (is_usable && is_news).then(|| {
            self.delivered = Some(position);
            Next::Other(Step::Checkpoint(position))
        })
    }

    /// An archived log has to end exactly where its manifest says: a torn tail there is lost history.
    fn check_seal(&mut self, manifest: &Manifest) -> Result<(), CdcError> {
        let end = manifest.seal.map(|seal| LogPosition {
            salt: Salt(manifest.salt),
            offset: seal.offset,
            checksum: seal.checksum,
        });
        if self.cursor.reader.position() != end || self.cursor.reader.end() != Some(LogEnd::Clean) {
            return Err(damaged(self.cursor.path(), "it does not end where its manifest says"));
        }
        if self.cursor.resume.is_some() { Err(self.cursor.not_reached()) } else { Ok(()) }
    }

    fn go_on_to(
        &mut self,
        sequence: u64,
        previous: Option<&Manifest>,
        resume: Option<Position>,
    ) -> Result<Option<Next>, CdcError> {
        let Some(archive) = &self.source.archive else { return Ok(None) };
        let generation = self.planner().generation(archive, sequence, previous)?;
        self.switch(Plan { resume, ..generation.into() })?;
        Ok(self.checkpoint())
    }

    #[cold]
    fn recover(&mut self, mut error: CdcError) -> Result<(), CdcError> {
        let reached = self.delivered.or(self.cursor.resume).or(Some(self.cursor.position));
        // What the live log has lost, the archive has.
        if let (ErrorKind::Gap, Some(_), Some(position)) =
            (error.kind(), &self.source.archive, reached)
            && self.retried_at.replace(position) != Some(position)
        {
            match self.planner().plan(Start::After(position)) {
                Ok(plan) => return self.switch(plan),
                Err(again) => error = again,
            }
        }
        if !recovers_by_snapshot(&error, &self.source, &self.options) {
            return Err(error);
        }
        let plan = self.planner().plan(Start::LatestSnapshot)?;
        self.gap = Some(error);
        self.is_idle = false;
        self.switch(plan)
    }
}

fn recovers_by_snapshot(error: &CdcError, source: &Source, options: &StreamOptions) -> bool {
    error.kind() == ErrorKind::Gap && options.on_gap == OnGap::Snapshot && source.has_snapshot()
}
