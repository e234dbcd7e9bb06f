//! What has to be known of a source before a stream that hides anything gives its first event.

use std::sync::Arc;

use mvcc_log_history::{History, Snapshot};

use super::foresight::Foresight;
use super::lineage::{Foreseen, Lineage};
use super::rules::Rules;
use super::tracker::Tracker;
use super::{Memory, refused};
use crate::decoder::Decoder;
use crate::{CdcError, ChangeStream, Position, SourceKind, StreamOptions};

/// The most times that a source is read ahead. It is read again whenever a reading finds more to hide.
const MAX_READINGS: u32 = 4;

/// Where a stream begins, or begins again.
#[derive(Clone, Copy)]
pub(crate) struct Outset<'a> {
    pub(crate) decoder: &'a Decoder,
    /// The position before the generation's first frame.
    pub(crate) start: Position,
    pub(crate) snapshot: Option<&'a Snapshot>,
}

impl Outset<'_> {
    /// A tracker that is ready for the first frame, and what it has learnt of those ahead.
    pub(super) fn prepare(
        &self,
        (history, options): (&History, &StreamOptions),
        rules: &Arc<Rules>,
        memory: &Option<Arc<Memory>>,
        ahead: impl Fn() -> Option<Result<ChangeStream, CdcError>>,
    ) -> Result<(Tracker, Foresight), CdcError> {
        // From a snapshot the consumer gets earlier commits again, and with them copies that are gone by its position.
        let trusts_memory = self.snapshot.is_none() || options.columns.is_for_comparison();
        let (mut foreseen, mut readings) = (None, 1..);
        // Read again while more is found: what turns out to be hidden under an earlier name may have had copies then.
        loop {
            let mut tracker =
                self.tracker(history, rules.clone(), memory.clone(), trusts_memory, foreseen)?;
            let foresight = Foresight::gather(tracker.clone(), ahead())?;
            let (found, has_more) = foresight.trace_back(rules);
            // The first reading learns of a target's marks only at its position.
            let reading = readings.next();
            let was_unaware = reading == Some(1) && !trusts_memory && memory.is_some();
            if !(has_more || was_unaware) || reading == Some(MAX_READINGS) {
                tracker.foresee(found, foresight.frames);
                return Ok((tracker, foresight));
            }
            foreseen = Some(found);
        }
    }

    /// A tracker that has seen the schema and the pages here, and no frame.
    fn tracker(
        &self,
        history: &History,
        rules: Arc<Rules>,
        memory: Option<Arc<Memory>>,
        trusts_memory: bool,
        foreseen: Option<Foreseen>,
    ) -> Result<Tracker, CdcError> {
        let (Self { decoder, start, snapshot }, source) = (*self, &history.source);
        let mut lineage =
            Lineage::new(rules, decoder.catalog.objects.iter(), decoder.catalog.is_complete);
        let compares =
            !trusts_memory || memory.as_ref().is_none_or(|memory| !memory.has_compared());
        let is_rereading = foreseen.is_some();
        lineage.foresee(foreseen.unwrap_or_default());
        let mut tracker = Tracker::new(lineage, memory.clone(), history, start);
        (tracker.trusts_memory, tracker.is_rereading) = (!compares, is_rereading);
        tracker.settle();
        if let Some(memory) =
            memory.as_ref().filter(|memory| Some(memory.commit_ts) <= start.boundary())
        {
            if snapshot.is_some() && Some(memory.commit_ts) < start.boundary() {
                memory.mark(&mut tracker.lineage);
                memory
                    .check_gap(&tracker.lineage)
                    .map_err(|cause| refused(source.path(), cause))?;
            }
            tracker.recall();
        }
        tracker.lineage.spread();
        let can_wait = source.kind() == SourceKind::Archive
            && memory.is_some_and(|memory| memory.knows_unfilled());
        if compares || snapshot.is_some() || !can_wait {
            tracker.sample_base(snapshot.filter(|snapshot| snapshot.is_whole), compares)?;
        }
        Ok(tracker)
    }
}
