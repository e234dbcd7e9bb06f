//! The one writer of an archive. The `backup` command and the engine's own storage both drive it.

mod frames;
mod generations;
mod pages;
mod resume;
mod segments;
mod tip;

use std::sync::Arc;

use mvcc_log_format::{Position, Salt};
use mvcc_log_history::archive::{Fork, Head, Lineage, LogStart, Record, Seen, Time};
use mvcc_log_history::schema::Schema;
use mvcc_log_history::wal_mode::{PageRun, WalPlace};
use mvcc_log_history::{FileStamp, FrameRun};
use mvcc_log_reader::{Input, ReadAt, Reader, ReaderOptions};

use self::frames::FrameBuffer;
pub(crate) use self::generations::Link;
use self::pages::Pages;
pub(crate) use self::pages::{BasePolicy, pages_match};
pub(crate) use self::resume::Setup;
use self::segments::Segments;
pub(crate) use self::segments::store_once;
pub(crate) use self::tip::Tip;
use crate::ArchiveError;
use crate::clock::Clock;
use crate::lease::end_token;

pub(crate) struct Recorder {
    segments: Segments,
    frames: FrameBuffer,
    pub(crate) pages: Pages,
    policy: BasePolicy,
    reading: ReaderOptions,
    tip: Option<Tip>,
    /// Where the archive ended, if damage keeps a writer from building on that.
    lost_tip: Option<Tip>,
    last_sequence: u64,
    lineage: Option<Lineage>,
    /// Set if the next generation begins a timeline.
    fork: Option<Fork>,
    /// The schema that the generation's frames have led to; `None` while that is not known.
    led_to: Option<Schema>,
    has_stale_schema: bool,
    /// The database file as it was last recorded.
    pub(crate) file: Option<FileStamp>,
    /// In WAL mode, where the last state is in the WAL.
    pub(crate) wal: Option<WalPlace>,
    clock: Clock,
    /// The latest time that was recorded by this clock. Times do not go back until the next [`watch`](Self::watch).
    latest: Time,
    /// Set while what is added came about with nothing watching, after this time.
    unwatched_since: Option<Time>,
}

impl Recorder {
    pub(crate) fn tip(&self) -> Option<&Tip> {
        self.tip.as_ref()
    }

    /// Where the archive ends, even if damage keeps a writer from building on that.
    pub(crate) fn last_known_tip(&self) -> Option<&Tip> {
        self.tip().or(self.lost_tip.as_ref())
    }

    /// Takes up the newest generation in `log`, which has to pass through its end.
    pub(crate) fn take_up(&mut self, log: Arc<dyn ReadAt>) -> Result<(), ArchiveError> {
        let Some(tip) = self.tip.clone() else { return Ok(()) };
        if let (None, Some(end)) = (&self.led_to, tip.log_end) {
            let mut schema = Schema::of(&tip.schema);
            let mut reader = Reader::new(Input::file(log), self.reading.clone());
            let is_whole = schema.replay(&mut reader, tip.boundary, end).unwrap_or(false);
            self.led_to = is_whole.then_some(schema);
        }
        if let Some(is_linked) = tip.unbegun {
            self.last_sequence = tip.sequence - 1;
            let log = LogStart::Empty(tip.log_end.map(|start| start.salt.0));
            let link = if is_linked { Link::Whole } else { Link::Broken };
            self.push_begin(tip.schema, false, tip.boundary, link, log, None)?;
            self.pages.begin(None, &mut self.segments)?;
        }
        Ok(())
    }

    pub(crate) fn is_watching(&self) -> bool {
        self.unwatched_since.is_none()
    }

    /// Says that all commits up to `time` were added, and that later ones are seen as they are made.
    pub(crate) fn watch(&mut self, time: Time) -> Result<(), ArchiveError> {
        self.close_chunks()?;
        (self.unwatched_since, self.latest) = (None, time);
        if self.is_begun() { self.segments.push(Record::Watch(time)) } else { Ok(()) }
    }

    /// Says that what is added before the next [`watch`](Self::watch) came about unseen after `since`, which is 0 if
    /// nothing is known.
    pub(crate) fn lose_sight(&mut self, since: Time) -> Result<(), ArchiveError> {
        self.close_chunks()?;
        self.unwatched_since = self.unwatched_since.into_iter().chain([since]).min();
        self.latest = Time(0);
        Ok(())
    }

    /// `times` may have the ends of commits within the run, with earlier times than the run's.
    pub(crate) fn add_frames(
        &mut self,
        run: &FrameRun,
        times: &[(u64, Time)],
    ) -> Result<(), ArchiveError> {
        let is_within = |&(end, _): &(u64, Time)| run.start.offset < end && end <= run.end.offset;
        let mut times: Vec<_> = times.iter().copied().filter(is_within).collect();
        if times.last().is_none_or(|&(end, _)| end < run.end.offset) {
            times.push((run.end.offset, self.clock.shifted(Time::after(run.seen_at))));
        }
        times.iter_mut().for_each(|(_, time)| *time = self.tick(*time));
        let Some(tip) = self.tip.as_mut().filter(|tip| tip.takes(run.start)) else {
            let cause = std::io::Error::other("frames came that do not follow those before");
            return Err(self.segments.failed(cause));
        };
        (self.frames.unwatched_since, self.wal) = (self.unwatched_since, run.wal);
        self.frames.add(run, &times, self.reading.cipher.is_none(), &mut self.segments)?;
        // Page frames are much longer than the rows that they change, and quick to restore.
        self.pages
            .note_logged((run.end.offset - run.start.offset) / if tip.is_paged { 8 } else { 1 });
        (tip.log_end, tip.highest, tip.has_own_frames) =
            (Some(run.end), tip.highest.max(run.highest), true);
        if let Some(schema) = &mut self.led_to {
            let mut reader = Reader::new(run.as_log(), self.reading.clone());
            let resumed = reader.resume(run.start);
            let replayed = resumed.and_then(|()| schema.replay(&mut reader, tip.boundary, run.end));
            if let Err(error) = replayed {
                tracing::warn!(%error, "a frame is stored that cannot be read, so a break follows it");
                self.led_to = None;
            }
        }
        Ok(())
    }

    /// Records that the archive had every commit at `time`, and that the generation's log is empty if `log` says so.
    pub(crate) fn note(
        &mut self,
        time: Time,
        file: Option<FileStamp>,
        log: Option<LogStart>,
    ) -> Result<(), ArchiveError> {
        if !self.is_begun() {
            return Ok(());
        }
        if let (Some(tip), Some(LogStart::Empty(salt))) = (&mut self.tip, log) {
            tip.log_end = salt.map(Salt).map(Position::start);
        }
        self.close_chunks()?;
        self.file = file.or(self.file);
        let time = if self.is_watching() && time > Time(0) { self.tick(time) } else { Time(0) };
        self.segments.push(Record::Seen(Seen { time, file, log, wal: self.wal }))
    }

    /// Whether the newest generation is in segments.
    fn is_begun(&self) -> bool {
        self.tip.as_ref().is_some_and(|tip| tip.unbegun.is_none()) && self.pages.has_base()
    }

    /// The position after the last commit.
    pub(crate) fn position(&self) -> Option<mvcc_log_history::Position> {
        let (tip, mark) = (self.tip.as_ref()?, self.lineage.map(|lineage| lineage.mark));
        let mut position = mvcc_log_history::Position::at_base(tip.boundary, None).marked(mark);
        if let Some(end) = tip.log_end.filter(|_| tip.highest > tip.boundary) {
            position.advance(end, tip.highest);
        }
        Some(position)
    }

    fn head(&self) -> Option<Head> {
        let tip = self.tip.as_ref().filter(|_| self.is_begun())?;
        Some(Head {
            sequence: tip.sequence,
            boundary: tip.boundary.0,
            highest: tip.highest.0,
            log_end: tip.log_end.map(|end| (end.salt.0, end.offset, end.checksum)),
            has_own_frames: tip.has_own_frames,
            lineage: self.lineage,
            file: self.file,
            image: self.pages.image(),
            confirmed_at: self.unwatched_since.unwrap_or(self.latest),
        })
    }

    /// Stands for the present pages while their structure has yet to be checked.
    pub(crate) fn unchecked_pass(&self) -> Option<u64> {
        self.pages.image().filter(|image| !image.is_checked).map(|_| self.pages.passes)
    }

    /// Records that the structure of the present pages is sound.
    pub(crate) fn note_checked(&mut self) -> Result<(), ArchiveError> {
        self.pages.note_checked(&mut self.segments)
    }

    /// See [`end_token`].
    pub(crate) fn end_token(&self) -> u64 {
        end_token(self.segments.writer, self.last_segment())
    }

    pub(crate) fn add_pages(&mut self, run: &PageRun) -> Result<(), ArchiveError> {
        self.pages.add_run(run, &mut self.segments)
    }

    /// Frees the buffers that are empty.
    pub(crate) fn rest(&mut self) {
        self.frames.shrink();
        self.pages.shrink();
    }

    pub(crate) fn has_unsaved(&self) -> bool {
        !self.frames.is_empty() || self.segments.has_unsaved()
    }

    /// Makes all that was added durable. It can be tried again after an error, unless [`is_overfull`](Self::is_overfull).
    pub(crate) fn save(&mut self) -> Result<(), ArchiveError> {
        self.close_chunks()?;
        self.segments.save(self.head())
    }

    /// Whether so much waits for a failing store that this has to be dropped.
    pub(crate) fn is_overfull(&self) -> bool {
        self.segments.is_overfull()
    }

    /// What is added from now on goes into another segment.
    pub(crate) fn end_segment(&mut self) -> Result<(), ArchiveError> {
        self.segments.cut(None)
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
        self.latest = self.latest.max(time);
        self.latest
    }
}
