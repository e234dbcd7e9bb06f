//! The evidence that no frame was missed at a checkpoint.
//!
//! A checkpoint locks writers out, commits a new boundary B to the WAL, and only then cuts the log. So whoever sees
//! B, and afterwards reads the log to its end while it still has its salt, has read every frame that B covers.
//! If the boundary is still B once the log is cut, and again once it has a new salt, no other checkpoint came between.

use std::path::Path;
use std::time::{Duration, Instant};

use mvcc_log_format::{CommitTs, Salt};

use super::Message;
use super::backlog::Backlog;
use crate::capture::Capture;
use crate::database::{Base, FileStamp, LiveDatabase, Stamp};
use crate::{HistoryError, Position};

/// A log that stays empty this long gets a position by fingerprint, which costs a pass over the database.
const IDLE_BEFORE_FINGERPRINT: Duration = Duration::from_millis(50);

pub(crate) struct Checkpoints {
    database: LiveDatabase,
    single_writer: bool,
    /// The files' stamp when `newest` was read.
    seen: Option<Stamp>,
    newest: Base,
    /// The boundary of the base whose ids the consumer uses.
    in_use: CommitTs,
    /// The consumer has, or will get, every commit up to this boundary.
    covered: Option<CommitTs>,
    /// The highest commit timestamp that was read.
    highest: CommitTs,
    /// What shows writes made outside MVCC mode, while this generation has no frames.
    unlogged: Option<Unlogged>,
}

struct Unlogged {
    since: Instant,
    stamp: Option<FileStamp>,
    fingerprint: Option<u64>,
}

impl Checkpoints {
    /// `covered` is the boundary up to which the consumer needs nothing from the log.
    pub(crate) fn new(
        database: LiveDatabase,
        capture: &Capture,
        covered: Option<CommitTs>,
        single_writer: bool,
    ) -> Self {
        Self {
            database,
            single_writer,
            seen: None,
            newest: capture.base.clone(),
            in_use: capture.base.boundary,
            covered,
            highest: covered.unwrap_or_default(),
            unlogged: Some(Unlogged {
                since: Instant::now(),
                stamp: capture.stamp,
                fingerprint: capture.fingerprint,
            }),
        }
    }

    pub(super) fn files(&self) -> [&Path; 2] {
        [&self.database.path, &self.database.wal_path]
    }

    pub(super) fn boundary(&self) -> CommitTs {
        self.newest.boundary
    }

    /// Reads the boundary again if the files have changed. File times are coarse, so a decision passes `force`.
    pub(super) fn refresh(&mut self, force: bool) -> Result<(), HistoryError> {
        let stamp = self.database.stamp()?;
        if force || self.seen != Some(stamp) {
            let base = self.database.base()?;
            if base.boundary < self.newest.boundary {
                let (before, now) = (self.newest.boundary, base.boundary);
                return Err(HistoryError::diverged(
                    &self.database.path,
                    format!("its boundary went back from {before} to {now}"),
                ));
            }
            (self.newest, self.seen) = (base, Some(stamp));
        }
        Ok(())
    }

    /// Notes a frame, and returns the base to switch to before it, if it follows a checkpoint that left the log uncut.
    pub(super) fn note_frame(&mut self, commit_ts: CommitTs) -> Option<Base> {
        self.unlogged = None;
        self.highest = self.highest.max(commit_ts);
        (self.in_use < self.newest.boundary && commit_ts > self.newest.boundary).then(|| {
            self.in_use = self.newest.boundary;
            self.newest.clone()
        })
    }

    /// The log was read to its end, with its salt intact, after `boundary` was seen.
    pub(super) fn note_end(&mut self, boundary: CommitTs) {
        self.covered = Some(boundary);
    }

    /// Decides whether the consumer may go on after a cut.
    pub(super) fn cross(&mut self, log_path: &Path, backlog: &Backlog) -> Result<(), HistoryError> {
        self.refresh(true)?;
        let boundary = self.newest.boundary;
        if self.highest > boundary {
            let cause = format!(
                "the log was cut, and the database lacks commit {}, which was in it",
                self.highest
            );
            return Err(HistoryError::diverged(log_path, cause));
        }
        let passes_weaker_test = self.single_writer && self.highest == boundary;
        if self.covered != Some(boundary) && !passes_weaker_test {
            return Err(HistoryError::gap(
                log_path,
                "a checkpoint cut the log before its end was seen",
            ));
        }
        (self.covered, self.highest, self.in_use) = (Some(boundary), boundary, boundary);
        let stamp = FileStamp::of(&self.database.path)?;
        self.unlogged.get_or_insert(Unlogged { since: Instant::now(), stamp, fingerprint: None });
        tracing::info!(boundary = boundary.0, "crossed a checkpoint");
        backlog.push(Message::NewGeneration(self.newest.clone()));
        Ok(())
    }

    /// Checks that a log which was empty, and has this salt now or still none, starts from the consumer's state.
    pub(super) fn check_start(
        &mut self,
        salt: Option<Salt>,
        log_path: &Path,
        backlog: &Backlog,
    ) -> Result<(), HistoryError> {
        self.refresh(salt.is_some())?;
        let boundary = self.newest.boundary;
        if self.covered != Some(boundary) {
            return Err(HistoryError::gap(
                log_path,
                "a checkpoint covered commits that were never seen in the log",
            ));
        }
        let Some(unlogged) = &mut self.unlogged else { return Ok(()) };
        let stamp = FileStamp::of(&self.database.path)?;
        let was_written = stamp != unlogged.stamp;
        let wants_anchor = salt.is_none()
            && unlogged.fingerprint.is_none()
            && unlogged.since.elapsed() > IDLE_BEFORE_FINGERPRINT;
        if was_written || wants_anchor {
            // A pass that only serves the anchor gives way to new frames.
            let go_on = || was_written || log_path.metadata().map_or(true, |log| log.len() == 0);
            let (base, fingerprint) =
                self.database.read(|image, base| image.fingerprint(base, go_on).map(Some))?;
            if base.boundary != boundary || (was_written && fingerprint != unlogged.fingerprint) {
                return Err(HistoryError::gap(
                    &self.database.path,
                    "the database file changed without a frame in its log",
                ));
            }
            (unlogged.stamp, unlogged.fingerprint) = (stamp, fingerprint);
            if was_written {
                // VACUUM keeps the contents and moves the root pages.
                backlog.push(Message::NewGeneration(base));
            }
        }
        if salt.is_some() || (wants_anchor && unlogged.fingerprint.is_some()) {
            let fingerprint = unlogged.fingerprint;
            backlog.push(Message::Anchor(Position {
                fingerprint,
                ..Position::at_base(boundary, salt)
            }));
        }
        Ok(())
    }
}
