//! Finds where a live database stands to its archive, and starts following it from there.

use std::path::Path;

use mvcc_log_format::{CommitTs, ObjectKind, Position};
use mvcc_log_history::archive::{Archive, Fork, Index, LogStart, Purpose, Time};
use mvcc_log_history::wal_mode::PageRun;
use mvcc_log_history::{
    DatabaseImage, ErrorKind, HistoryError, Opening, Remedy, SchemaEntry, Tail,
    is_moved_since_written,
};
use mvcc_log_store::present;

use crate::recorder::{Link, Recorder, Tip};
use crate::{ArchiveError, BackupEvent, BackupOptions};

pub(super) enum Attached {
    /// With nothing missed, or as the archive's first generation.
    Seamlessly(Tail),
    AfterBreak(Tail),
    OnNewTimeline(Tail),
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
    pub(super) archive: &'a Archive,
    /// The archive as it was when the backup started.
    pub(super) index: &'a Index,
    /// A tail has just met a gap.
    pub(super) is_after_gap: bool,
    pub(super) adopts: bool,
}

/// How the database's log stands to the archive.
struct Log {
    /// It leads through the archive's last frame, and has nothing of a timeline that was left.
    is_same: bool,
    has_frames: bool,
    has_abandoned_commits: bool,
    /// A bad frame that hides sound ones.
    damage: Option<HistoryError>,
}

impl Attachment<'_> {
    pub(super) fn attach(
        &self,
        mut opening: Opening,
        recorder: &mut Recorder,
        events: &mut Vec<BackupEvent>,
    ) -> Result<Attached, ArchiveError> {
        let (base, stamp) = (opening.base().clone(), opening.stamp());
        let empty = LogStart::Empty(opening.log_start().map(|start| start.salt.0));
        let end = recorder.last_known_tip().cloned();
        let log = self.read_log(&opening, end.as_ref(), recorder)?;
        let mut may_be_unchanged = false;
        if let Some(tip) = recorder.tip().filter(|tip| !tip.is_paged).cloned() {
            let is_untouched =
                recorder.file.zip(stamp).is_some_and(|(then, now)| then.is_same_state(&now));
            may_be_unchanged = !self.is_after_gap
                && !log.has_abandoned_commits
                && base.boundary == tip.boundary
                && (log.is_same || !tip.has_own_frames || tip.highest == tip.boundary);
            let is_unchanged = match may_be_unchanged {
                true if recorder.pages.is_exact() && !is_untouched => {
                    let read = |first| opening.read_pages(|image| PageRun::read(image, first));
                    match recorder.pages.equals(read)? {
                        Some(false) if is_same_file(&opening, recorder) => {
                            is_damaged(&mut opening, events)
                        }
                        Some(is_equal) => is_equal,
                        None => return Ok(Attached::Disturbed),
                    }
                }
                true => is_untouched || (log.is_same && tip.schema == base.schema),
                false => false,
            };
            if log.is_same && (is_unchanged || (!self.is_after_gap && base.boundary > tip.boundary))
            {
                recorder.take_up(opening.log())?;
                if is_unchanged && !is_untouched {
                    recorder.note(Time(0), stamp, None)?;
                }
                let tail = opening.tail_from(tip.log_end, tip.boundary, tip.highest);
                return Ok(Attached::Seamlessly(tail));
            }
            if is_unchanged && tip.has_own_frames {
                // The archive began in the middle of a checkpoint, with frames that its pages had. They have been cut since.
                let link = recorder.begin(&base, true, empty, Some(&[]))?;
                recorder.note(Time(0), stamp, None)?;
                return Ok(Attached::after(link, opening.tail()));
            }
            if is_unchanged {
                if tip.log_end != opening.log_start() || !is_untouched {
                    recorder.note(Time(0), stamp, Some(empty))?;
                }
                return Ok(Attached::Seamlessly(opening.tail()));
            }
        }
        let fork = self.judge(&opening, end.as_ref(), &log, recorder);
        // A checkpoint that cuts the log while it is read makes any database look behind.
        if !matches!(fork, Ok(None)) && opening.read_pages(|_| Ok(()))?.is_none() {
            return Ok(Attached::Disturbed);
        }
        let fork = fork?;
        fork.map_or(Ok(()), |(fork, abandoned)| recorder.fork(fork, abandoned))?;
        let tip = recorder.tip().filter(|_| fork.is_none());
        let shared = tip
            .filter(|_| log.is_same && recorder.pages.has_base())
            .and_then(|tip| Some((tip.frames_end()?, tip.highest)));
        let has_all_frames = may_be_unchanged && tip.is_some_and(|tip| tip.is_sealed);
        let start = if shared.is_some() { LogStart::Uncut } else { empty };
        let link = recorder.begin(&base, has_all_frames, start, None)?;
        recorder.note(Time(0), stamp, None)?;
        let tail = match shared {
            Some((end, highest)) => {
                opening.tail_from(Some(end), base.boundary, highest.max(base.boundary))
            }
            None => opening.tail(),
        };
        Ok(match fork {
            Some(_) => Attached::OnNewTimeline(tail),
            None if end.is_none() && self.index.is_empty() => Attached::Seamlessly(tail),
            None => Attached::after(link, tail),
        })
    }

    fn read_log(
        &self,
        opening: &Opening,
        end: Option<&Tip>,
        recorder: &Recorder,
    ) -> Result<Log, HistoryError> {
        let (sound_end, damage) = opening.sound_end()?;
        let is_within = |at: Position, end: Option<Position>| {
            end.is_some_and(|end| end.salt == at.salt && at.offset <= end.offset)
        };
        let passes =
            |at: Position| Ok::<_, HistoryError>(is_within(at, sound_end) && opening.passes(at)?);
        let (own_end, mut has_abandoned_commits) = (end.and_then(|end| end.log_end), false);
        // The same statements give the same frames, so only in another file do they stem from the other side of a fork.
        if !is_same_file(opening, recorder) {
            let left =
                self.index.generations.iter().filter(|it| it.timeline() < recorder.timeline());
            for at in left.filter_map(|it| it.end).filter(|&at| !is_within(at, own_end)) {
                has_abandoned_commits |= passes(at)?;
            }
        }
        let is_same = !has_abandoned_commits
            && end.is_some_and(|end| opening.base().boundary >= end.boundary)
            && own_end.map_or(Ok(false), passes)?;
        let has_frames = sound_end != opening.log_start();
        Ok(Log { is_same, has_frames, has_abandoned_commits, damage })
    }

    /// Decides on a database that does not go on seamlessly: `None` for a break, or else a fork and the commit that it
    /// abandons.
    ///
    /// Nothing in Turso's files identifies a database. It has to have the archive's log; or be the same file, further
    /// on and with a table in common.
    fn judge(
        &self,
        opening: &Opening,
        end: Option<&Tip>,
        log: &Log,
        recorder: &Recorder,
    ) -> Result<Option<(Fork, CommitTs)>, HistoryError> {
        let (base, salt) = (opening.base(), opening.log_start().map(|start| start.salt));
        // A log with no frames proves nothing: VACUUM and writes outside MVCC mode leave it as it is.
        if log.is_same
            && end.is_some_and(|end| end.frames_end().is_some() || base.boundary > end.boundary)
        {
            return Ok(None);
        }
        let highest =
            end.map(|end| end.highest).or(self.index.generations.last().map(|it| it.highest));
        let highest = highest.unwrap_or_default();
        if let Some(purpose) =
            Purpose::read(self.database).filter(|it| it.timeline() == recorder.timeline())
            && purpose.holds_for(&*self.archive.latest()?)
        {
            return Ok(Some((purpose.fork, highest)));
        }
        let is_same_file = is_same_file(opening, recorder);
        let knows_log = log.is_same
            || salt.is_some() && self.index.generations.iter().any(|it| it.salt == salt);
        // Commits in WAL mode are numbered by the backup, and not by the engine.
        let is_behind = log.has_abandoned_commits
            || end.is_some_and(|end| base.boundary < end.highest && !end.is_paged);
        // While it is followed, its tables may well be renamed between two looks.
        let has_its_tables =
            self.is_after_gap || end.is_none_or(|end| share_a_table(&end.schema, &base.schema));
        let is_own_file = is_same_file && has_its_tables;
        let has_same_pages = is_same_file && end.is_some_and(|end| base.boundary == end.boundary);
        if self.is_after_gap && has_same_pages {
            require_engines_log(opening, log, is_behind)?;
        }
        if !is_behind && (log.is_same || is_own_file || (end.is_none() && knows_log)) {
            return Ok(None);
        }
        let is_related = knows_log || is_own_file;
        // The engine has dropped commits from its log and runs on, so refusing would only leave its next ones unsaved.
        let has_run_on = self.is_after_gap
            && is_same_file
            && end.is_some_and(|end| base.boundary >= end.boundary);
        if self.adopts || has_run_on {
            let fork = Fork { parent: recorder.timeline(), commit: None };
            return Ok(Some((fork, if is_related { highest } else { CommitTs(0) })));
        }
        let database = self.database.display();
        let cause = match &log.damage {
            Some(damage) if is_behind => format!(
                "it has commits up to {highest}, some of which {database} has lost to damage: {}",
                damage.problem()
            ),
            _ if log.has_abandoned_commits => {
                format!("{database} has commits of a timeline that a restore has left")
            }
            _ if is_behind && is_related => {
                format!("{database} is behind the archive, which has commits up to {highest}")
            }
            _ if is_behind => format!(
                "it holds another database than {database}, or that one is behind the archive, which has commits up to {highest}"
            ),
            _ => {
                let difference = match is_same_file {
                    true => "it has none of the archive's tables",
                    false => "it is another file",
                };
                format!(
                    "it holds another database than {database}: {difference}, and its log does not go on from the archive's"
                )
            }
        };
        let remedy = if is_behind { Remedy::CatchUpOrAdopt } else { Remedy::Adopt };
        Err(HistoryError::new(ErrorKind::Diverged, self.archive.path(), cause, remedy))
    }
}

/// A database that is being deleted or replaced loses its files one by one, and what is left meanwhile must not become
/// the archive's newest state. So a log that is gone, or was moved here, counts only once the engine has written again.
fn require_engines_log(opening: &Opening, log: &Log, is_behind: bool) -> Result<(), HistoryError> {
    let path = opening.log_path();
    let cause = match present(path.metadata()).map_err(HistoryError::io(path))? {
        None if is_behind => "it was removed, with commits that only the archive has now",
        Some(file) if log.has_frames && is_moved_since_written(&file) => {
            "another log was put in its place"
        }
        _ => return Ok(()),
    };
    let remedy = "restore the database before its application writes to it again";
    Err(HistoryError::unsupported(path, cause, remedy))
}

/// Refuses a key for a plain database with a clear archive, since whoever gives one expects it to protect the backup.
pub(super) fn require_use_of_key(
    cipher: Option<mvcc_log_crypto::Cipher>,
    database: &Path,
    options: &BackupOptions,
) -> Result<(), ArchiveError> {
    if options.reader.key.is_none() || options.archive_key.is_some() || cipher.is_some() {
        return Ok(());
    }
    let cause = "a key is given, but the database is not encrypted, so its archive would be stored in the clear";
    Err(HistoryError::new(ErrorKind::Key, database, cause, Remedy::SealArchive).into())
}

/// Whether damage explains why the pages differ from the archive's, which then keeps its own.
fn is_damaged(opening: &mut Opening, events: &mut Vec<BackupEvent>) -> bool {
    let damage = opening.read_pages(DatabaseImage::check_structure).err();
    let Some(damage) = damage.filter(|it| it.kind() == ErrorKind::Corrupt) else { return false };
    let cause = format!("{}. The archive has the pages as they were before", damage.cause());
    let remedy = "check the disk, and restore the archive's newest state over the database";
    let trouble = HistoryError::new(damage.kind(), damage.path(), cause, remedy);
    events.push(BackupEvent::Trouble(trouble.into()));
    true
}

/// Whether the database is the file that the archive names. An archive that names none counts as a match.
fn is_same_file(opening: &Opening, recorder: &Recorder) -> bool {
    recorder.file.zip(opening.stamp()).is_none_or(|(then, now)| then.is_same_file(&now))
}

/// Whether two schemas have a table in common. One with no tables, as before a first checkpoint, matches any.
pub(crate) fn share_a_table(first: &[SchemaEntry], second: &[SchemaEntry]) -> bool {
    fn names(schema: &[SchemaEntry]) -> std::collections::HashSet<&str> {
        let tables =
            schema.iter().filter(|entry| entry.kind == ObjectKind::Table && !entry.is_reserved());
        tables.map(|table| &*table.name).collect()
    }
    let (first, second) = (names(first), names(second));
    first.is_empty() || second.is_empty() || !first.is_disjoint(&second)
}
