//! Brings a snapshot from the last checkpoint to the present, so that no row that was erased since is in it.

use std::collections::HashMap;
use std::time::Duration;

use mvcc_log_history::{TableChoice, Turn};

use super::start::plan_snapshot;
use super::{ChangeStream, Queued, WAIT};
use crate::snapshot::{Overlay, Snapshot};
use crate::{CdcError, ErrorKind, Position, SchemaObject, Start};

/// A snapshot whose frames are still being read.
pub(super) struct Folding {
    pub(super) snapshot: Snapshot,
    /// The tables in its pages, by name.
    pub(super) tables: HashMap<String, SchemaObject>,
    /// Where it is to end, if that is before the present.
    pub(super) goal: Option<Position>,
}

impl ChangeStream {
    /// Takes one more step towards the present, and queues the snapshot once that is reached.
    pub(super) fn fold(&mut self) -> Result<(), CdcError> {
        match self.read_towards_present() {
            // The engine's own recovery ends there too, so what came before is the present.
            Err(damage) if damage.kind() == ErrorKind::Corrupt && self.cursor.is_at_bad_frame => {
                self.give_folded()?;
                if self.folding.is_none() {
                    self.queue.push_back(Queued::Failure(damage));
                }
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn read_towards_present(&mut self) -> Result<(), CdcError> {
        while !self.is_folded() && self.cursor.advance(&self.options)? {
            let (Some(folding), Some(frame)) = (&mut self.folding, self.cursor.reader.current())
            else {
                break;
            };
            if let Some(header) = frame.database_header() {
                folding.snapshot.header = header.as_bytes().to_vec();
            }
            if self.options.stopped() {
                return Ok(());
            }
        }
        if self.is_folded() {
            return self.give_folded();
        }
        let is_archive = self.cursor.feed.is_archive();
        match self.next_turn(if is_archive { Duration::ZERO } else { WAIT })? {
            // A follower of the live log says when it has caught up, and may be idle before that.
            Turn::Idle if !is_archive && !self.has_caught_up => Ok(()),
            turn @ (Turn::CaughtUp | Turn::Idle | Turn::End) if self.cursor.resume.is_none() => {
                self.has_caught_up |= matches!(turn, Turn::CaughtUp);
                self.give_folded()
            }
            turn => self.take_turn(turn),
        }
    }

    /// Whether the snapshot has reached its goal, or the stream's `until`.
    fn is_folded(&self) -> bool {
        let goal = self.folding.as_ref().and_then(|folding| folding.goal);
        let is_at = |goal: Position| self.cursor.position.stands_at(&goal, false);
        self.is_at_until() || (self.cursor.resume.is_none() && goal.is_some_and(is_at))
    }

    /// Queues the snapshot with the frames so far, or starts it again if its pages lack a table.
    fn give_folded(&mut self) -> Result<(), CdcError> {
        let (cursor, Some(folding)) = (&mut self.cursor, &mut self.folding) else { return Ok(()) };
        let Some(mut rows) = cursor.old_rows.take() else { return Ok(()) };
        rows.renumber_if_stale(&cursor.decoder.catalog);
        rows.shrink_if_spilled()?;
        rows.keeps_deletes = self.options.keeps_state;
        let overlay = Overlay::new(rows, std::mem::take(&mut folding.tables));
        cursor.decoder.prepare_snapshot();
        let chosen =
            self.history.options.tables.as_ref().filter(|_| !folding.snapshot.stored.is_whole);
        let tables = cursor.decoder.schema_changes.iter().filter_map(|it| it.object().table());
        let mut origins = tables.filter_map(|table| overlay.origin_of(table));
        if chosen.is_some_and(|TableChoice(has)| origins.any(|origin| !has(origin.name()))) {
            tracing::info!("a table was renamed into the filter, so all pages are needed");
            let (mut unchosen, goal) = (self.history.clone(), folding.goal);
            unchosen.options.tables = None;
            self.snapshot_goal = goal;
            return self.start_over(plan_snapshot(&unchosen, goal, Start::LatestSnapshot)?);
        }
        let Some(Folding { mut snapshot, .. }) = self.folding.take() else { return Ok(()) };
        (snapshot.overlay, cursor.is_folding) = (Some(overlay), false);
        if let Some(hiding) = &mut cursor.hiding {
            hiding.approach(&cursor.decoder)?;
            hiding.enter(&cursor.decoder)?;
            hiding.give_notices(&mut cursor.decoder.catalog.notices);
        }
        self.snapshot = Some(snapshot);
        self.tell_pending();
        self.give(Queued::Snapshot);
        Ok(())
    }
}
