//! Finds where a database in WAL mode stands to its archive, and follows it from there.

use std::time::Instant;

use mvcc_log_format::CommitTs;
use mvcc_log_history::archive::{Fork, Purpose, Time};
use mvcc_log_history::wal_mode::{GenerationEnd, PagedGeneration, WalDatabase, WalPause};
use mvcc_log_history::{ErrorKind, HistoryError, Remedy};

use super::{JUST_CREATED, Session};
use crate::backup::attach::{Attached, require_use_of_key, share_a_table};
use crate::recorder::Recorder;
use crate::{ArchiveError, BackupMode};

/// What a session keeps for a database in WAL mode.
#[derive(Default)]
pub(super) struct WalMode {
    /// What the last tail has led to. The archive's index may lack its latest frames.
    pub(super) reached: Option<PagedGeneration>,
    /// The one page of a database that has no table yet, and when that was first seen.
    unborn: Option<(Vec<u8>, Instant)>,
    /// Set while the application is paused.
    is_held: bool,
    pub(super) may_lock: bool,
}

impl Session {
    pub(super) fn is_paged(&self) -> bool {
        self.is_attached() && self.tip().is_some_and(|tip| tip.is_paged)
    }

    /// Hands the recorder all that the WAL has while the application is paused, and where that leaves the WAL.
    pub(super) fn catch_up_while(&mut self, pause: WalPause) -> Result<(), ArchiveError> {
        self.wal_mode.is_held = matches!(pause, WalPause::NewWal(_) | WalPause::Cut);
        // After a gap, the new tail has to hear of the pause too.
        let outcome = (0..2).try_for_each(|_| {
            self.tail.iter_mut().for_each(|tail| tail.look_while(pause));
            self.catch_up_within(std::time::Duration::MAX)
        });
        self.wal_mode.is_held = false;
        outcome
    }

    pub(crate) fn allow_locks(&mut self, may_lock: bool) {
        if std::mem::replace(&mut self.wal_mode.may_lock, may_lock) != may_lock {
            self.tail.iter().for_each(|tail| tail.allow_locks(may_lock));
        }
    }

    /// `None` if it is being put in another mode.
    pub(super) fn attach_in_wal_mode(&mut self) -> Result<Option<Attached>, ArchiveError> {
        let cipher = WalDatabase::cipher(&self.database, &self.reading)?;
        require_use_of_key(cipher, &self.database, &self.options)?;
        let mut at_end = self.open_in_wal_mode()?;
        match at_end.go_to_end() {
            Err(gap) if gap.kind() == ErrorKind::Gap => return Ok(Some(Attached::Disturbed)),
            outcome => outcome?,
        }
        let (Some(first_page), size) = (at_end.first_page()?, at_end.size()?) else {
            return Ok(None);
        };
        let is_first =
            self.index.is_empty() && self.recorder.as_ref().is_some_and(|it| it.tip().is_none());
        let mut only_page = None;
        if is_first && self.options.mode == BackupMode::AwaitAndFollow {
            let unborn = &mut self.wal_mode.unborn;
            if size.1 == 1 {
                let since = unborn.as_ref().map_or(self.now, |&(_, since)| since);
                *unborn = Some((first_page.clone(), since));
            }
            if unborn.is_some() && at_end.has_grown_from_one_page()? {
                only_page = unborn.take().map(|(page, _)| page);
            }
            // Turso makes each database in WAL mode, and an application may ask for MVCC mode next.
            let is_young = unborn.as_ref().is_some_and(|(_, at)| self.now < *at + JUST_CREATED);
            if size.1 == 1 && !self.is_ending && is_young {
                let (cause, remedy) = ("it has no table yet", Remedy::AwaitSetUp);
                return Err(HistoryError::unsupported(&self.database, cause, remedy).into());
            }
        }
        (self.has_seen_database, self.log_path, self.wal_mode.unborn) =
            (true, Some(at_end.wal_path().to_owned()), None);
        let is_just_created = only_page.is_some()
            || self.absent_at.take().is_some_and(|at| self.now < at + JUST_CREATED);
        self.note_start_of_watch(is_just_created)?;
        let mut is_behind = false;
        let has_same_cipher = self.recorder.as_ref().is_some_and(|it| it.cipher() == cipher);
        if let Some(reached) = self.reached_in_archive()?.filter(|_| has_same_cipher) {
            let mut database = self.open_in_wal_mode()?;
            is_behind = database.has_wal_of(&reached.place);
            if database.go_to(&reached.place)? && self.gap.is_none() {
                return self.go_on(database, reached).map(Some);
            }
            // With a checkpoint behind it, the file may equal the archive without being where its WAL starts.
            if self.has_pages_of(&mut at_end, &reached)? {
                return self.go_on(at_end, reached).map(Some);
            }
            let mut database = self.open_in_wal_mode()?;
            if !is_behind && self.has_pages_of(&mut database, &reached)? {
                return self.go_on(database, reached).map(Some);
            }
            is_behind = database.has_lost_wal_of(&reached.place)?
                || (is_behind && !database.go_to(&reached.place)?);
        }
        let fork = self.judge_in_wal_mode(&at_end, &first_page, is_behind)?;
        let highest = self.highest_archived();
        let (database, size) = match only_page {
            Some(_) => (self.open_in_wal_mode()?, (size.0, 1)),
            None => (at_end, size),
        };
        // The state after a break gets a number of its own.
        let mut generation =
            PagedGeneration::new(size, CommitTs(highest.0 + u64::from(only_page.is_none())));
        generation.place = database.place();
        self.with_recorder(|recorder| {
            fork.map_or(Ok(()), |fork| recorder.fork(fork, highest))?;
            recorder.begin_paged(&generation, cipher, None, Some(database.stamp()))
        })?;
        let tail = database.tail(generation, cipher, only_page);
        Ok(Some(match fork {
            Some(_) => Attached::OnNewTimeline(tail),
            None if is_first => Attached::Seamlessly(tail),
            None => Attached::AfterBreak(tail),
        }))
    }

    fn open_in_wal_mode(&self) -> Result<WalDatabase, HistoryError> {
        WalDatabase::open(&self.database, self.wal_mode.is_held)
    }

    fn highest_archived(&self) -> CommitTs {
        let own = self.recorder.as_ref().and_then(Recorder::last_known_tip).map(|tip| tip.highest);
        own.max(self.index.generations.last().map(|it| it.highest)).unwrap_or_default()
    }

    /// The newest generation, if the recorder can go on in it.
    fn reached_in_archive(&self) -> Result<Option<PagedGeneration>, HistoryError> {
        let Some(tip) = self.tip().filter(|tip| tip.is_paged) else { return Ok(None) };
        let archive = &self.outbox.archive;
        let is_tip = |generation: &PagedGeneration| Some(generation.end) == tip.log_end;
        if let Some(reached) = self.wal_mode.reached.clone().filter(is_tip) {
            return Ok(Some(reached));
        }
        let index = archive.index()?;
        let newest = index.get(tip.sequence).filter(|it| index.has_image(it));
        Ok(newest.map(|newest| archive.paged_generation(newest)).transpose()?.filter(is_tip))
    }

    fn has_pages_of(
        &self,
        database: &mut WalDatabase,
        reached: &PagedGeneration,
    ) -> Result<bool, HistoryError> {
        let pages = self.recorder.as_ref().map(|recorder| &recorder.pages);
        let Some(pages) = pages.filter(|pages| pages.is_exact()) else { return Ok(false) };
        let has_page = |number, page: &[u8]| match reached.changed_page(number)? {
            Some(changed) => Ok(pages.is_same(number, &changed, page)),
            None => Ok(pages.has(number, page)),
        };
        Ok(database.size()? == (reached.page_size, reached.page_count)
            && database.all_pages(has_page)?)
    }

    fn go_on(
        &mut self,
        database: WalDatabase,
        mut reached: PagedGeneration,
    ) -> Result<Attached, ArchiveError> {
        let (stamp, mut cipher) = (database.stamp(), None);
        reached.place = database.place();
        self.with_recorder(|recorder| {
            cipher = recorder.cipher();
            let is_known = recorder.wal.replace(reached.place) == Some(reached.place)
                && recorder.file == Some(stamp);
            if is_known { Ok(()) } else { recorder.note(Time(0), Some(stamp), None) }
        })?;
        Ok(Attached::Seamlessly(database.tail(reached, cipher, None)))
    }

    /// Decides on a database that does not go on seamlessly: `None` for a break, or else a fork. It has to be the same
    /// file, with a table in common.
    fn judge_in_wal_mode(
        &self,
        database: &WalDatabase,
        first_page: &[u8],
        is_behind: bool,
    ) -> Result<Option<Fork>, HistoryError> {
        let Some(recorder) = &self.recorder else { return Ok(None) };
        let (archive, timeline) = (&self.outbox.archive, recorder.timeline());
        if let Some(purpose) = Purpose::read(&self.database).filter(|it| it.timeline() == timeline)
            && purpose.holds_for(&*archive.latest()?)
        {
            return Ok(Some(purpose.fork));
        }
        let is_same_file = recorder.file.is_none_or(|then| then.is_same_file(&database.stamp()));
        let newest = self.index.generations.iter().rfind(|it| self.index.has_image(it));
        // While no backup ran, another database or an old copy may have been written over the file.
        let end = newest.filter(|_| is_same_file && self.gap.is_none());
        let end = end.and_then(|newest| archive.end_of(newest, &self.reading));
        let shares_a_table = |end: &GenerationEnd| {
            database.schema(&self.reading).is_none_or(|own| share_a_table(&end.schema, &own))
        };
        let is_related = is_same_file && end.as_ref().is_none_or(shares_a_table);
        let is_old_copy = newest.is_some_and(|it| it.timeline() == timeline)
            && end.is_some_and(|end| end.is_after(first_page));
        let is_behind = is_behind || (is_related && is_old_copy);
        if is_related && !is_behind {
            return Ok(None);
        }
        // The engine has taken a commit back and runs on, so refusing would only leave its next ones unsaved.
        if self.options.adopt || (is_related && self.gap.is_some()) {
            return Ok(Some(Fork { parent: timeline, commit: None }));
        }
        let (path, highest) = (self.database.display(), self.highest_archived());
        let cause = match (is_behind, is_same_file) {
            (true, _) => format!("{path} is behind the archive, which has commits up to {highest}"),
            (_, true) => {
                format!("it holds another database than {path}, which has none of its tables")
            }
            _ => format!(
                "it holds another database than {path}, or another state of it: that is another file, and its pages differ"
            ),
        };
        Err(HistoryError::new(ErrorKind::Diverged, archive.path(), cause, Remedy::CatchUpOrAdopt))
    }
}
