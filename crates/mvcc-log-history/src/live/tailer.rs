//! The thread that copies frames out of the live log. It checks checksums only, and needs no key for that.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_format::{CommitTs, LogHeader, Position as LogPosition, Salt};
use mvcc_log_reader::{Frames, Input, Limits, ReadAt, ReadError};

use super::backlog::{Backlog, Message};
use super::checkpoints::Checkpoints;
use super::mirror::Segment;
use super::watch::Watch;
use crate::database::{FileStamp, present};
use crate::spool::{Spool, Stretch};
use crate::{HistoryError, HistoryOptions};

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

/// Why a batch ended.
enum Stop {
    Full,
    End,
    Failed(ReadError),
}

pub(super) struct Tailer {
    path: PathBuf,
    limits: Limits,
    poll: Option<Duration>,
    backlog: Arc<Backlog>,
    checkpoints: Option<Checkpoints>,
    log: Option<(Frames<'static>, FileStamp)>,
    /// The end of what was passed on; `None` until this generation has a salt.
    position: Option<LogPosition>,
    overflow: Option<(Arc<File>, u64)>,
}

impl Tailer {
    pub(super) fn new(
        path: &Path,
        salt: Option<Salt>,
        checkpoints: Option<Checkpoints>,
        backlog: Arc<Backlog>,
        options: &HistoryOptions,
    ) -> Self {
        Self {
            path: path.to_owned(),
            limits: options.reader.limits,
            poll: options.poll,
            backlog,
            checkpoints,
            log: None,
            position: salt.map(LogPosition::start),
            overflow: None,
        }
    }

    pub(super) fn run(mut self) -> Result<(), HistoryError> {
        let mut files = vec![self.path.as_path()];
        files.extend(self.checkpoints.iter().flat_map(Checkpoints::files));
        let watch = Watch::new(&files, self.poll);
        self.catch_up()?;
        self.backlog.push(Message::CaughtUp);
        while !self.backlog.is_closed() {
            watch.wait();
            self.catch_up()?;
        }
        Ok(())
    }

    /// Passes on everything that the files show now.
    fn catch_up(&mut self) -> Result<(), HistoryError> {
        while !self.backlog.is_closed() {
            let seen_before = self.checkpoints.as_ref().map(Checkpoints::boundary);
            let stop = match self.open_log()? {
                Ok(false) => return self.check_start(None),
                Ok(true) => self.pass_on_batch()?,
                Err(error) => Stop::Failed(error),
            };
            match (stop, &mut self.checkpoints, seen_before) {
                (Stop::Full, ..) => {}
                (Stop::End, Some(checkpoints), Some(boundary)) => {
                    checkpoints.note_end(boundary);
                    if checkpoints.boundary() == boundary {
                        break;
                    }
                }
                (Stop::End, ..) => break,
                (Stop::Failed(ReadError::OtherGeneration), Some(checkpoints), _) => {
                    checkpoints.cross(&self.path, &self.backlog)?;
                    (self.log, self.position) = (None, None);
                }
                (Stop::Failed(ReadError::OtherGeneration), None, _) => {
                    let cause = "a checkpoint cut the log, and only the database file can show that nothing was missed";
                    return Err(HistoryError::gap(&self.path, cause));
                }
                (Stop::Failed(error), ..) => {
                    return Err(HistoryError::from_read(&self.path, error));
                }
            }
        }
        Ok(())
    }

    /// Whether the log has a header. The file is opened anew if another has taken its name.
    fn open_log(&mut self) -> Result<Result<bool, ReadError>, HistoryError> {
        let identity = FileStamp::of(&self.path)?.map(|stamp| stamp.identity);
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
            .map_or(Ok(()), |checkpoints| checkpoints.check_start(salt, &self.path, &self.backlog))
    }

    fn pass_on_batch(&mut self) -> Result<Stop, HistoryError> {
        let Some((frames, _)) = &mut self.log else { return Ok(Stop::End) };
        let mut batch = Batch { bytes: Spool::new(2 * BATCH_LEN as usize), frames: Vec::new() };
        let stop = loop {
            if batch.bytes.len() >= BATCH_LEN {
                break Stop::Full;
            }
            match frames.next_frame() {
                Ok(Some(frame)) => match frames.copy_frame(&frame, &mut batch.bytes) {
                    Ok(()) => batch.frames.push((frame.header.commit_ts, frame.end)),
                    Err(ReadError::Io { cause, .. }) => return Err(Spool::failed(cause)),
                    Err(error) => break Stop::Failed(error),
                },
                Ok(None) => break Stop::End,
                Err(error) => break Stop::Failed(error),
            }
        };
        let header = frames.header().map_err(HistoryError::reading(&self.path))?;
        // After the frames were read, so that none is passed on under ids that a checkpoint had changed before it.
        if let Some(checkpoints) = &mut self.checkpoints {
            checkpoints.refresh(false)?;
        }
        if let (Some(header), Some(start), false) = (header, self.position, batch.frames.is_empty())
        {
            self.publish(header, start, batch).map_err(Spool::failed)?;
        }
        Ok(stop)
    }

    fn publish(&mut self, header: LogHeader, first: LogPosition, batch: Batch) -> io::Result<()> {
        let (bytes, stored_at) = self.store(batch.bytes)?;
        let segment = |start: LogPosition, end: LogPosition| {
            let frames = Stretch {
                bytes: bytes.clone(),
                start: stored_at + start.offset - first.offset,
                len: end.offset - start.offset,
            };
            Message::Frames(Segment { header, start, frames: Arc::new(frames) })
        };
        let (mut start, mut end) = (first, first);
        for (commit_ts, frame_end) in batch.frames {
            if let Some(base) =
                self.checkpoints.as_mut().and_then(|checkpoints| checkpoints.note_frame(commit_ts))
            {
                self.backlog.push(segment(start, end));
                self.backlog.push(Message::Rebase(base));
                start = end;
            }
            end = frame_end;
        }
        self.backlog.push(segment(start, end));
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
