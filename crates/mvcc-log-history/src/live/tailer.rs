//! Copies frames out of the live log. It checks checksums only, and needs no key for that.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use mvcc_log_format::{CommitTs, LogHeader, Position as LogPosition, Salt};
use mvcc_log_reader::{Frames, Input, Limits, LogEnd, ReadAt, ReadError};
use mvcc_log_store::present;

use super::backlog::{Backlog, Message};
use super::checkpoints::Checkpoints;
use super::{FrameRun, Tailed};
use crate::capture::{LogCopy, sound_end};
use crate::database::FileStamp;
use crate::spool::{Spool, Stretch};
use crate::{ErrorKind, HistoryError, HistoryOptions, Remedy};

const BATCH_LEN: u64 = 1 << 20;
/// Beyond this backlog, frames wait in a temporary file.
const MEMORY_BACKLOG: u64 = 12 << 20;
/// A temporary file is freed only as a whole, so a long backlog takes several.
const OVERFLOW_FILE_LEN: u64 = 32 << 20;

/// Frames that were read and not yet passed on.
struct Batch {
    bytes: Spool,
    /// Each frame's timestamp and end.
    frames: Vec<(CommitTs, LogPosition)>,
}

impl Batch {
    fn fill(&mut self, frames: &mut Frames<'_>) -> Result<Stop, HistoryError> {
        super::between_observations();
        while self.bytes.len() < BATCH_LEN {
            match frames.next_frame() {
                Ok(Some(frame)) => match frames.copy_frame(&frame, &mut self.bytes) {
                    Ok(()) => self.frames.push((frame.header.commit_ts, frame.end)),
                    Err(ReadError::Io { cause, .. }) => return Err(Spool::failed(cause)),
                    Err(error) => return Ok(Stop::Failed(error)),
                },
                Ok(None) => return Ok(Stop::End),
                Err(error) => return Ok(Stop::Failed(error)),
            }
        }
        Ok(Stop::Full)
    }
}

/// Why a batch ended.
enum Stop {
    Full,
    End,
    Failed(ReadError),
}

/// Reads the log in steps, and pushes what it finds to the backlog.
pub(super) struct Tailer {
    path: PathBuf,
    limits: Limits,
    pub(super) backlog: Arc<Backlog>,
    pub(super) checkpoints: Option<Checkpoints>,
    log: Option<(Frames<'static>, FileStamp)>,
    /// The end of what was passed on; `None` until this generation has a salt.
    position: Option<LogPosition>,
    /// The temporary file in which frames wait, and its length.
    overflow: Option<(Arc<File>, u64)>,
    /// For a backup: the log's stamp before a step that ended at this position.
    settled: Option<(FileStamp, LogPosition)>,
    /// Where the sound frames ended when the log was last found damaged before the position.
    damaged_at: Option<Option<LogPosition>>,
    /// For a backup: the log's length while its cut is held, or has yet to be seen.
    held_cut: Option<u64>,
}

impl Tailer {
    pub(super) fn new(
        path: &Path,
        position: Option<LogPosition>,
        checkpoints: Option<Checkpoints>,
        options: &HistoryOptions,
    ) -> Self {
        Self {
            path: path.to_owned(),
            limits: options.reader.limits,
            backlog: checkpoints.as_ref().map(|it| it.backlog.clone()).unwrap_or_default(),
            checkpoints,
            log: None,
            position,
            overflow: None,
            settled: None,
            damaged_at: None,
            held_cut: None,
        }
    }

    /// The files to watch, with the log first.
    pub(super) fn files(&self) -> Vec<&Path> {
        let others = self.checkpoints.iter().flat_map(Checkpoints::files);
        std::iter::once(&*self.path).chain(others).collect()
    }

    /// The next step opens the log again, and checks that it still has the position.
    pub(super) fn close_log(&mut self) {
        self.log = None;
    }

    /// Passes on some of what the files show now; `false` if that was all.
    pub(super) fn step(&mut self) -> Result<bool, HistoryError> {
        self.try_step().map_err(|error| match &self.checkpoints {
            Some(checkpoints) => checkpoints.explain(error),
            None => error,
        })
    }

    /// See [`Tail::look_before_cut`](super::Tail::look_before_cut). Call it after a step that found nothing more.
    pub(super) fn note_held_cut(&mut self) {
        let has_frames = self.position.is_some_and(|at| at != LogPosition::start(at.salt));
        if has_frames && self.checkpoints.as_ref().is_some_and(Checkpoints::is_ready_for_cut) {
            self.held_cut = self.settled.map(|(stamp, _)| stamp.len);
        }
    }

    /// Whether the cut that was held has yet to happen. The database is not looked at before that is settled.
    fn awaits_held_cut(&mut self) -> Result<bool, HistoryError> {
        let Some((len, position)) = self.held_cut.zip(self.position) else { return Ok(false) };
        let Some(log) = LogCopy::take(&self.path, true)? else { return Ok(true) };
        if log.salt != Some(position.salt) {
            self.checkpoints.iter_mut().for_each(Checkpoints::cross_held_cut);
            (self.log, self.position, self.damaged_at) = (None, None, None);
        } else if log.len <= len {
            return Ok(true);
        }
        // A log that has grown shows that the engine was killed, or that the call was on another file.
        self.held_cut = None;
        Ok(false)
    }

    fn try_step(&mut self) -> Result<bool, HistoryError> {
        if self.awaits_held_cut()? {
            return Ok(false);
        }
        let mut seen_before =
            self.checkpoints.as_ref().map(|checkpoints| checkpoints.newest.boundary);
        super::between_observations();
        let stamp = FileStamp::of(&self.path)?;
        let stop = match self.open_log(stamp)? {
            Ok(false) => return self.check_start(None).map(|()| false),
            Ok(true) => self.pass_on_batch(&mut seen_before)?,
            Err(error) => Stop::Failed(error),
        };
        let stop = match (stop, &mut self.checkpoints) {
            (
                Stop::Failed(damage @ ReadError::Corrupt { next_sound_frame: Some(_), .. }),
                Some(checkpoints),
            ) if checkpoints.is_for_backup => {
                checkpoints.note_damage(HistoryError::from_read(&self.path, damage));
                Stop::End
            }
            (stop, _) => stop,
        };
        if matches!(stop, Stop::End) && self.checkpoints.as_ref().is_some_and(|it| it.is_for_backup)
        {
            self.check_behind(stamp)?;
        }
        match (stop, &mut self.checkpoints, seen_before) {
            (Stop::Full, ..) => Ok(true),
            (Stop::End, Some(checkpoints), Some(boundary)) => {
                let end = self.log.as_ref().and_then(|(frames, _)| frames.end());
                if matches!(end, Some(LogEnd::Torn { .. })) {
                    checkpoints.check_torn_end(boundary)?;
                }
                checkpoints.note_end(boundary)?;
                Ok(checkpoints.newest.boundary != boundary)
            }
            (Stop::End, ..) => Ok(false),
            (Stop::Failed(ReadError::OtherGeneration), Some(checkpoints), _) => {
                checkpoints.cross(&self.path)?;
                (self.log, self.position, self.damaged_at) = (None, None, None);
                Ok(true)
            }
            (Stop::Failed(ReadError::OtherGeneration), None, _) => {
                let cause = "a checkpoint cut the log, and only the database file can show that nothing was missed";
                Err(HistoryError::gap(&self.path, cause))
            }
            (Stop::Failed(error), ..) => Err(HistoryError::from_read(&self.path, error)),
        }
    }

    /// Reads the log again if it was written and has not grown. An engine that recovers a damaged log ends it at the bad
    /// frame, and writes its next commits there, where no tail looks.
    fn check_behind(&mut self, stamp: Option<FileStamp>) -> Result<(), HistoryError> {
        let earlier = std::mem::replace(&mut self.settled, stamp.zip(self.position));
        let Some(((then, reached), (now, position))) = earlier.zip(self.settled) else {
            return Ok(());
        };
        if reached != position || then == now || now.len != then.len {
            return Ok(());
        }
        let Ok(file) = File::open(&self.path) else { return Ok(()) };
        // A checkpoint may cut the log under this, which the next step finds.
        let Ok((end, damage)) = sound_end(Arc::new(file), self.limits) else { return Ok(()) };
        let is_whole =
            end.is_some_and(|end| end.salt != position.salt || end.offset >= position.offset);
        if is_whole || FileStamp::of(&self.path)?.is_none_or(|after| after.len < now.len) {
            return Ok(());
        }
        let offset = end.map_or(0, |end| end.offset);
        if self.damaged_at.replace(end).is_some_and(|before| before != end) {
            let cause = format!("new frames have overwritten those before offset {offset}");
            return Err(HistoryError::diverged(&self.path, cause));
        }
        let damage = damage.map(HistoryError::reading(&self.path)).unwrap_or_else(|| {
            let cause = format!("the frame at offset {offset} was sound, and no longer is");
            HistoryError::new(ErrorKind::Corrupt, &self.path, cause, Remedy::InspectFrames)
        });
        self.backlog.tell_backup(Tailed::DamageBehind(damage));
        Ok(())
    }

    /// Whether the log has a header. The file is opened anew if another has taken its name.
    fn open_log(
        &mut self,
        stamp: Option<FileStamp>,
    ) -> Result<Result<bool, ReadError>, HistoryError> {
        let identity = stamp.map(|stamp| stamp.identity);
        if self.log.as_ref().map(|(_, stamp)| stamp.identity) != identity {
            self.log = None;
            if let Some(file) =
                present(File::open(&self.path)).map_err(HistoryError::io(&self.path))?
            {
                let stamp = FileStamp::new(&file.metadata().map_err(HistoryError::io(&self.path))?);
                let (frames, _) =
                    self.log.insert((Frames::new(Input::file(file), self.limits), stamp));
                if let Some(Err(error)) = self.position.map(|position| frames.resume(position)) {
                    return Ok(Err(error));
                }
            }
        }
        if self.position.is_some() {
            return Ok(self.log.as_ref().map(|_| true).ok_or(ReadError::OtherGeneration));
        }
        let header = self.log.as_mut().map_or(Ok(None), |(frames, _)| frames.header());
        let Some(header) = header.map_err(HistoryError::reading(&self.path))? else {
            return Ok(Ok(false));
        };
        self.check_start(Some(header.salt))?;
        self.position = Some(LogPosition::start(header.salt));
        Ok(Ok(true))
    }

    fn check_start(&mut self, salt: Option<Salt>) -> Result<(), HistoryError> {
        self.checkpoints
            .as_mut()
            .map_or(Ok(()), |checkpoints| checkpoints.check_start(salt, &self.path))
    }

    /// `seen_before` is a boundary that was seen before the batch ended, and this may find a later one.
    fn pass_on_batch(&mut self, seen_before: &mut Option<CommitTs>) -> Result<Stop, HistoryError> {
        let Some((frames, _)) = &mut self.log else { return Ok(Stop::End) };
        let mut batch = Batch { bytes: Spool::new(2 * BATCH_LEN as usize), frames: Vec::new() };
        let mut stop = batch.fill(frames)?;
        let header = frames.header().map_err(HistoryError::reading(&self.path))?;
        // Look for a checkpoint after reading the frames, so that none is passed on under outdated ids.
        if let Some(checkpoints) = &mut self.checkpoints {
            let mut stamp = checkpoints.database.stamp()?;
            if let Stop::End = stop
                && let Some(boundary) = checkpoints.glimpse(stamp)?
            {
                (*seen_before, stop) = (Some(boundary), batch.fill(frames)?);
                stamp = checkpoints.database.stamp()?;
            }
            checkpoints.refresh_as_of(stamp, false)?;
        }
        if let (Some(header), Some(start), false) = (header, self.position, batch.frames.is_empty())
        {
            self.publish(header, start, batch)?;
        }
        Ok(stop)
    }

    fn publish(
        &mut self,
        header: LogHeader,
        first: LogPosition,
        batch: Batch,
    ) -> Result<(), HistoryError> {
        let (bytes, stored_at) = self.store(batch.bytes).map_err(Spool::failed)?;
        let (mut start, mut end, mut highest) = (first, first, CommitTs(0));
        let (backlog, seen_at) = (self.backlog.clone(), SystemTime::now());
        let unwatched_since = backlog.unwatched_since(seen_at);
        let is_beside_wal =
            self.checkpoints.as_ref().is_some_and(|checkpoints| checkpoints.newest.wal.is_some());
        let mut pass_on = |end: LogPosition, highest: CommitTs, unseen_checkpoint| {
            let (offset, len) =
                (stored_at + start.offset - first.offset, end.offset - start.offset);
            if len > 0 {
                let bytes = Arc::new(Stretch { bytes: bytes.clone(), start: offset, len });
                backlog.push(Message::Frames(FrameRun {
                    wal: None,
                    header,
                    start,
                    end,
                    bytes,
                    highest,
                    seen_at,
                    unwatched_since,
                    is_beside_wal,
                    unseen_checkpoint,
                }));
            }
            start = end;
        };
        let mut unseen = None;
        for (commit_ts, frame_end) in batch.frames {
            if let Some(checkpoints) = &mut self.checkpoints {
                if let Some(base) = checkpoints.note_frame(commit_ts, &self.path).transpose() {
                    pass_on(end, std::mem::take(&mut highest), unseen);
                    backlog.push(Message::Rebase(base?));
                }
                unseen = checkpoints.unseen.clone();
            }
            (end, highest) = (frame_end, highest.max(commit_ts));
        }
        pass_on(end, highest, unseen);
        self.position = Some(end);
        Ok(())
    }

    /// Where the batch's bytes will wait, and their offset there.
    fn store(&mut self, bytes: Spool) -> io::Result<(Arc<dyn ReadAt>, u64)> {
        let Some(memory) = bytes.in_memory().filter(|_| self.backlog.bytes() > MEMORY_BACKLOG)
        else {
            self.overflow = None;
            return Ok((bytes.finish()?, 0));
        };
        let (file, length) =
            match self.overflow.take().filter(|&(_, length)| length < OVERFLOW_FILE_LEN) {
                Some(open) => open,
                None => (Arc::new(tempfile::tempfile()?), 0),
            };
        (&*file).write_all(memory)?;
        self.overflow = Some((file.clone(), length + memory.len() as u64));
        Ok((file, length))
    }
}
