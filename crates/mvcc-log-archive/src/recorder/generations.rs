//! Begins generations, and with some of them a timeline or a base.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_crypto::{Cipher, Sealer};
use mvcc_log_format::{CommitTs, LogHeader, Position, Salt, TableId, Version};
use mvcc_log_history::archive::{Begin, Blob, Fork, Lineage, LogStart, Record, Time};
use mvcc_log_history::schema::Schema;
use mvcc_log_history::wal_mode::PagedGeneration;
use mvcc_log_history::{Base, ChangedPages, FileStamp, FrameRun, Remedy, SchemaEntry};
use mvcc_log_writer::{Commit, FrameEncoder};

use super::{Recorder, Tip};
use crate::clock::between;
use crate::{ArchiveError, random};

/// How a generation stands to the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Link {
    Whole,
    /// See [`Begin::is_redefined`].
    Redefined,
    Broken,
}

impl Recorder {
    pub(crate) fn timeline(&self) -> u64 {
        self.lineage.map_or(1, |lineage| lineage.timeline)
    }

    /// Has the next generation begin a timeline. `abandoned` is the highest commit of the one that it leaves, if both
    /// are of one database.
    pub(crate) fn fork(&mut self, fork: Fork, abandoned: CommitTs) -> Result<(), ArchiveError> {
        let abandoned = self.lineage.map_or(0, |lineage| lineage.abandoned).max(abandoned.0);
        self.lineage = Some(Lineage { timeline: self.timeline() + 1, mark: new_mark(), abandoned });
        self.fork = Some(fork);
        // Nothing is known of when the commits in the new timeline's log were made.
        self.lose_sight(Time(0))
    }

    /// Has the next generation build on nothing that the archive has, since some of that is damaged.
    pub(crate) fn start_afresh(&mut self) -> Result<(), ArchiveError> {
        self.lose_sight(Time(0))?;
        (self.lost_tip, self.led_to) = (self.tip.take().or(self.lost_tip.take()), None);
        self.pages.forget();
        self.pages.set_encryption(&self.reading);
        Ok(())
    }

    /// How long until retention wants a base although no checkpoint has come. It leaves a checkpoint some time to come first.
    /// Such a base repeats the present log, so the next one waits until there has been a checkpoint.
    pub(crate) fn renewal_due_in(&self) -> Option<Duration> {
        let tip =
            self.tip.as_ref().filter(|tip| tip.has_own_frames || tip.frames_end().is_none())?;
        // Page frames are not repeated in the next generation, so their own becomes outdated too.
        let newest = tip.sequence + u64::from(tip.is_paged && tip.has_own_frames);
        let opened =
            self.pages.outdated_base(newest).filter(|_| self.led_to.is_some() || tip.is_paged)?;
        Some((self.policy.age? * 3 / 2).saturating_sub(between(opened, self.clock.now())))
    }

    /// Begins a generation that stands for the present one, and opens a base. `log` has all of the present one's frames.
    pub(crate) fn renew(&mut self, log: Option<&FrameRun>) -> Result<(), ArchiveError> {
        let Some(Tip { schema, boundary, log_end, .. }) = self.tip.clone() else { return Ok(()) };
        self.close_chunks()?;
        let start = LogStart::Empty(log_end.map(|end| end.salt.0));
        let repeats = log.map(|log| log.end.offset);
        self.push_begin(schema, false, boundary, Link::Whole, start, repeats)?;
        if let Some(log) = log {
            // The repeated frames count as unwatched, since their times are pruned with the generation before.
            let unwatched_since = self.unwatched_since.replace(Time(0));
            self.add_frames(log, &[]).and_then(|()| self.close_chunks())?;
            self.unwatched_since = unwatched_since;
        }
        self.pages.begin(Some(&[]), &mut self.segments)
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
        let led_to = self.led_to.as_ref().filter(|_| has_all_frames);
        let link = match led_to.map(|schema| schema.defines_same_objects(&base.schema)) {
            Some(true) => Link::Whole,
            // Only the pages show that nothing but this checkpoint or VACUUM came between.
            Some(false) if changes.is_some() && !is_overlapping => Link::Redefined,
            _ => Link::Broken,
        };
        self.close_chunks()?;
        self.set_cipher(base.cipher);
        let log = if is_overlapping { LogStart::Overlapping } else { log };
        self.push_begin(base.schema.clone(), false, base.boundary, link, log, None)?;
        self.pages.begin(changes, &mut self.segments)?;
        Ok(link)
    }

    /// Begins a generation of page frames. It follows the one before if that has changed just these pages.
    pub(crate) fn begin_paged(
        &mut self,
        next: &PagedGeneration,
        cipher: Option<Cipher>,
        changes: Option<ChangedPages>,
        file: Option<FileStamp>,
    ) -> Result<(), ArchiveError> {
        self.close_chunks()?;
        self.set_cipher(cipher);
        let link = if changes.is_some() { Link::Whole } else { Link::Broken };
        let log = LogStart::Empty(Some(next.end.salt.0));
        self.push_begin(Arc::default(), true, next.highest, link, log, None)?;
        self.pages.begin(changes.as_ref().map(std::slice::from_ref), &mut self.segments)?;
        self.wal = Some(next.place);
        self.note(Time(0), file, None)
    }

    pub(crate) fn cipher(&self) -> Option<Cipher> {
        self.reading.cipher
    }

    fn set_cipher(&mut self, cipher: Option<Cipher>) {
        if std::mem::replace(&mut self.reading.cipher, cipher) != cipher {
            // The schema is stored again, under the new cipher.
            self.has_stale_schema = true;
            self.pages.set_encryption(&self.reading);
        }
    }

    pub(super) fn push_begin(
        &mut self,
        schema: Arc<[SchemaEntry]>,
        is_paged: bool,
        boundary: CommitTs,
        link: Link,
        log: LogStart,
        repeats: Option<u64>,
    ) -> Result<(), ArchiveError> {
        let (sequence, time) = (self.last_sequence + 1, self.tick(self.clock.now()));
        let (is_linked, mut opens_base) = (link == Link::Whole, None);
        if self.pages.opens_base(sequence, time, self.policy) {
            self.segments.cut(None)?;
            opens_base = Some(self.segments.next);
        }
        let is_repeated = !std::mem::take(&mut self.has_stale_schema)
            && opens_base.is_none()
            && self.tip.as_ref().is_some_and(|tip| tip.schema == schema);
        let blob = (!is_repeated).then(|| self.add_schema(&schema, boundary)).transpose()?;
        let has_same_start =
            is_linked && self.tip.as_ref().is_some_and(|tip| tip.boundary == boundary);
        let mark = self.lineage.filter(|_| has_same_start).map_or_else(new_mark, |it| it.mark);
        let abandoned = self.lineage.map_or(0, |lineage| lineage.abandoned);
        self.lineage = Some(Lineage { timeline: self.timeline(), mark, abandoned });
        self.segments.push(Record::Begin(Begin {
            sequence,
            time,
            boundary: boundary.0,
            is_linked,
            is_redefined: link == Link::Redefined,
            log,
            opens_base,
            schema: blob,
            lineage: self.lineage,
            fork: self.fork.take(),
            is_unwatched: self.unwatched_since.is_some(),
            is_fresh: self.tip.is_none() && sequence > 1,
            repeats,
            is_paged,
        }))?;
        tracing::info!(
            generation = sequence,
            boundary = boundary.0,
            is_linked,
            "began a generation"
        );
        let (log_end, highest) = match (log, &self.tip) {
            (LogStart::Empty(salt), _) => (salt.map(Salt).map(Position::start), boundary),
            (_, Some(earlier)) => (earlier.log_end, earlier.highest.max(boundary)),
            (_, None) => (None, boundary),
        };
        self.wal.take_if(|_| !is_paged);
        self.led_to =
            (!is_paged && (is_linked || log != LogStart::Overlapping)).then(|| Schema::of(&schema));
        self.tip = Some(Tip {
            sequence,
            boundary,
            highest,
            log_end,
            has_own_frames: log == LogStart::Overlapping,
            schema,
            unbegun: None,
            is_sealed: false,
            is_paged,
        });
        (self.last_sequence, self.lost_tip) = (sequence, None);
        Ok(())
    }

    /// Stores a schema as a log of one frame, which is encrypted if the database is.
    fn add_schema(
        &mut self,
        schema: &[SchemaEntry],
        boundary: CommitTs,
    ) -> Result<Blob, ArchiveError> {
        let path = self.segments.location().to_owned();
        let refused = ArchiveError::write(&path);
        let sealer = self.reading.cipher.map(|cipher| {
            let sealer = self.reading.key.as_ref().and_then(|key| Sealer::new(cipher, key).ok());
            let reason = "the database is encrypted, and so is its archive";
            sealer.ok_or_else(|| ArchiveError::refused(&path, reason, Remedy::GiveKey))
        });
        let (mut commit, mut record) = (Commit::plain(boundary), Vec::new());
        for entry in schema {
            record.clear();
            let row = entry.encode(&mut record);
            commit.upsert_row(TableId::SCHEMA, entry.rowid, row).map_err(&refused)?;
        }
        let salt = Salt(mvcc_log_crypto::random_u64().map_err(|cause| refused(cause.into()))?);
        let mut encoder = FrameEncoder::new(sealer.transpose()?);
        let frame = encoder.encode(&commit, &NoTables, Position::start(salt)).map_err(&refused)?;
        let log = [&LogHeader::new(Version::V3, salt).encode()[..], frame.bytes].concat();
        self.segments.add_blob(&log, self.reading.cipher.is_none())
    }
}

fn new_mark() -> NonZeroU32 {
    NonZeroU32::new(random() as u32).unwrap_or(NonZeroU32::MIN)
}

/// A schema frame has no rows of other tables.
struct NoTables;

impl mvcc_log_writer::SchemaContext for NoTables {
    fn table(&self, _id: TableId) -> Option<mvcc_log_writer::TableInfo<'_>> {
        None
    }
}
