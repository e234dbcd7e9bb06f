//! The evidence that no frame was missed at a checkpoint.
//!
//! A checkpoint locks writers out, commits a new boundary B to the WAL, and only then cuts the log. So whoever sees
//! B, and afterwards reads the log to its end while it still has its salt, has read every frame that B covers.
//! If the boundary is still B once the log is cut, and again once it has a new salt, no other checkpoint came between.
//!
//! Between B and the cut there are only milliseconds. Nothing that is done then grows with the schema or the database.

use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::{CommitTs, Salt};

use super::Tailed;
use super::backlog::{Backlog, Message};
use super::promise::{Promise, UnseenCheckpoint};
use super::trail::{PageNews, Trail};
use super::unlogged::Unlogged;
use crate::database::{Base, FileStamp, LiveDatabase, Look, Stamp};
use crate::{ErrorKind, HistoryError, Position, Remedy};

const REPLACED: &str = "replaced by another file";

pub(crate) struct Checkpoints {
    pub(super) database: LiveDatabase,
    pub(super) backlog: Arc<Backlog>,
    /// The files' stamp before `newest` was read.
    seen: Option<Stamp>,
    /// The latest look at the database.
    pub(super) newest: Look,
    /// The database file's stamp when following began.
    original: Option<FileStamp>,
    /// The file was written in this generation, with no WAL beside it or with an idle one.
    has_bypassed_wal: bool,
    /// Whether the newest boundary was seen in the WAL. It is not when another file is copied over the database.
    came_through_wal: bool,
    /// The latest boundary that [`glimpse`](Self::glimpse) found in the WAL.
    glimpsed: Option<CommitTs>,
    /// The boundary of the base whose ids the consumer uses.
    in_use: CommitTs,
    /// Whether the consumer changed its base in the middle of this log.
    has_rebased: bool,
    /// The consumer has, or will get, every commit up to this boundary.
    covered: Option<CommitTs>,
    /// The highest commit timestamp that was read.
    highest: CommitTs,
    /// Detects writes that are in no log, while this generation has no frames.
    unlogged: Option<Unlogged>,
    pub(super) trail: Trail,
    /// Whether the files leave room for another checkpoint between the base in use and the newest.
    may_have_missed_one: bool,
    /// Sent with each run of frames while `may_have_missed_one` is set.
    pub(super) unseen: Option<UnseenCheckpoint>,
    /// The consumer wants the changed pages too. They show writes that are in no log without any digest.
    pub(super) is_for_backup: bool,
    /// Whether a backup has been sent pages, and not yet the base that goes with them.
    has_new_pages: bool,
    /// How many messages about pages have been sent.
    pub(super) page_news: u64,
    /// This log has a bad frame before sound ones, which may be stale or may be commits.
    has_damage: bool,
    /// For a backup, the base that goes with the pages which were sent last.
    newest_base: Option<Base>,
    /// Set from a cut that was held until the next log is seen. No other log can come and go in between, since its cut
    /// would be held too, so that one starts from the base in use whatever checkpoint the WAL has by then.
    follows_held_cut: bool,
}

impl Checkpoints {
    /// Starts from what `look` saw. `covered` is the boundary up to which the consumer needs nothing from the log.
    pub(crate) fn new(
        database: LiveDatabase,
        look: Look,
        covered: Option<CommitTs>,
        fingerprint: Option<Promise>,
    ) -> Self {
        Self {
            original: look.file,
            has_bypassed_wal: false,
            database,
            backlog: Arc::default(),
            seen: None,
            newest: look,
            came_through_wal: true,
            glimpsed: None,
            in_use: look.boundary,
            has_rebased: false,
            covered,
            highest: covered.unwrap_or_default(),
            unlogged: Some(Unlogged::new(look.file, fingerprint)),
            trail: Trail::from(look),
            may_have_missed_one: false,
            unseen: None,
            is_for_backup: false,
            has_new_pages: false,
            page_news: 0,
            has_damage: false,
            newest_base: None,
            follows_held_cut: false,
        }
    }

    /// Also sends the pages that checkpoints change, for a backup that has the base at `in_use` and the frames up to
    /// `highest`.
    pub(super) fn with_pages(mut self, in_use: CommitTs, highest: CommitTs) -> Self {
        (self.is_for_backup, self.in_use, self.highest) = (true, in_use, highest);
        if in_use < self.newest.boundary {
            self.may_have_missed_one = true;
            self.pass_on_pages(PageNews::Lost);
        }
        self
    }

    fn pass_on_pages(&mut self, news: PageNews) {
        (self.has_new_pages, self.page_news) = (true, self.page_news + 1);
        self.follows_held_cut &= matches!(news, PageNews::Changed(_));
        self.backlog.tell_backup(Tailed::Pages(news));
    }

    pub(super) fn note_damage(&mut self, damage: HistoryError) {
        if !std::mem::replace(&mut self.has_damage, true) {
            self.backlog.tell_backup(Tailed::Damage(damage));
        }
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &Path> {
        std::iter::once(&self.database.path).chain(&self.database.wal_paths).map(AsRef::as_ref)
    }

    /// For a backup, a new boundary in the WAL, without its pages. Copying those can take until the log is cut, so the
    /// log's end comes first: pages that are missed can be found in the file, and frames cannot.
    pub(super) fn glimpse(&mut self, stamp: Stamp) -> Result<Option<CommitTs>, HistoryError> {
        if !self.is_for_backup || stamp.wal.is_none_or(|wal| wal.len == 0) {
            return Ok(None);
        }
        let look = self.database.look()?;
        let is_new = look.committed().is_some() && look.boundary > self.newest.boundary;
        self.glimpsed = is_new.then_some(look.boundary);
        Ok(self.glimpsed)
    }

    /// Reads the boundary again if the files have changed. File times are coarse, so a decision passes `force`.
    pub(super) fn refresh(&mut self, force: bool) -> Result<(), HistoryError> {
        self.refresh_as_of(self.database.stamp()?, force)
    }

    /// Reads the boundary again if `stamp`, which was just taken, shows a change.
    pub(super) fn refresh_as_of(&mut self, stamp: Stamp, force: bool) -> Result<(), HistoryError> {
        // A WAL can be started anew and grow to the same length within one tick.
        if !force && self.seen == Some(stamp) && stamp.wal.is_none_or(|wal| wal.len == 0) {
            return Ok(());
        }
        let earlier = self.trail.clone();
        let news = match self.is_for_backup {
            // The next passive checkpoint may come before there is another chance to read the schema.
            true => {
                self.trail.advance_and_read(&mut self.database, |image| Ok(image.base().ok()))?
            }
            false => {
                self.trail.pass(self.database.look()?);
                None
            }
        };
        let look = self.trail.latest();
        self.check_same_database(&look)?;
        let (before, now) = (self.newest.boundary, look.boundary);
        if now > before {
            self.came_through_wal = look.committed().is_some() || self.glimpsed == Some(now);
            self.may_have_missed_one |=
                self.in_use < before || !self.trail.is_one_commit_after(&earlier);
            self.unseen = None;
        }
        (self.newest, self.seen) = (look, Some(stamp));
        match news {
            Some((PageNews::Lost, _)) if now == before => return Err(self.changed_unlogged()),
            Some((news, base)) => {
                self.pass_on_pages(news);
                self.newest_base = base;
            }
            None => {}
        }
        Ok(())
    }

    /// Refuses a file that something other than the engine has put in the database's place.
    fn check_same_database(&mut self, look: &Look) -> Result<(), HistoryError> {
        let (before, now) = (self.newest.boundary, look.boundary);
        if !look.is_of_same_file(self.newest.file) {
            // A copy that was checkpointed elsewhere, up to just the frames that were read, can go on with this log.
            if now <= before || now != self.highest {
                return Err(self.no_longer_there(REPLACED));
            }
            tracing::warn!("the database was {REPLACED}, which has the commits that were read");
        } else if now < before {
            return Err(self.no_longer_there(&format!(
                "overwritten with an older state, at commit {now} after {before},"
            )));
        } else if look.file != self.newest.file {
            let past_wal = self.database.was_written_past_wal(&self.newest);
            self.has_bypassed_wal |= past_wal != Some(false);
            // While the log is empty, a digest tells whether the contents are the same.
            if past_wal == Some(true) && (now > before || self.unlogged.is_none()) {
                return Err(self.bypassed_wal(ErrorKind::Diverged, "the file was written"));
            }
        }
        Ok(())
    }

    /// Notes a frame, and returns the base to switch to before it, if it follows a checkpoint that left the log uncut.
    pub(super) fn note_frame(
        &mut self,
        commit_ts: CommitTs,
        log_path: &Path,
    ) -> Result<Option<Base>, HistoryError> {
        if self.has_rebased && commit_ts <= self.in_use {
            let cause = format!(
                "commit {commit_ts} came after later ones, beside a passive checkpoint that took it"
            );
            return Err(HistoryError::gap(log_path, cause));
        }
        let follows_checkpoint = self.is_base_stale() && commit_ts > self.newest.boundary;
        let base = follows_checkpoint.then(|| self.rebase()).transpose()?;
        if self.may_have_missed_one && self.unseen.is_none() {
            self.unseen = Some(UnseenCheckpoint::in_history_of(&self.database)?);
        }
        self.unlogged = None;
        self.highest = self.highest.max(commit_ts);
        Ok(base)
    }

    /// Call this if the log that was read after `boundary` was seen ends in bytes that are no frame.
    ///
    /// They may be commits: after a failed cut, Turso 0.8 appends frames whose checksums follow from no salt on disk.
    pub(super) fn check_torn_end(&self, boundary: CommitTs) -> Result<(), HistoryError> {
        if self.highest < boundary && self.covered != Some(boundary) {
            return Err(self.beyond_bad_frame());
        }
        Ok(())
    }

    fn beyond_bad_frame(&self) -> HistoryError {
        let cause = "a checkpoint covered commits beyond a bad frame";
        HistoryError::gap(&self.database.log_path, cause)
    }

    /// The log was read to its end, with its salt intact, after `boundary` was seen.
    pub(super) fn note_end(&mut self, boundary: CommitTs) -> Result<(), HistoryError> {
        self.covered = Some(boundary);
        // A backup saves the new generation now, since the cut may be waiting for that.
        if self.has_new_pages && boundary == self.newest.boundary {
            let base = self.rebase()?;
            self.backlog.push(Message::Rebase(base));
        }
        Ok(())
    }

    fn is_base_stale(&self) -> bool {
        self.in_use < self.newest.boundary || self.has_new_pages
    }

    fn rebase(&mut self) -> Result<Base, HistoryError> {
        if self.has_damage && self.highest < self.newest.boundary {
            return Err(self.beyond_bad_frame());
        }
        if !self.came_through_wal && self.highest < self.newest.boundary {
            let cause = "the database has commits that were never seen in the log";
            return Err(self.missed(&self.database.path, cause));
        }
        self.has_rebased = true;
        self.take_base()
    }

    /// Reads the schema that goes with the newest look, and has the consumer use it.
    fn take_base(&mut self) -> Result<Base, HistoryError> {
        let boundary = self.newest.boundary;
        let base = loop {
            if let Some(base) = self.newest_base.clone() {
                break base;
            }
            let (look, base) = self.database.base()?;
            if look.boundary != boundary {
                self.check_same_database(&look)?;
                let cause = "another checkpoint came before the schema of one was read";
                return Err(self.missed(&self.database.path, cause));
            }
            // VACUUM keeps the boundary, and a backup has to get its pages before a base that has them.
            if !self.is_for_backup || look.shows_same_pages(&self.newest) {
                break base;
            }
            self.refresh(true)?;
            self.newest_base.take_if(|base| base.boundary != boundary);
        };
        (self.in_use, self.has_new_pages) = (boundary, false);
        (self.may_have_missed_one, self.unseen) = (false, None);
        Ok(base)
    }

    /// Decides whether the consumer may go on after a cut.
    pub(super) fn cross(&mut self, log_path: &Path) -> Result<(), HistoryError> {
        self.refresh(true)?;
        if !self.newest.is_of_same_file(self.original) {
            return Err(self.no_longer_there(REPLACED));
        }
        let boundary = self.newest.boundary;
        if self.highest > boundary {
            let cause = format!(
                "the log was cut, and the database lacks commit {}, which was in it",
                self.highest
            );
            return Err(HistoryError::diverged(log_path, cause));
        }
        let is_last_commit = self.highest == boundary;
        let was_watched =
            self.covered == Some(boundary) && (self.came_through_wal || is_last_commit);
        if !(was_watched || (self.database.options.single_writer && is_last_commit)) {
            return Err(self.missed(log_path, "a checkpoint cut the log before its end was seen"));
        }
        let stamp = self.newest.file;
        let base = self.take_base()?;
        self.begin_generation(base, stamp);
        Ok(())
    }

    /// Whether a backup has every frame of the log, and the base that covers them all.
    pub(super) fn is_ready_for_cut(&self) -> bool {
        let boundary = self.newest.boundary;
        self.newest_base.as_ref().is_some_and(|base| base.boundary == boundary)
            && self.covered == Some(boundary)
            && self.highest <= boundary
            && !self.is_base_stale()
    }

    /// Goes on after a cut that was held when the backup was [ready](Self::is_ready_for_cut). The database is not looked
    /// at: a passive checkpoint adds to the WAL with no pause, so it may be a checkpoint further already.
    pub(super) fn cross_held_cut(&mut self) {
        if let Some(base) = self.newest_base.clone() {
            self.begin_generation(base, self.newest.file);
            self.follows_held_cut = true;
        }
    }

    fn begin_generation(&mut self, base: Base, stamp: Option<FileStamp>) {
        let boundary = base.boundary;
        (self.covered, self.highest, self.has_rebased) = (Some(boundary), boundary, false);
        (self.has_bypassed_wal, self.has_damage, self.came_through_wal) = (false, false, true);
        self.unlogged.get_or_insert_with(|| Unlogged::new(stamp, None));
        tracing::info!(boundary = boundary.0, "crossed a checkpoint");
        self.backlog.push(Message::NewGeneration(base));
    }

    /// Checks that a log which was empty, and has this salt now or still none, starts from the consumer's state.
    pub(super) fn check_start(
        &mut self,
        salt: Option<Salt>,
        log_path: &Path,
    ) -> Result<(), HistoryError> {
        self.refresh(salt.is_some())?;
        let Look { boundary, file, .. } = self.newest;
        let is_next_log = salt.is_some() && std::mem::take(&mut self.follows_held_cut);
        if self.covered != Some(boundary) {
            // The next log may have begun, and been checkpointed, since it was found empty.
            let has_begun = || FileStamp::of(log_path).map(|log| log.is_some_and(|it| it.len > 0));
            // Its frames come first, and then the later base.
            if is_next_log || (self.follows_held_cut && has_begun()?) {
                return Ok(());
            }
            let cause = "a checkpoint covered commits that were never seen in the log";
            return Err(self.missed(log_path, cause));
        }
        if self.is_for_backup {
            return self.note_end(boundary);
        }
        let Some(unlogged) = &mut self.unlogged else { return Ok(()) };
        if unlogged.was_written(file) {
            let Some(verdict) = unlogged.compare(&self.database, boundary, file)? else {
                return Err(self.changed_unlogged());
            };
            self.backlog.push(Message::Unless(verdict, self.changed_unlogged()));
            // VACUUM keeps the contents and moves the root pages.
            let base = self.take_base()?;
            self.backlog.push(Message::NewGeneration(base));
        }
        let Some(unlogged) = &mut self.unlogged else { return Ok(()) };
        if salt.is_some() || unlogged.fingerprint_became_ready(&self.database, boundary)? {
            let mut anchor = Position::at_base(boundary, salt);
            anchor.fingerprint = unlogged.fingerprint();
            self.backlog.push(Message::Anchor(anchor));
        }
        Ok(())
    }

    fn changed_unlogged(&self) -> HistoryError {
        let cause = "the database file changed without a frame in its log";
        HistoryError::gap(&self.database.path, cause)
    }

    /// The gap for a checkpoint that was not watched, with the reason if the files show one.
    fn missed(&self, path: &Path, cause: &str) -> HistoryError {
        if self.has_bypassed_wal {
            return self.bypassed_wal(ErrorKind::Gap, cause);
        }
        HistoryError::new(ErrorKind::Gap, path, cause, Remedy::TakeSnapshotOrHoldCheckpoints)
    }

    fn bypassed_wal(&self, kind: ErrorKind, event: &str) -> HistoryError {
        let cause = format!(
            "{event}, and the WAL beside the database took no part. Either the file was overwritten while it was \
             followed, or the application opens it through a symbolic link and has its WAL beside that"
        );
        let remedy = "give the link's path if there is one, and start again from a snapshot";
        HistoryError::new(kind, &self.database.path, cause, remedy)
    }

    fn no_longer_there(&self, how: &str) -> HistoryError {
        let cause = format!("the database was {how} while it was followed");
        HistoryError::diverged(&self.database.path, cause)
    }

    /// Turns an error into a plainer one if the database was removed, replaced or overwritten.
    pub(super) fn explain(&self, error: HistoryError) -> HistoryError {
        let Some((known, Stamp { file, .. })) = self.newest.file.zip(self.database.stamp().ok())
        else {
            return error;
        };
        let is_unreadable = error.path() == self.database.path
            && matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Key | ErrorKind::Io);
        let past_wal = self.database.was_written_past_wal(&self.newest);
        match file {
            None => self.no_longer_there("removed"),
            Some(now) if !now.is_same_file(&known) => self.no_longer_there(REPLACED),
            // A checkpoint never leaves the file unreadable, so something else wrote it.
            Some(_) if is_unreadable && (self.has_bypassed_wal || past_wal != Some(false)) => {
                self.bypassed_wal(ErrorKind::Diverged, "the file was written")
            }
            Some(now) if is_unreadable && now.len < known.len => {
                self.no_longer_there("overwritten")
            }
            Some(_) => return error,
        }
        .caused_by(error)
    }
}
