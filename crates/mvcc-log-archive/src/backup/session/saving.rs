//! When a session reads pages for the archive, and when it makes things durable.

use std::time::{Duration, SystemTime};

use mvcc_log_history::wal_mode::{PageRun, WalPause, is_in_wal_mode};
use mvcc_log_history::{Opening, Tail};

use super::{Changes, SAVE_INTERVAL, Session};
use crate::recorder::{Recorder, Tip};
use crate::{ArchiveError, BackupReport, Pause};

/// The bounds on the room that a held checkpoint has to find for its pages.
const CHECKPOINT_ROOM: (u64, u64) = (128 << 10, 64 << 20);
/// A new base can wait, so it goes on only with this much room besides, which is more than a segment takes.
const BASE_ROOM: u64 = 6 << 20;

impl Session {
    /// Takes what the files show, works on pages, and saves what is due.
    pub(crate) fn advance(&mut self) -> Result<(), ArchiveError> {
        self.catch_up()?;
        self.outbox.check_folder()?;
        self.attend_to_findings()?;
        self.renew_base()?;
        self.add_pages(if self.lacks_image() { 4 } else { 1 })?;
        if self.save_due_in() == Some(Duration::ZERO) { self.save() } else { Ok(()) }
    }

    /// Looks at the files, and saves what the paused call would otherwise put at risk.
    pub(crate) fn hold(&mut self, pause: Pause, salts: Option<u64>) -> Result<(), ArchiveError> {
        if self.is_paged() || (self.tail.is_none() && is_in_wal_mode(&self.database)) {
            let is_cut = matches!(pause, Pause::Other | Pause::BeforeLogCut);
            self.catch_up_while(if is_cut { WalPause::Cut } else { WalPause::NewWal(salts) })?;
            if self.is_paged() {
                return self.finish_image().and_then(|()| self.save());
            }
        }
        self.catch_up_within(Duration::MAX)?;
        if pause == Pause::BeforeLogCut {
            self.tail.iter_mut().for_each(Tail::look_before_cut);
        }
        let has_commits = self.tip().is_some_and(|tip| tip.has_own_frames);
        if pause == Pause::BeforeWal {
            // The pages are about to change, and without them the commits since the last checkpoint cannot be restored.
            let added = if has_commits {
                self.finish_image()
            } else {
                self.add_pages(self.lacks_image().into()).map(drop)
            };
            self.tail.iter_mut().for_each(Tail::look_before_new_wal);
            added.and_then(|()| self.save_before_checkpoint())
        } else if pause == Pause::BeforeLogCut || self.has_unsaved_pages {
            // VACUUM and the setting up of a database change pages, and cut only the WAL.
            self.add_pages(1).and_then(|_| self.save())
        } else if has_commits {
            // This may be the start of a WAL that the application does not let us see.
            self.finish_image()
        } else {
            Ok(())
        }
    }

    /// Saves all that it takes to restore the database's present commits. Returns the segment that the archive needs for
    /// that; `None` if they cannot be restored yet.
    pub(crate) fn secure(&mut self) -> Result<Option<u64>, ArchiveError> {
        self.catch_up_while(WalPause::Sync)?;
        self.finish_image().and_then(|()| self.save())?;
        self.review_faults();
        let is_whole =
            self.is_attached() && self.recorder.as_ref().is_some_and(|it| it.pages.is_exact());
        Ok((is_whole && self.faults.first().is_none()).then(|| self.outbox.segments().0))
    }

    /// In WAL mode, stores all pages before the application starts, since no commit can be read or restored before that.
    pub(crate) fn finish_paged_image(&mut self) -> Result<(), ArchiveError> {
        if self.is_paged() { self.finish_image() } else { Ok(()) }
    }

    /// Stores all that the present image lacks, whatever waits for the network already.
    fn finish_image(&mut self) -> Result<(), ArchiveError> {
        while self.lacks_image() {
            let is_small = self.recorder.as_ref().is_some_and(|it| it.pages.wanted() == Some(1));
            let base_room = if is_small { 0 } else { BASE_ROOM };
            self.outbox.require_room(self.checkpoint_room() + base_room)?;
            if !self.add_run()? {
                break;
            }
        }
        Ok(())
    }

    /// How long until retention wants a base although no checkpoint has come.
    pub(crate) fn renewal_due_in(&self) -> Option<Duration> {
        let recorder =
            self.recorder.as_ref().filter(|it| it.is_watching() && self.is_attached())?;
        recorder.renewal_due_in()
    }

    /// Opens that base if it is due, so that an idle database's old history can be pruned too.
    pub(crate) fn renew_base(&mut self) -> Result<(), ArchiveError> {
        if self.renewal_due_in() != Some(Duration::ZERO) || !matches!(self.changes, Changes::None) {
            return Ok(());
        }
        if self.is_paged() {
            self.tail.iter_mut().for_each(Tail::end_generation);
            return self.catch_up_within(Duration::MAX);
        }
        let end = self.tip().and_then(Tip::frames_end);
        let copy = |end| Opening::take(&self.database, &self.reading)?.copy_frames(end);
        match end.map(copy).transpose()? {
            // A checkpoint has cut the log, and opens the base.
            Some(None) => Ok(()),
            log => self.with_recorder(|recorder| recorder.renew(log.flatten().as_ref())),
        }
    }

    /// Whether a comparison is under way, or a base that there is room for.
    pub(crate) fn wants_pages(&self) -> bool {
        let (Some(recorder), Some(_)) = (&self.recorder, &self.tail) else { return false };
        let has_room = || self.outbox.require_room(self.checkpoint_room() + BASE_ROOM).is_ok();
        recorder.pages.wanted().is_some() && (!recorder.pages.is_exact() || has_room())
    }

    /// Whether nothing newer can be restored until the wanted pages are stored.
    pub(crate) fn lacks_image(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| !recorder.pages.is_exact())
            && self.wants_pages()
    }

    /// A guess at what the next checkpoint's pages will take.
    fn checkpoint_room(&self) -> u64 {
        let log_end = self.tip().and_then(|tip| tip.log_end);
        let len = log_end.map_or(0, |end| end.offset).max(self.changed_len);
        (2 * len).clamp(CHECKPOINT_ROOM.0, CHECKPOINT_ROOM.1)
    }

    /// Takes up to `runs` more runs of pages, a megabyte each; `false` if it has to wait, or wants none.
    pub(crate) fn add_pages(&mut self, runs: u32) -> Result<bool, ArchiveError> {
        if !self.wants_pages() || self.outbox.is_congested() {
            return Ok(false);
        }
        for _ in 0..runs {
            if self.wants_pages() && !self.add_run()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `false` if it has to wait for a checkpoint's news.
    fn add_run(&mut self) -> Result<bool, ArchiveError> {
        let first = self.recorder.as_ref().and_then(|recorder| recorder.pages.wanted());
        if let Some(first) = first.filter(|_| self.is_paged()) {
            self.tail.iter_mut().for_each(|tail| tail.ask_for_run(first));
            return self.catch_up_within(Duration::MAX).map(|()| true);
        }
        let (Some(first), Some(tail), Changes::None) = (first, &mut self.tail, &self.changes)
        else {
            return Ok(false);
        };
        let Some(run) = tail.read_pages(|image| PageRun::read(image, first))? else {
            return Ok(false);
        };
        self.with_recorder(|recorder| recorder.add_pages(&run)).map(|()| true)
    }

    /// How long until there is something to save; `None` if there is nothing.
    pub(crate) fn save_due_in(&self) -> Option<Duration> {
        self.recorder.as_ref().filter(|recorder| recorder.has_unsaved())?;
        // Staging costs no request, and after a checkpoint the log no longer has the frames.
        let interval = match self.outbox.staging.is_some() || self.has_unsaved_pages {
            true => self.options.interval.min(SAVE_INTERVAL),
            false => self.options.interval,
        };
        Some(self.saved_at.map_or(Duration::ZERO, |at| (at + interval).duration_since(self.now)))
    }

    /// Makes all that the recorder has durable on this machine.
    pub(crate) fn save(&mut self) -> Result<(), ArchiveError> {
        let Some(recorder) = self.recorder.as_mut().filter(|it| it.has_unsaved()) else {
            return Ok(());
        };
        let saved = recorder.save();
        (self.saved_at, self.active_at) = (Some(self.now), Some(self.now));
        self.has_unsaved_pages &= saved.is_err();
        match saved {
            Ok(()) => self.outbox.note_saved(recorder.last_segment()),
            Err(_) if recorder.is_overfull() => (self.recorder, self.tail) = (None, None),
            Err(_) => {}
        }
        saved
    }

    /// Frees what is not needed until the next commit.
    pub(crate) fn rest(&mut self) {
        self.recorder.iter_mut().for_each(Recorder::rest);
        self.tail.iter().for_each(|tail| tail.reader().close_log());
        self.outbox.archive.rest();
    }

    /// When the last commit was seen that the archive had as this session began.
    pub(crate) fn last_archived_commit_at(&self) -> Option<SystemTime> {
        let mut newest_first = self.index.generations.iter().rev();
        newest_first.find_map(|it| it.recorded.as_ref()?.last_commit_at).map(Into::into)
    }

    /// Saves the frames, and finds out as far as can be known whether the pages of a checkpoint could be saved too.
    fn save_before_checkpoint(&mut self) -> Result<(), ArchiveError> {
        let Some(recorder) = &mut self.recorder else { return Ok(()) };

        // With no new frames, this is what tries the disk.
        if !recorder.has_unsaved() {
            recorder.note(self.confirmed_at, None, None)?;
        }
        self.save()?;
        self.outbox.require_room(self.checkpoint_room())
    }

    /// Ends with a segment that has only the time, so that the loss of any segment with data leaves a hole that shows.
    pub(crate) fn save_last(&mut self) -> Result<(), ArchiveError> {
        if self.is_paged() {
            self.catch_up_while(WalPause::None)?;
        }
        self.save()?;
        if let Some(recorder) = &mut self.recorder {
            let tail = self.tail.as_ref().filter(|_| matches!(self.changes, Changes::None));
            let stamp = tail.and_then(Tail::stamp);
            recorder.end_segment()?;
            recorder.note(self.confirmed_at, stamp, None)?;
        }
        self.save()
    }

    pub(crate) fn report(&self) -> BackupReport {
        let position = self.recorder.as_ref().and_then(Recorder::position);
        BackupReport { position, breaks: self.breaks }
    }
}
