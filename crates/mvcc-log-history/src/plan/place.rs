//! A reader's place in an archive that may still grow.

use std::path::Path;

use mvcc_log_format::Position as LogPosition;

use crate::HistoryError;
use crate::archive::{Archive, Archived, damaged};

/// How much of an archived generation a reader has been given.
pub(super) struct Place {
    pub(super) archive: Archive,
    pub(super) sequence: u64,
    pub(super) end: Option<LogPosition>,
}

impl Place {
    pub(super) fn of(archive: &Archive, generation: &Archived) -> Self {
        Self { archive: archive.clone(), sequence: generation.sequence(), end: generation.end }
    }

    /// Whether the generation will get no more frames. A reader that ended at `reached` must have had all so far.
    pub(super) fn is_exhausted(
        &mut self,
        path: &Path,
        reached: Option<LogPosition>,
        is_torn: bool,
    ) -> Result<bool, HistoryError> {
        let index = self.archive.index()?;
        let Some(now) = index.get(self.sequence) else { return Ok(false) };
        // The log grows under the reader when the archive is looked at again.
        let has_grown = |reached: LogPosition, end: LogPosition| {
            reached.offset > end.offset && Some(reached.offset) <= now.end.map(|end| end.offset)
        };
        if reached.zip(self.end).is_some_and(|(reached, end)| has_grown(reached, end)) {
            self.end = reached;
        }
        let is_at_known_end = self.end.map(|end| end.offset) == now.end.map(|end| end.offset);
        if is_at_known_end {
            self.end = now.end;
        }
        if self.end.is_some() && (reached != self.end || (is_torn && is_at_known_end)) {
            return Err(damaged(path, "it does not end where its manifest says"));
        }
        Ok(is_at_known_end
            && (now.manifest.seal.is_some() || !index.split_at(self.sequence + 1).1.is_empty()))
    }
}
