//! Reads one generation: skips what the consumer has already, and names the rest.

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use mvcc_log_format::{CommitTs, LogHeader, Position as LogPosition};
use mvcc_log_history::archive::CommitTimes;
use mvcc_log_history::{Base, BaseTypes, Feed, Generation};
use mvcc_log_reader::{Frame, Input, LogEnd, Reader, ReaderOptions};

use crate::decoder::Decoder;
use crate::doubt::Doubt;
use crate::hiding::Hiding;
use crate::old_rows::{OldRows, Taking};
use crate::resend::Resend;
use crate::{CdcError, Notice, Position, Source, StreamOptions, Table};

/// Cached, because finding out reads several files and each checkpoint brings a new reader.
pub(crate) static HAS_SPARE_CORE: LazyLock<bool> =
    LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1));

pub(crate) struct Cursor {
    pub(crate) reader: Reader<'static>,
    reader_options: ReaderOptions,
    pub(crate) feed: Feed,
    /// Where to look up when a commit was seen.
    pub(crate) times: Option<Mutex<CommitTimes>>,
    pub(crate) decoder: Decoder,
    pub(crate) old_rows: Option<Box<OldRows>>,
    pub(crate) hiding: Option<Box<Hiding>>,
    /// What the latest frame wrote to the table that has metadata.
    pub(crate) meta: Vec<(String, String)>,
    /// Where to read rows that no frame has, if those are wanted and can be had.
    pub(crate) source: Option<Source>,
    /// The rows that the latest schema change has altered, and that its frame does not have.
    resend: Option<Box<Resend>>,
    /// Whether its frames go into a snapshot, and not to the consumer.
    pub(crate) is_folding: bool,
    /// Whether the reader has refused a frame, so that the position is still right before it.
    pub(crate) is_at_bad_frame: bool,
    pub(crate) len: u64,
    /// The header of the latest log before this one that had any.
    earlier_header: Option<LogHeader>,
    /// The position after the latest frame that was read.
    pub(crate) position: Position,
    /// The position before the latest frame, kept only if that frame has notices.
    before_notices: Option<Position>,
    /// The consumer's position, until the reader gets there.
    pub(crate) resume: Option<Position>,
    /// The consumer has every commit up to here. A checkpointed frame above it is a gap.
    covered: Option<CommitTs>,
    /// A checkpoint that left this log uncut. Its ids apply from the first frame above its boundary.
    later_base: Option<Base>,
    /// How many frames were skipped because the database file has them.
    skipped: u64,
}

impl Cursor {
    /// `earlier` is the cursor that this one takes over from.
    pub(crate) fn new(
        generation: Generation,
        resume: Option<Position>,
        earlier: Option<&mut Self>,
        options: &StreamOptions,
    ) -> Result<Self, CdcError> {
        let Generation { path, schema, types, start, .. } = generation;
        let earlier_decoder = earlier.as_ref().map(|earlier| &earlier.decoder);
        let mut decoder = Decoder::new(&path, schema, types, earlier_decoder, options)?;
        (decoder.doubt, decoder.is_made) = (Doubt::new(generation.is_in_wal), generation.is_made);
        decoder.require_rowids()?;
        let mut cursor = Self {
            times: None,
            feed: generation.feed,
            earlier_header: None,
            reader: new_reader(generation.input, &generation.reader_options, options),
            reader_options: generation.reader_options,
            decoder,
            old_rows: None,
            hiding: None,
            meta: Vec::new(),
            source: None,
            resend: None,
            is_folding: false,
            is_at_bad_frame: false,
            len: generation.len,
            position: start,
            before_notices: None,
            resume: resume.filter(|resume| resume.log() != start.log()),
            covered: resume.map_or(start.boundary(), |resume| resume.boundary()),
            later_base: generation.later_base,
            skipped: 0,
        };
        if let Some(earlier) = earlier {
            cursor.times = earlier.times.take();
            cursor.old_rows = earlier.old_rows.take();
            cursor.old_rows.iter_mut().for_each(|old_rows| old_rows.expect_new_ids());
            cursor.hiding = earlier.hiding.take();
            cursor.source = earlier.source.take();
            cursor.is_folding = earlier.is_folding;
            cursor.earlier_header = earlier.header();
        }
        Ok(cursor)
    }

    /// Whether rows get old rows or lose columns, for which each frame needs a closer look.
    #[inline(always)]
    pub(crate) fn refines_rows(&self) -> bool {
        self.old_rows.is_some() | self.hiding.is_some()
    }

    /// The rows that the latest frame changes without having them.
    #[inline(always)]
    pub(crate) fn resend(&self) -> Option<&Resend> {
        self.resend.as_deref().filter(|_| !self.decoder.schema_changes.is_empty())
    }

    /// What follows a position to say what is hidden there; empty if nothing is.
    #[inline]
    pub(crate) fn position_tag(&self) -> &str {
        self.hiding.as_ref().map_or("", |hiding| hiding.tag())
    }

    /// A table as the consumer sees it; `None` if it is left out.
    #[inline]
    pub(crate) fn shown<'t>(&'t self, table: &'t Arc<Table>) -> Option<&'t Arc<Table>> {
        self.hiding.as_ref().map_or(Some(table), |hiding| hiding.table(table))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.decoder.path
    }

    /// The header of the latest log that has one. An archive ends in a generation with no log yet.
    pub(crate) fn header(&mut self) -> Option<LogHeader> {
        self.reader.header().ok().flatten().or(self.earlier_header)
    }

    pub(crate) fn cipher(&self) -> Option<mvcc_log_crypto::Cipher> {
        self.reader_options.cipher.or(self.reader.cipher())
    }

    /// Moves to the next frame that the consumer needs; `false` at the end of the input.
    #[inline(always)]
    pub(crate) fn advance(&mut self, options: &StreamOptions) -> Result<bool, CdcError> {
        if self.resume.is_some() {
            self.check_generation()?;
        }
        let refines_rows = self.refines_rows() | options.meta_table.is_some();
        loop {
            let frame = match self.reader.next_transaction() {
                Ok(Some(frame)) => frame,
                Ok(None) => return Ok(false),
                Err(error) => {
                    self.is_at_bad_frame = true;
                    return Err(CdcError::from_read(&self.decoder.path, error));
                }
            };
            options.progress.set(frame.position().offset);
            if self.resume.is_none()
                && self.later_base.is_none()
                && !refines_rows
                && !frame.has_schema_ops()
                && Some(frame.commit_ts()) > self.position.boundary()
            {
                self.decoder.prepare(&frame)?;
                move_past(&mut self.position, &mut self.before_notices, &frame, &self.decoder);
                return Ok(true);
            }
            if self.take_or_skip(options)? {
                return Ok(true);
            }
            if self.resume.is_none() && options.ends_at(&self.position) {
                return Ok(false);
            }
        }
    }

    /// Skips the next frames that fit the current plans, and gives `visit` only their headers.
    #[inline(always)]
    pub(crate) fn skim(&mut self, mut visit: impl FnMut(&Frame)) {
        if self.later_base.is_some() {
            return;
        }
        let (decoder, boundary, mut highest) =
            (&self.decoder, self.position.boundary(), self.position.commit_ts());
        self.reader.skip_while(|frame, tables| {
            let is_alike = Some(frame.header.commit_ts) > boundary && decoder.is_ready_for(tables);
            if is_alike {
                highest = highest.max(frame.header.commit_ts);
                visit(frame);
            }
            is_alike
        });
        if let Some(end) = self.reader.position() {
            self.position.advance(end, highest);
        }
    }

    /// Whether this log has a frame before the position.
    pub(crate) fn is_past_a_frame(&self) -> bool {
        self.position.log().is_some_and(|at| at != LogPosition::start(at.salt))
    }

    /// The position before a frame that has notices.
    pub(crate) fn previous(&self) -> Position {
        self.before_notices.unwrap_or(self.position)
    }

    /// Handles a frame that the fast path cannot. Returns `false` if the consumer has it already, or the database file
    /// does.
    #[inline(never)]
    fn take_or_skip(&mut self, options: &StreamOptions) -> Result<bool, CdcError> {
        let Some(frame) = self.reader.current() else { return Ok(false) };
        let (commit_ts, end) = (frame.commit_ts(), frame.position());
        if let Some(base) = self.later_base.take_if(|base| commit_ts > base.boundary) {
            self.rebase(base, options)?;
        }
        let is_checkpointed = Some(commit_ts) <= self.position.boundary();
        let is_new = self.resume.is_none() && !is_checkpointed;
        let taking = match (is_new, self.is_folding) {
            (false, _) => Taking::Passed,
            (true, true) => Taking::Folded,
            (true, false) => Taking::Delivered,
        };
        let is_delivered = taking == Taking::Delivered;
        if let Some(frame) = self.reader.current().filter(|_| is_checkpointed) {
            let Decoder { doubt, path, .. } = &mut self.decoder;
            doubt.note_checkpointed(&frame).map_err(CdcError::reading(path))?;
        } else if let Some(frame) = self.reader.current() {
            let decoder = &mut self.decoder;
            let old_rows = self.old_rows.as_mut().and_then(|old_rows| {
                old_rows.needs_frame(end, &decoder.catalog, is_delivered).then_some(old_rows)
            });
            if is_new {
                self.hiding.iter_mut().try_for_each(|hiding| hiding.approach(decoder))?;
                decoder.prepare(&frame)?
            } else {
                decoder.pass(&frame)?
            }
            old_rows.map_or(Ok(()), |old_rows| old_rows.take(&frame, decoder, taking))?;
            if let Some(hiding) = &mut self.hiding {
                hiding.follow(&frame, (decoder, self.position), is_delivered)?;
                hiding.give_notices(&mut decoder.catalog.notices);
            }
            if frame.has_schema_ops() {
                let mut after = self.position;
                after.advance(end, commit_ts);
                if self.source.is_some() {
                    // The rows of such a column are sent again, so there is nothing to warn of.
                    let notices = &mut decoder.catalog.notices;
                    notices.retain(|it| !matches!(it, Notice::TypeChangedInPlace { .. }));
                }
                self.resend = match self.source.as_ref().filter(|_| is_delivered) {
                    Some(source) => Resend::of(source, decoder, after, options)?.map(Box::new),
                    None => None,
                };
            }
            move_past(&mut self.position, &mut self.before_notices, &frame, &self.decoder);
        }
        if !is_new {
            self.pass_over(commit_ts, end)?;
        } else if let Some(name) = options.meta_table.as_ref().filter(|_| is_delivered) {
            self.meta = crate::meta::of_frame(self, name, options)?;
        }
        Ok(is_new)
    }

    /// Accounts for a frame that the consumer does not get, and notices when its position is reached or missed.
    #[cold]
    fn pass_over(&mut self, commit_ts: CommitTs, end: LogPosition) -> Result<(), CdcError> {
        match self.resume.and_then(|resume| resume.log()) {
            Some(wanted) if end == wanted => self.resume = None,
            Some(wanted) if end.offset < wanted.offset => {}
            Some(_) => return Err(self.not_reached()),
            None if Some(commit_ts) <= self.covered => self.skipped += 1,
            None => {
                let cause = format!(
                    "a checkpoint has taken commit {commit_ts} into the database file, with the schema that names its rows"
                );
                return Err(CdcError::gap(self.path(), cause));
            }
        }
        Ok(())
    }

    /// Checks that the log has the salt of the consumer's position. A pipe shows its salt only once it is read.
    fn check_generation(&mut self) -> Result<(), CdcError> {
        let header = self.reader.header().map_err(CdcError::reading(&self.decoder.path))?;
        let (Some(header), Some(wanted)) = (header, self.resume.and_then(|resume| resume.log()))
        else {
            return Ok(());
        };
        if header.salt != wanted.salt {
            let cause = "the position is in another generation of the log, or in another log";
            return Err(CdcError::gap(self.path(), cause));
        }
        if self.reader.position() == Some(wanted) {
            self.resume = None;
        }
        Ok(())
    }

    /// The error for a log that ends before the consumer's position, or does not pass through it.
    pub(crate) fn not_reached(&self) -> CdcError {
        let offset = self.resume.and_then(|resume| resume.log()).map_or(0, |log| log.offset);
        if self.reader.position().is_none() && self.position.boundary().is_none() {
            return CdcError::gap(
                self.path(),
                "the log is empty, so a checkpoint has cut the position away",
            );
        }
        CdcError::diverged(
            self.path(),
            format!("the frame that ended at offset {offset} was overwritten or taken back"),
        )
    }

    /// Goes on in the same log with the ids that a checkpoint assigned.
    pub(crate) fn rebase(&mut self, base: Base, options: &StreamOptions) -> Result<(), CdcError> {
        let mut decoder = Decoder::new(
            self.path(),
            Some(base.schema.clone()),
            BaseTypes::Known(base.types.clone()),
            Some(&self.decoder),
            options,
        )?;
        if !self.decoder.catalog.objects.defines_same_objects(&base.schema) {
            return Err(CdcError::gap(
                self.path(),
                "after a checkpoint the database's schema is not the one that the log led to",
            ));
        }

        if base.is_in_wal {
            decoder.doubt = self.decoder.doubt.after_checkpoint(&self.decoder.catalog);
        }
        (self.decoder, self.later_base) = (decoder, None);
        self.position.rebase(base.boundary);
        self.covered = Some(base.boundary);
        self.old_rows.iter_mut().for_each(|old_rows| old_rows.expect_new_ids());
        self.hiding.as_mut().map_or(Ok(()), |hiding| hiding.enter(&self.decoder))
    }

    /// Goes on in a log that was cut, with nothing missed.
    pub(crate) fn restart(
        &mut self,
        input: Input<'static>,
        base: Base,
        options: &StreamOptions,
    ) -> Result<(), CdcError> {
        if self.resume.is_some() {
            return Err(self.not_reached());
        }
        let boundary = base.boundary;
        self.rebase(Base { is_in_wal: false, ..base }, options)?;
        self.position = Position::at_base(boundary, None);
        self.reader = new_reader(input, &self.reader_options, options);
        Ok(())
    }

    /// The notices that are due at the end of the input. `is_final` means that no more input will come.
    pub(crate) fn report(&mut self, is_final: bool) -> Vec<Notice> {
        let mut notices = Vec::from_iter(self.decoder.take_unnamed());
        if is_final && self.skipped > 0 {
            notices.push(Notice::AlreadyCheckpointed { frames: std::mem::take(&mut self.skipped) });
        }
        if let (true, Some(LogEnd::Torn { offset, len, .. })) = (is_final, self.reader.end()) {
            notices.push(Notice::TornTail { offset, len });
        }
        notices
    }
}

fn new_reader(
    input: Input<'static>,
    reader_options: &ReaderOptions,
    options: &StreamOptions,
) -> Reader<'static> {
    let reader = Reader::new(input, reader_options.clone());

    if !options.verify_inline && *HAS_SPARE_CORE { reader.verifying_ahead() } else { reader }
}

/// Moves `position` past a frame, and keeps the one `before` it if the frame has notices.
#[inline(always)]
fn move_past(
    position: &mut Position,
    before: &mut Option<Position>,
    frame: &mvcc_log_reader::Transaction<'_>,
    decoder: &Decoder,
) {
    if !decoder.catalog.notices.is_empty() {
        *before = Some(*position);
    }
    position.advance(frame.position(), frame.commit_ts());
}
