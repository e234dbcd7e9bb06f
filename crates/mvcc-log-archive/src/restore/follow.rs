//! Keeps a database equal to its archive's newest state.

use std::path::{Path, PathBuf};
use std::time::Instant;

use mvcc_log_history::archive::{Archive, Point, Purpose, is_missing};
use mvcc_log_history::wal_mode::{WalDatabase, is_in_wal_mode};
use mvcc_log_history::{
    ErrorKind, FileStamp, HistoryError, HistoryOptions, Opening, Position, Remedy,
};

use super::files::Files;
use super::replaced::{self, Unarchived};
use super::update::{Held, Locked, page_size_of};
use super::{RestoreOptions, RestoreTo, point, restore_from, wal_mode};
use crate::ArchiveError;
use crate::backup::{is_blank, share_a_table};

/// Restores a database, and then fetches only what changes. A kill at any moment leaves a state that the archive had.
pub struct Follower {
    pub(crate) archive: Archive,
    out: PathBuf,
    files: Files,
    options: RestoreOptions,
    /// What the files held when they had these stamps.
    held: Option<(Held, Stamps)>,
    kept: Vec<Kept>,
}

type Stamps = [Option<FileStamp>; 3];

/// A copy of a database that had something which its archive lacks.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kept {
    /// The copy of the database file. Its log is beside it.
    pub database: PathBuf,
    /// The commits of its log that the archive never got. It may have others, in its pages.
    pub unarchived: Option<Unarchived>,
}

/// What becomes of a database that a follower did not write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfForeign {
    /// It is refused unless it is a state of the archive.
    Refused,
    /// It is overwritten. A copy is kept unless it is a state of the archive.
    Kept,
    /// Like `Kept`, but one with none of the archive's tables is refused.
    KeptIfRelated,
    /// Like `KeptIfRelated`, but it stays as it is if a backup could go on from it.
    MayLead,
}

impl Follower {
    /// Opens the archive. Unless the options allow overwriting, `out` has to be missing or a state that the archive has.
    pub fn open(
        archive: &Path,
        out: &Path,
        options: &RestoreOptions,
    ) -> Result<Self, ArchiveError> {
        let opened = Archive::open(archive, options.archive_key.as_ref())?;
        opened.store().stop_waiting_at(&options.reading.stop);
        Self::of(opened, out, options)
    }

    pub(crate) fn of(
        archive: Archive,
        out: &Path,
        options: &RestoreOptions,
    ) -> Result<Self, ArchiveError> {
        let files = Files::of(out, archive.path())?;
        let options = RestoreOptions { to: RestoreTo::Latest, dry_run: false, ..options.clone() };
        Ok(Self { archive, out: out.to_owned(), files, options, held: None, kept: Vec::new() })
    }

    /// Takes what the archive has that is new, and returns the position reached if that has changed. While an engine has
    /// the database open, this is an error of the kind `Busy`.
    pub fn turn(&mut self, now: Instant) -> Result<Option<Position>, ArchiveError> {
        self.look(now)?;
        self.update(if self.options.overwrite { IfForeign::Kept } else { IfForeign::Refused })
    }

    /// The copies that were made since the last call.
    pub fn take_kept(&mut self) -> Vec<Kept> {
        std::mem::take(&mut self.kept)
    }

    /// Finds the archive's new segments.
    pub(crate) fn look(&self, now: Instant) -> Result<(), HistoryError> {
        self.archive.index()?;
        while self.archive.look_for_more(now)? {}
        Ok(())
    }

    pub(crate) fn update(
        &mut self,
        if_foreign: IfForeign,
    ) -> Result<Option<Position>, ArchiveError> {
        let outcome = self.update_to_latest(if_foreign);
        self.archive.rest();
        if let Err(ArchiveError::Source(error)) = &outcome
            && (is_missing(error) || error.kind() == ErrorKind::Gap)
        {
            self.archive.refresh()?;
        }
        outcome
    }

    fn update_to_latest(
        &mut self,
        if_foreign: IfForeign,
    ) -> Result<Option<Position>, ArchiveError> {
        let (to, _) = point::latest(&self.archive, &*self.archive.index()?)?;
        let stamps = self.stamps()?;
        self.held.take_if(|(_, then)| *then != stamps);
        if self.held.as_ref().is_some_and(|(held, _)| held.point == Some(to)) {
            return Ok(None);
        }
        if self.files.is_open() {
            return Err(self.in_use());
        }
        let is_paged = wal_mode::is_paged(&self.archive, to)?;
        let held = match self.held.take() {
            Some((held, _)) => Some(held),
            None if is_blank(&self.out) => None,
            None => match self.examine(to, if_foreign)? {
                Examined::Leads => return Ok(None),
                Examined::Follows(held) => held,
            },
        };
        let page_size = page_size_of(&self.archive, to).map(|size| size as usize);
        let fits = |held: &Held| {
            page_size.is_some()
                && is_in_wal_mode(&self.out) == is_paged
                && held.hashes.as_ref().is_none_or(|it| Some(it.page_size()) == page_size)
        };
        let Some(mut held) = held.filter(fits) else { return self.restore_whole().map(Some) };
        let failed = ArchiveError::io(&self.out);
        let locked = Locked::take(&self.files, !is_paged).map_err(&failed)?;
        // An engine may have come and gone meanwhile. The log is created only now, if it was missing.
        let is_untouched =
            |now: Stamps| now.iter().zip(stamps).all(|(now, then)| then.is_none() || *now == then);
        let Some(locked) = locked.filter(|_| self.stamps().is_ok_and(is_untouched)) else {
            return Err(self.in_use());
        };
        locked.update(&mut held, &self.archive, to, &self.options.reading.reader)?;
        let purpose = Purpose::of(&*self.archive.index()?, to);
        Purpose::write(purpose, &locked.database, &self.files.database).map_err(&failed)?;
        self.held = Some((held, self.stamps()?));
        Ok(Some(to.position))
    }

    fn restore_whole(&mut self) -> Result<Position, ArchiveError> {
        let options = RestoreOptions { overwrite: true, ..self.options.clone() };
        let report = restore_from(&self.archive, &self.out, &self.files, &options)?;
        self.kept.extend(report.kept.map(|folder| self.kept_in(&folder, None)));
        let index = self.archive.index()?;
        let point = point::latest(&self.archive, &index).ok().map(|(point, _)| point);
        // The index may have moved on during the restore, and the next turn then compares.
        if let Some(point) = point.filter(|point| point.position == report.position) {
            let (image, highest) = (Some(point.sequence), point.position.commit_ts());
            let held = Held { image, point: Some(point), highest, ..Held::default() };
            self.held = Some((held, self.stamps()?));
        }
        Ok(report.position)
    }

    /// Finds out how a database that is there stands to the archive, and keeps a copy if that is needed.
    fn examine(&mut self, to: Point, if_foreign: IfForeign) -> Result<Examined, ArchiveError> {
        let reading = self.options.reading.for_history();
        if is_in_wal_mode(&self.out) {
            return self.examine_in_wal_mode(to, if_foreign);
        }
        let mut opening = match Opening::take(&self.out, &reading) {
            Ok(opening) => opening,
            Err(error)
                if matches!(error.kind(), ErrorKind::Io | ErrorKind::Key | ErrorKind::Busy) =>
            {
                return Err(error.into());
            }
            Err(_) if if_foreign == IfForeign::Refused => return Err(self.foreign()),
            Err(_) => return Ok(Examined::Follows(None)),
        };
        let generation = replaced::generation_of(&mut opening, &self.archive, &reading)?;
        if if_foreign == IfForeign::MayLead && self.may_lead(&opening, generation.is_some())? {
            return Ok(Examined::Leads);
        }
        let page_size = opening.read_pages(|image| Ok(image.page_size() as u32))?;
        let fits = page_size == page_size_of(&self.archive, to);
        if generation.is_none() {
            self.require_replaceable(if_foreign, || self.is_related(&opening, to, &reading))?;
            let unarchived = replaced::unarchived(&opening, &self.archive, &reading)?;
            if fits {
                self.keep_copy(unarchived)?;
            }
        }
        let image = generation.filter(|_| !opening.base().is_in_wal);
        let highest = replaced::highest_of(&opening, &reading);
        Ok(Examined::Follows(fits.then(|| Held { image, highest, ..Held::default() })))
    }

    fn examine_in_wal_mode(
        &mut self,
        to: Point,
        if_foreign: IfForeign,
    ) -> Result<Examined, ArchiveError> {
        let (reading, index) = (self.options.reading.for_history(), self.archive.index()?);
        let is_archived = wal_mode::generation_of(&self.out, &self.archive, &reading)?.is_some();
        let leads = match is_archived {
            true => Purpose::read(&self.out).is_some_and(|purpose| purpose.holds_for(&index)),
            false => {
                self.is_last_written()?
                    && !wal_mode::is_behind(&self.out, index.generations.last())?
            }
        };
        if if_foreign == IfForeign::MayLead && leads {
            return Ok(Examined::Leads);
        }
        let database = WalDatabase::open(&self.out, true)?;
        let fits = wal_mode::is_paged(&self.archive, to)?
            && Some(database.size()?.0 as u32) == page_size_of(&self.archive, to);
        if !is_archived {
            self.require_replaceable(if_foreign, || {
                let newest = index.get(to.sequence);
                let archived = newest.and_then(|it| self.archive.end_of(it, &reading));
                let schemas = archived.zip(database.schema(&reading));
                Ok(schemas.is_none_or(|(archived, own)| share_a_table(&archived.schema, &own)))
            })?;
            if fits {
                self.keep_copy(None)?;
            }
        }
        let highest = to.position.commit_ts();
        Ok(Examined::Follows(fits.then(|| Held { highest, ..Held::default() })))
    }

    /// Whether a restore has set it back on purpose, or it is ahead of the archive with no other writer in between.
    fn may_lead(&self, opening: &Opening, is_archived: bool) -> Result<bool, HistoryError> {
        let index = self.archive.index()?;
        if is_archived {
            return Ok(Purpose::read(&self.out).is_some_and(|purpose| purpose.holds_for(&index)));
        }
        let newest = index.generations.last();
        let is_behind = newest.is_some_and(|it| {
            it.highest > replaced::highest_of(opening, &self.options.reading.for_history())
        });
        let end = newest.and_then(|newest| newest.end);
        Ok((self.is_last_written()? && !is_behind)
            || end.map_or(Ok(false), |end| opening.passes(end))?)
    }

    /// Whether the archive's last writer had this very file.
    pub(crate) fn is_last_written(&self) -> Result<bool, HistoryError> {
        let index = self.archive.index()?;
        let last = index.file.or(index.head().and_then(|head| head.file));
        Ok(last.zip(FileStamp::of(&self.out)?).is_some_and(|(last, own)| last.is_same_file(&own)))
    }

    fn is_related(
        &self,
        opening: &Opening,
        to: Point,
        reading: &HistoryOptions,
    ) -> Result<bool, HistoryError> {
        let salt = opening.log_start().map(|start| start.salt);
        let knows_log =
            salt.is_some() && self.archive.index()?.generations.iter().any(|it| it.salt == salt);
        let (schema, _) = self.archive.schema(to.sequence, &reading.reader)?;
        Ok(knows_log || share_a_table(&schema, &opening.base().schema))
    }

    /// Decides on a database that is no state of the archive.
    fn require_replaceable(
        &self,
        if_foreign: IfForeign,
        is_related: impl FnOnce() -> Result<bool, HistoryError>,
    ) -> Result<(), ArchiveError> {
        if if_foreign == IfForeign::Refused {
            return Err(self.foreign());
        }
        if if_foreign == IfForeign::Kept || is_related()? {
            return Ok(());
        }
        let out = self.out.display();
        let cause = format!("it holds another database than {out}, which has none of its tables");
        let remedy = "give each database its own archive, or move that one away";
        Err(HistoryError::new(ErrorKind::Diverged, self.archive.path(), cause, remedy).into())
    }

    fn foreign(&self) -> ArchiveError {
        let reason = "it exists, and matches no commit in the archive";
        ArchiveError::refused(&self.out, reason, Remedy::Overwrite)
    }

    fn keep_copy(&mut self, unarchived: Option<Unarchived>) -> Result<(), ArchiveError> {
        let folder = self.files.keep_copy().map_err(ArchiveError::io(&self.out))?;
        self.kept.push(self.kept_in(&folder, unarchived));
        Ok(())
    }

    fn kept_in(&self, folder: &Path, unarchived: Option<Unarchived>) -> Kept {
        let database = folder.join(self.files.database.file_name().unwrap_or_default());
        Kept { database, unarchived }
    }

    fn stamps(&self) -> Result<Stamps, HistoryError> {
        let Files { database, log, wals: [_, wal], .. } = &self.files;
        Ok([FileStamp::of(database)?, FileStamp::of(log)?, FileStamp::of(wal)?])
    }

    fn in_use(&self) -> ArchiveError {
        let cause = "it is open, so it cannot be brought up to date";
        let remedy = "close it, and read it with `query`";
        HistoryError::new(ErrorKind::Busy, &self.out, cause, remedy).into()
    }
}

#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
enum Examined {
    /// A backup could go on from the database, so it stays as it is.
    Leads,
    /// The database is brought up to date from these contents, or with `None` restored whole.
    Follows(Option<Held>),
}
