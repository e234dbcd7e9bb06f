//! Sets a recorder up at the end of an archive.

use std::sync::Arc;

use mvcc_log_crypto::Key;
use mvcc_log_history::archive::{Archive, Index, Label, Time};
use mvcc_log_history::schema::Schema;
use mvcc_log_history::{ErrorKind, HistoryError, Opening};
use mvcc_log_reader::ReaderOptions;
use mvcc_log_store::Store;

use super::{BasePolicy, FrameBuffer, Pages, Recorder, Segments, Tip};
use crate::ArchiveError;
use crate::clock::Clock;
use crate::staging::Staging;

/// Where and how a recorder stores.
pub(crate) struct Setup {
    pub(crate) out: Arc<dyn Store>,
    /// Set when `out` is the staging folder of a remote store.
    pub(crate) staging: Option<Arc<Staging>>,
    pub(crate) key: Option<Key>,
    pub(crate) policy: BasePolicy,
    pub(crate) clock: Clock,
}

impl Recorder {
    /// A recorder for a new archive.
    pub(crate) fn new(setup: &Setup) -> Self {
        Self::storing_in(Segments::after(None, (0, 0), setup), setup)
    }

    fn storing_in(segments: Segments, setup: &Setup) -> Self {
        let mut reading = ReaderOptions::new();
        // No frame that the engine committed is too large to archive.
        (reading.key, reading.limits.metadata, reading.limits.op) =
            (setup.key.clone(), u32::MAX.into(), u64::MAX);
        Self {
            segments,
            frames: FrameBuffer::default(),
            pages: Pages::default(),
            policy: setup.policy,
            reading,
            tip: None,
            lost_tip: None,
            last_sequence: 0,
            lineage: None,
            fork: None,
            led_to: None,
            file: None,
            wal: None,
            has_stale_schema: false,
            clock: setup.clock.clone(),
            latest: Time(0),
            unwatched_since: Some(Time(0)),
        }
    }

    /// Goes on from what `archive` had when it was last looked at. If damage keeps the newest state from being restored,
    /// that comes back too, and the next generation opens a base.
    pub(crate) fn resume(
        archive: &Archive,
        setup: &Setup,
    ) -> Result<(Self, Option<HistoryError>), ArchiveError> {
        let index = archive.index()?;
        let end = (index.last_segment, index.last_label().map_or(0, |last| last.writer));
        let mut recorder = Self::storing_in(Segments::after(index.id(), end, setup), setup);
        let head = index.head();
        let lineages = index.lineage.into_iter().chain(head.and_then(|head| head.lineage));
        recorder.lineage = lineages.rev().max_by_key(|it| it.timeline);
        // A prune may have taken the record that names the file.
        recorder.file = index.file.or(head.and_then(|head| head.file));
        recorder.last_sequence = index.last_sequence.max(head.map_or(0, |head| head.sequence));
        let damage = match index.damage_to_newest() {
            Some(damage) => archive.explain(damage),
            None => match recorder.take_up_archive(archive, &index) {
                Err(ArchiveError::Source(damage)) if damage.kind() == ErrorKind::Corrupt => damage,
                outcome => return outcome.map(|()| (recorder, None)),
            },
        };
        recorder.lost_tip = head.map(|head| Tip::at(&head, Arc::default()));
        Ok((recorder, Some(damage)))
    }

    fn take_up_archive(&mut self, archive: &Archive, index: &Index) -> Result<(), ArchiveError> {
        let run = index.sound_run();
        let Some(newest) = run.last() else { return Ok(()) };
        let (schema, reading) = archive.schema(newest.sequence(), &self.reading)?;
        let tip = Tip::of(newest, run, schema).past_seal(archive, newest, &reading)?;
        let pages = Pages::resume(archive, index, run, self.clock.now())?;
        (self.reading, self.wal) = (reading, newest.recorded.as_ref().and_then(|it| it.wal));
        self.stand_at(tip, pages, index.confirmed_at().unwrap_or_default());
        Ok(())
    }

    /// Goes on after a segment of this machine's own, with no request to the store. `None` unless the database file is
    /// still as that segment left it.
    pub(crate) fn after(
        label: &Label,
        opening: &Opening,
        setup: &Setup,
    ) -> Result<Option<Self>, ArchiveError> {
        let (base, Some(head)) = (opening.base(), label.head) else { return Ok(None) };
        let is_unchanged = head.boundary == base.boundary.0
            && head.file.zip(opening.stamp()).is_some_and(|(then, now)| then.is_same_state(&now));
        let Some(image) = head.image.filter(|_| is_unchanged) else { return Ok(None) };
        let segments =
            Segments::after(Some(label.archive), (label.numbers.last, label.writer), setup);
        let mut recorder = Self::storing_in(segments, setup);
        (recorder.lineage, recorder.file, recorder.last_sequence) =
            (head.lineage, head.file, head.sequence);
        recorder.reading.cipher = base.cipher;
        let pages = Pages::after(&image, setup.clock.now());
        recorder.stand_at(Tip::at(&head, base.schema.clone()), pages, head.confirmed_at);
        Ok(Some(recorder))
    }

    fn stand_at(&mut self, tip: Tip, pages: Pages, confirmed_at: Time) {
        self.led_to =
            (tip.highest == tip.boundary && !tip.is_paged).then(|| Schema::of(&tip.schema));
        (self.tip, self.pages) = (Some(tip), pages);
        self.pages.set_encryption(&self.reading);
        // A time in the future came from a wrong clock, and is no bound.
        self.unwatched_since =
            Some(if confirmed_at <= self.clock.now() { confirmed_at } else { Time(0) });
    }
}
