//! The one writer of an archive. The `backup` command and the engine's own storage both drive it.

mod frames;
mod pages;
mod segments;
mod tip;

use std::sync::Arc;

use mvcc_log_crypto::{Key, Sealer};
use mvcc_log_format::{CommitTs, LogHeader, Position, Salt, TableId, Version};
use mvcc_log_history::archive::{Archive, Begin, LogStart, Record, Seen, Time};
use mvcc_log_history::schema::Schema;
use mvcc_log_history::{
    Base, ChangedPages, FileStamp, FrameRun, HistoryError, Remedy, SchemaEntry,
};
use mvcc_log_reader::{Input, ReadAt, Reader, ReaderOptions};
use mvcc_log_store::Store;
use mvcc_log_writer::{Commit, FrameEncoder};

use self::frames::FrameBuffer;
use self::pages::Pages;
pub(crate) use self::pages::{BasePolicy, PageRun};
use self::segments::Segments;
pub(crate) use self::segments::{Staging, store_once};
pub(crate) use self::tip::Tip;
use crate::ArchiveError;

/// How a generation stands to the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Link {
    Whole,
    /// See [`Begin::is_redefined`].
    Redefined,
    Broken,
}

pub(crate) struct Recorder {
    segments: Segments,
    frames: FrameBuffer,
    pages: Pages,
    policy: BasePolicy,
    reading: ReaderOptions,
    tip: Option<Tip>,
    last_sequence: u64,
    /// The schema that the generation's frames have led to; `None` while that is not known.
    led_to: Option<Schema>,
    /// The database file as it was last recorded.
    pub(crate) file: Option<FileStamp>,
    /// The latest time recorded. Times never go back, whatever the clock does.
    clock: Time,
}

impl Recorder {
    /// Goes on from what `archive` had when it was last looked at, and stores into `out`. After damage at its end, that starts with a base.
    pub(crate) fn resume(
        archive: &Archive,
        out: Arc<dyn Store>,
        key: Option<Key>,
        policy: BasePolicy,
    ) -> Result<Self, ArchiveError> {
        let index = archive.index()?;
        let mut reading = ReaderOptions::new();
        // No frame that the engine committed is too large to archive.
        (reading.key, reading.limits.metadata, reading.limits.op) =
            (key, u32::MAX.into(), u64::MAX);
        let sound_from =
            index.generations.iter().rposition(|generation| generation.damage_before.is_some());
        let run = if index.damage_at_end.is_some() {
            &[]
        } else {
            &index.generations[sound_from.unwrap_or(0)..]
        };
        let tip = match run.last() {
            Some(newest) => {
                let schema;
                (schema, reading) = archive.schema(newest.sequence(), &reading)?;
                Some(Tip::of(newest, run, schema).past_seal(archive, newest, &reading)?)
            }
            None => None,
        };
        let mut pages = Pages::resume(archive, &index, run)?;
        pages.set_encryption(&reading);
        Ok(Self {
            segments: Segments::after(&index, out)?,
            frames: FrameBuffer::default(),
            pages,
            policy,
            reading,
            led_to: tip
                .as_ref()
                .filter(|tip| tip.highest == tip.boundary)
                .map(|tip| Schema::of(&tip.schema)),
            tip,
            last_sequence: index.last_sequence,
            file: index.file,
            clock: run
                .last()
                .and_then(|newest| newest.recorded.as_ref())
                .map(|newest| newest.confirmed_at)
                .unwrap_or_default(),
        })
    }

    /// Says that what it stores into is this staging folder.
    pub(crate) fn staged_in(mut self, staging: Option<Arc<Staging>>) -> Self {
        self.segments.staging = staging;
        self
    }

    pub(crate) fn tip(&self) -> Option<&Tip> {
        self.tip.as_ref()
    }

    /// Takes up the newest generation in `log`, which has to pass through its end.
    pub(crate) fn take_up(&mut self, log: Arc<dyn ReadAt>) -> Result<(), ArchiveError> {
        let Some(tip) = self.tip.clone() else { return Ok(()) };
        if let (None, Some(end)) = (&self.led_to, tip.log_end) {
            let (mut schema, mut reader) =
                (Schema::of(&tip.schema), Reader::new(Input::file(log), self.reading.clone()));
            self.led_to = schema
                .replay(&mut reader, tip.boundary, end)
                .is_ok_and(|is_whole| is_whole)
                .then_some(schema);
        }
        if let Some(is_linked) = tip.unbegun {
            self.last_sequence = tip.sequence - 1;
            let log = LogStart::Empty(tip.log_end.map(|start| start.salt.0));
            let link = if is_linked { Link::Whole } else { Link::Broken };
            self.push_begin(tip.schema, tip.boundary, link, log)?;
            self.pages.begin(None, &mut self.segments)?;
        }
        Ok(())
    }

    /// `times` may have the ends of commits within the run, with earlier times than the run's.
    pub(crate) fn add_frames(
        &mut self,
        run: &FrameRun,
        times: &[(u64, Time)],
    ) -> Result<(), ArchiveError> {
        let within = times
            .iter()
            .copied()
            .filter(|&(end, _)| run.start.offset < end && end <= run.end.offset);
        let mut times: Vec<_> = within.collect();
        if times.last().is_none_or(|&(end, _)| end < run.end.offset) {
            times.push((run.end.offset, Time::after(run.seen_at)));
        }
        times.iter_mut().for_each(|(_, time)| *time = self.tick(*time));
        let Some(tip) = self.tip.as_mut().filter(|tip| tip.takes(run.start)) else {
            return Err(self
                .segments
                .failed(std::io::Error::other("frames came that do not follow those before")));
        };
        self.frames.add(run, &times, self.reading.cipher.is_none(), &mut self.segments)?;
        self.pages.note_logged(run.end.offset - run.start.offset);
        (tip.log_end, tip.highest, tip.has_own_frames) =
            (Some(run.end), tip.highest.max(run.highest), true);
        if let Some(schema) = &mut self.led_to {
            let mut reader = Reader::new(run.as_log(), self.reading.clone());
            if let Err(error) = reader
                .resume(run.start)
                .and_then(|()| schema.replay(&mut reader, tip.boundary, run.end))
            {
                tracing::warn!(%error, "a frame is stored that cannot be read, so a break follows it");
                self.led_to = None;
            }
        }
        Ok(())
    }

    /// Begins a generation on `base`, with these pages changed or with `None` any. It is linked to the one before only
    /// if the caller has seen all frames, and those led to this schema.
    pub(crate) fn begin(
        &mut self,
        base: &Base,
        has_all_frames: bool,
        log: LogStart,
        changes: Option<&[ChangedPages]>,
    ) -> Result<Link, ArchiveError> {
        let is_overlapping = log == LogStart::Uncut
            && self.tip.as_ref().is_some_and(|tip| tip.highest > base.boundary);
        let led_to = self.led_to.as_ref().filter(|_| has_all_frames && !is_overlapping);
        let link = match led_to.map(|schema| schema.defines_same_objects(&base.schema)) {
            Some(true) => Link::Whole,
            // Only the pages show that nothing but this checkpoint or VACUUM came between.
            Some(false) if changes.is_some() => Link::Redefined,
            _ => Link::Broken,
        };
        self.close_chunks()?;
        if std::mem::replace(&mut self.reading.cipher, base.cipher) != base.cipher {
            // The schema is stored again, under the new cipher.
            self.tip.iter_mut().for_each(|tip| tip.schema = Arc::default());
            self.pages.set_encryption(&self.reading);
        }
        self.push_begin(
            base.schema.clone(),
            base.boundary,
            link,
            if is_overlapping { LogStart::Overlapping } else { log },
        )?;
        self.pages.begin(changes, &mut self.segments)?;
        Ok(link)
    }

    fn push_begin(
        &mut self,
        schema: Arc<[SchemaEntry]>,
        boundary: CommitTs,
        link: Link,
        log: LogStart,
    ) -> Result<(), ArchiveError> {
        let (sequence, time) = (self.last_sequence + 1, self.tick(Time::now()));
        let (is_linked, mut opens_base) = (link == Link::Whole, None);
        if self.pages.opens_base(sequence, time, self.policy) {
            self.segments.cut()?;
            opens_base = Some(self.segments.next);
        }
        let is_repeated =
            opens_base.is_none() && self.tip.as_ref().is_some_and(|tip| tip.schema == schema);
        let blob = (!is_repeated).then(|| self.add_schema(&schema, boundary)).transpose()?;
        self.segments.push(Record::Begin(Begin {
            sequence,
            time,
            boundary: boundary.0,
            is_linked,
            is_redefined: link == Link::Redefined,
            log,
            opens_base,
            schema: blob,
        }))?;
        tracing::info!(
            generation = sequence,
            boundary = boundary.0,
            is_linked,
            "began a generation"
        );
        let earlier = self.tip.take();
        let (log_end, highest) = match (log, earlier) {
            (LogStart::Empty(salt), _) => (salt.map(Salt).map(Position::start), boundary),
            (_, earlier) => earlier.map_or((None, boundary), |earlier| {
                (earlier.log_end, earlier.highest.max(boundary))
            }),
        };
        self.led_to = (log != LogStart::Overlapping).then(|| Schema::of(&schema));
        self.tip = Some(Tip {
            sequence,
            boundary,
            highest,
            log_end,
            has_own_frames: log == LogStart::Overlapping,
            schema,
            unbegun: None,
            is_sealed: false,
        });
        self.last_sequence = sequence;
        Ok(())
    }

    /// Stores a schema as a log of one frame, which is encrypted if the database is.
    fn add_schema(
        &mut self,
        schema: &[SchemaEntry],
        boundary: CommitTs,
    ) -> Result<mvcc_log_history::archive::Blob, ArchiveError> {
        let path = self.segments.location().to_owned();
        let refused = ArchiveError::write(&path);
        let sealer = self.reading.cipher.map(|cipher| {
            let sealer = self.reading.key.as_ref().and_then(|key| Sealer::new(cipher, key).ok());
            sealer.ok_or_else(|| {
                ArchiveError::refused(
                    &path,
                    "the database is encrypted, and so is its archive",
                    Remedy::GiveKey,
                )
            })
        });
        let (mut commit, mut record) = (Commit::plain(boundary), Vec::new());
        for entry in schema {
            record.clear();
            commit
                .upsert_row(TableId::SCHEMA, entry.rowid, entry.encode(&mut record))
                .map_err(&refused)?;
        }
        let salt = Salt(mvcc_log_crypto::random_u64().map_err(|cause| refused(cause.into()))?);
        let mut encoder = FrameEncoder::new(sealer.transpose()?);
        let frame = encoder.encode(&commit, &NoTables, Position::start(salt)).map_err(&refused)?;
        let log = [&LogHeader::new(Version::V3, salt).encode()[..], frame.bytes].concat();
        self.segments
            .builder
            .add(&log, self.reading.cipher.is_none())
            .map_err(ArchiveError::io(&path))
    }

    /// Records that the archive had every commit at `time`, and that the generation's log is empty if `log` says so.
    pub(crate) fn note(
        &mut self,
        time: Time,
        file: Option<FileStamp>,
        log: Option<LogStart>,
    ) -> Result<(), ArchiveError> {
        let Some(tip) =
            self.tip.as_mut().filter(|tip| tip.unbegun.is_none() && self.pages.has_base())
        else {
            return Ok(());
        };
        if let Some(LogStart::Empty(salt)) = log {
            tip.log_end = salt.map(Salt).map(Position::start);
        }
        self.close_chunks()?;
        self.file = file.or(self.file);
        self.clock = self.clock.max(time);
        self.segments.push(Record::Seen(Seen { time, file, log }))
    }

    /// Whether the archive has anything of format 2 to go on from.
    pub(crate) fn has_base(&self) -> bool {
        self.pages.has_base()
    }

    /// Whether the archive has the newest generation's page image.
    pub(crate) fn is_exact(&self) -> bool {
        self.pages.is_exact()
    }

    /// The first page of the run that the archive wants next, for that image or for a base.
    pub(crate) fn wanted_pages(&self) -> Option<u32> {
        self.pages.wanted()
    }

    pub(crate) fn add_pages(&mut self, run: &PageRun) -> Result<(), ArchiveError> {
        self.pages.add_run(run, &mut self.segments)
    }

    pub(crate) fn has_page(&self, number: u32, page: &[u8]) -> bool {
        self.pages.has(number, page)
    }

    /// Whether the archive has just the pages that `read` gives; `None` if that gives up.
    pub(crate) fn has_pages(
        &self,
        read: impl FnMut(u32) -> Result<Option<PageRun>, HistoryError>,
    ) -> Result<Option<bool>, HistoryError> {
        self.pages.equals(read)
    }

    /// Frees the buffers that are empty.
    pub(crate) fn rest(&mut self) {
        self.frames.shrink();
        self.pages.shrink();
        self.segments.builder.rest();
    }

    pub(crate) fn has_unsaved(&self) -> bool {
        !self.frames.is_empty() || self.segments.has_unsaved()
    }

    /// Makes all that was added durable. It can be tried again after an error, unless [`is_overfull`](Self::is_overfull).
    pub(crate) fn save(&mut self) -> Result<(), ArchiveError> {
        self.close_chunks()?;
        self.segments.save()
    }

    /// Whether so much waits for a failing store that this has to be dropped.
    pub(crate) fn is_overfull(&self) -> bool {
        self.segments.is_overfull()
    }

    /// What is added from now on goes into another segment.
    pub(crate) fn end_segment(&mut self) -> Result<(), ArchiveError> {
        self.segments.cut()
    }

    /// The number of the last segment that was cut.
    pub(crate) fn last_segment(&self) -> u64 {
        self.segments.next - 1
    }

    fn close_chunks(&mut self) -> Result<(), ArchiveError> {
        self.frames.close(self.reading.cipher.is_none(), &mut self.segments)?;
        self.pages.close(&mut self.segments)
    }

    fn tick(&mut self, time: Time) -> Time {
        self.clock = self.clock.max(time);
        self.clock
    }
}

/// A schema frame has no rows of other tables.
struct NoTables;

impl mvcc_log_writer::SchemaContext for NoTables {
    fn table(&self, _id: TableId) -> Option<mvcc_log_writer::TableInfo<'_>> {
        None
    }
}
