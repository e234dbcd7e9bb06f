//! Finds where a live database stands to its archive, and starts following it from there.

use std::path::Path;

use mvcc_log_format::ObjectKind;
use mvcc_log_history::archive::{Index, LogStart, Time};
use mvcc_log_history::{ErrorKind, HistoryError, Opening, Remedy, SchemaEntry, Tail};

use crate::ArchiveError;
use crate::recorder::{Link, PageRun, Recorder, Tip};

pub(super) enum Attached {
    /// With nothing missed, or as the archive's first generation.
    Seamlessly(Tail),
    AfterBreak(Tail),
    /// A checkpoint came in between, so it takes another look.
    Disturbed,
}

impl Attached {
    fn after(link: Link, tail: Tail) -> Self {
        if link == Link::Whole { Self::Seamlessly(tail) } else { Self::AfterBreak(tail) }
    }
}

pub(super) struct Attachment<'a> {
    pub(super) database: &'a Path,
    pub(super) archive: &'a Path,
    /// The archive as it was when the backup started.
    pub(super) index: &'a Index,
    /// A tail has just met a gap.
    pub(super) is_after_gap: bool,
    pub(super) adopts: bool,
}

impl Attachment<'_> {
    pub(super) fn attach(
        &self,
        mut opening: Opening,
        recorder: &mut Recorder,
    ) -> Result<Attached, ArchiveError> {
        let (base, stamp) = (opening.base().clone(), opening.stamp());
        let empty = LogStart::Empty(opening.log_start().map(|start| start.salt.0));
        let Some(tip) = recorder.tip().cloned() else {
            if recorder.file.is_some() {
                self.require_same_database(&opening, None, recorder)?;
            }
            recorder.begin(&base, false, empty, None)?;
            recorder.note(Time(0), stamp, None)?;
            let tail = opening.tail();
            return Ok(if self.index.is_empty() {
                Attached::Seamlessly(tail)
            } else {
                Attached::AfterBreak(tail)
            });
        };
        let is_same_log = tip.log_end.map_or(Ok(false), |end| opening.passes(end))?
            && base.boundary >= tip.boundary;
        // A log with no frames proves nothing: VACUUM and writes outside MVCC mode leave it as it is.
        let has_frames =
            is_same_log && (tip.frames_end().is_some() || base.boundary > tip.boundary);
        let may_be_unchanged = !self.is_after_gap
            && base.boundary == tip.boundary
            && (is_same_log || !tip.has_own_frames || tip.highest == tip.boundary);
        let is_unchanged = match may_be_unchanged {
            true if recorder.is_exact() && recorder.file != stamp => match recorder
                .has_pages(|first| opening.read_pages(|image| PageRun::read(image, first)))?
            {
                Some(is_equal) => is_equal,
                None => return Ok(Attached::Disturbed),
            },
            true => recorder.file == stamp || (is_same_log && tip.schema == base.schema),
            false => false,
        };
        if is_same_log && (is_unchanged || (!self.is_after_gap && base.boundary > tip.boundary)) {
            recorder.take_up(opening.log())?;
            if is_unchanged && recorder.file != stamp {
                recorder.note(Time(0), stamp, None)?;
            }
            return Ok(Attached::Seamlessly(opening.tail_from(
                tip.log_end,
                tip.boundary,
                tip.highest,
            )));
        }
        if is_unchanged && tip.has_own_frames {
            // The archive began in the middle of a checkpoint, with frames that its pages had. They have been cut since.
            let link = recorder.begin(&base, true, empty, Some(&[]))?;
            recorder.note(Time(0), stamp, None)?;
            return Ok(Attached::after(link, opening.tail()));
        }
        if is_unchanged {
            if tip.log_end != opening.log_start() || recorder.file != stamp {
                recorder.note(Time(0), stamp, Some(empty))?;
            }
            return Ok(Attached::Seamlessly(opening.tail()));
        }
        if !has_frames {
            self.require_same_database(&opening, Some(&tip), recorder)?;
        }
        let shared = tip.frames_end().filter(|_| is_same_log && recorder.has_base());
        let link = recorder.begin(
            &base,
            tip.is_sealed && may_be_unchanged,
            shared.map_or(empty, |_| LogStart::Uncut),
            None,
        )?;
        recorder.note(Time(0), stamp, None)?;
        let tail = match shared {
            Some(end) => {
                opening.tail_from(Some(end), base.boundary, tip.highest.max(base.boundary))
            }
            None => opening.tail(),
        };
        Ok(Attached::after(link, tail))
    }

    /// Nothing in Turso's files identifies a database. After a break it has to be the same file, further on and with
    /// a table in common; or have a log that the archive knows, as one does that was restored from it.
    fn require_same_database(
        &self,
        opening: &Opening,
        tip: Option<&Tip>,
        recorder: &Recorder,
    ) -> Result<(), HistoryError> {
        let (base, salt) = (opening.base(), opening.log_start().map(|start| start.salt));
        let tip_salt = tip.and_then(|tip| tip.log_end).map(|end| end.salt);
        let knows_log = salt.is_some()
            && (salt == tip_salt
                || self.index.generations.iter().any(|generation| generation.salt == salt));
        let is_same_file =
            recorder.file.zip(opening.stamp()).is_none_or(|(then, now)| then.is_same_file(&now));
        let difference = match tip {
            _ if knows_log || self.adopts => return Ok(()),
            _ if !is_same_file => "it is another file",
            Some(tip) if base.boundary < tip.boundary => "it is behind the archive",
            // While it is followed, its tables may well be renamed between two looks.
            Some(tip) if !self.is_after_gap && !share_a_table(&tip.schema, &base.schema) => {
                "it has none of the archive's tables"
            }
            _ => return Ok(()),
        };
        let cause = format!(
            "it holds another database than {}: {difference}, and the archive does not know its log",
            self.database.display()
        );
        Err(HistoryError::new(ErrorKind::Diverged, self.archive, cause, Remedy::Adopt))
    }
}

/// Also if either has none, as before a first checkpoint.
fn share_a_table(first: &[SchemaEntry], second: &[SchemaEntry]) -> bool {
    fn names(schema: &[SchemaEntry]) -> std::collections::HashSet<&str> {
        let tables =
            schema.iter().filter(|entry| entry.kind == ObjectKind::Table && !entry.is_reserved());
        tables.map(|table| &*table.name).collect()
    }
    let (first, second) = (names(first), names(second));
    first.is_empty() || second.is_empty() || !first.is_disjoint(&second)
}
