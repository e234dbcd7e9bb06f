use std::fs::File;

use mvcc_log_crypto::Sealer;
use mvcc_log_format::{LogHeader, Position, Salt, Version};

use crate::recover::Survey;
use crate::{Commit, FrameEncoder, LogFile, SchemaContext, WriteError};

/// How to write a log.
#[derive(Debug, Clone, Default)]
pub struct WriterOptions {
    /// Encrypts every frame.
    sealer: Option<Sealer>,
}

impl WriterOptions {
    /// No encryption.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the sealer; `None` means no encryption.
    pub fn with_sealer(self, sealer: impl Into<Option<Sealer>>) -> Self {
        Self { sealer: sealer.into() }
    }
}

/// Appends frames to one log. It takes no lock: the caller sees to it that there is one writer.
///
/// A frame is [appended](Self::append), and then [accepted](Self::accept) or [discarded](Self::discard), with a
/// [`sync`](Self::sync) wherever the engine's durability needs one. [`commit`](Self::commit) does it all.
#[derive(Debug)]
pub struct LogWriter<F = File> {
    file: F,
    encoder: FrameEncoder,
    /// The version in the file's header; `None` while it has none.
    version: Option<Version>,
    /// The end of the accepted frames.
    accepted: Position,
    pending: Option<Position>,
    /// The file may hold bytes past the accepted end, which must go before anything is written or synced.
    doubtful_tail: bool,
    /// The offset up to which the file is known to be durable.
    synced: u64,
    poisoned: bool,
}

impl<F: LogFile> LogWriter<F> {
    /// Starts a log in an empty file. As in the engine, the header is written with the first frame.
    pub fn create(file: F, options: WriterOptions) -> Result<Self, WriteError> {
        if Survey::new(&file)?.len > 0 {
            return Err(WriteError::NotEmpty);
        }
        Self::open(file, options)
    }

    /// Goes on after a log's last sound frame. A torn tail is cut off before the next write. A corrupt log, or one
    /// written with another key, is refused untouched.
    pub fn open(file: F, options: WriterOptions) -> Result<Self, WriteError> {
        let survey = Survey::new(&file)?;
        let header = survey.header()?;
        let end = match header {
            Some(header) => survey.sound_end(header, options.sealer.as_ref())?,
            None => {
                let start = Position::start(random_salt()?);
                survey.require_torn_tail(start).map(|()| start)?
            }
        };
        let len = survey.len;
        Ok(Self::at(file, options, header, end, len))
    }

    /// Goes on at `position`, for an engine whose own recovery found the end. Whatever follows it is cut off before
    /// the next write.
    pub fn resume(file: F, options: WriterOptions, position: Position) -> Result<Self, WriteError> {
        let survey = Survey::new(&file)?;
        let header = survey.header()?.filter(|header| header.salt == position.salt);
        if header.is_none() || !survey.has_boundary(position)? {
            return Err(WriteError::PositionMismatch);
        }
        let len = survey.len;
        Ok(Self::at(file, options, header, position, len))
    }

    fn at(
        file: F,
        options: WriterOptions,
        header: Option<LogHeader>,
        end: Position,
        len: u64,
    ) -> Self {
        let mut writer = Self {
            file,
            encoder: FrameEncoder::new(options.sealer),
            version: header.map(|header| header.version),
            accepted: end,
            pending: None,
            doubtful_tail: false,
            // What an earlier writer left may never have been synced.
            synced: LogHeader::LEN as u64,
            poisoned: false,
        };
        writer.doubtful_tail = len > writer.accepted_len();
        writer
    }

    /// The end of the accepted frames.
    pub fn position(&self) -> Position {
        self.accepted
    }

    /// The length of the file without any pending frame: 0 until the header is written.
    pub fn accepted_len(&self) -> u64 {
        if self.version.is_some() { self.accepted.offset } else { 0 }
    }

    /// The file.
    pub fn file(&self) -> &F {
        &self.file
    }

    /// Appends, syncs and accepts one frame. After an error the commit is not in the log, unless the file also
    /// refused to have it cut off; it then goes before the next write, but a crash before that may keep it.
    pub fn commit(
        &mut self,
        commit: &Commit,
        schema: &(impl SchemaContext + ?Sized),
    ) -> Result<Position, WriteError> {
        self.append(commit, schema)?;
        self.sync()?;
        self.accept()
    }

    /// Writes a frame, which stays pending, and returns its end. A portable frame upgrades the log to version 3.
    pub fn append(
        &mut self,
        commit: &Commit,
        schema: &(impl SchemaContext + ?Sized),
    ) -> Result<Position, WriteError> {
        self.check_writable()?;
        let frame = self.encoder.encode(commit, schema, self.accepted)?;
        let wanted = if commit.portable { Version::V3 } else { Version::V2 };
        let written = put_header(
            &mut self.file,
            &mut self.version,
            LogHeader::new(wanted, self.accepted.salt),
        )
        .and_then(|()| {
            self.file
                .write_all_at(frame.bytes, self.accepted.offset)
                .map_err(WriteError::io("write"))
        });
        let end = frame.end;
        written.inspect_err(|_| self.abandon_tail())?;
        self.pending = Some(end);
        Ok(end)
    }

    /// Makes the pending frame part of the log, and returns its end.
    pub fn accept(&mut self) -> Result<Position, WriteError> {
        self.accepted = self.pending.take().ok_or(WriteError::NoFramePending)?;
        Ok(self.accepted)
    }

    /// Cuts the pending frame off, if there is one, so that no recovery finds it.
    pub fn discard(&mut self) -> Result<(), WriteError> {
        self.doubtful_tail |= self.pending.take().is_some();
        self.cut_doubtful_tail()
    }

    /// Makes everything written so far durable. A failure discards the pending frame; if accepted frames were
    /// waiting for this sync too, the writer refuses all but [`reset`](Self::reset) from then on.
    pub fn sync(&mut self) -> Result<(), WriteError> {
        if self.poisoned {
            return Err(WriteError::Poisoned);
        }
        self.cut_doubtful_tail()?;
        self.sync_file().inspect_err(|_| self.abandon_tail())?;
        self.synced = self.pending.unwrap_or(self.accepted).offset;
        Ok(())
    }

    /// Writes the header now, or upgrades it in place. A version never goes down.
    pub fn write_header(&mut self, version: Version) -> Result<(), WriteError> {
        self.check_writable()?;
        put_header(&mut self.file, &mut self.version, LogHeader::new(version, self.accepted.salt))
            .inspect_err(|_| self.abandon_tail())
    }

    /// Cuts the log to nothing and picks a new salt, as after a checkpoint. The cut is durable after the next sync.
    /// If it fails, the log goes on as it was.
    pub fn reset(&mut self) -> Result<(), WriteError> {
        let start = Position::start(random_salt()?);
        if let Err(cause) = self.file.truncate(0) {
            // The cut may have happened all the same, and then the old chain is gone.
            self.poisoned |= !self.file.size().is_ok_and(|size| size >= self.accepted_len());
            return Err(WriteError::io("cut")(cause));
        }
        (self.version, self.accepted, self.pending, self.synced) =
            (None, start, None, start.offset);
        (self.doubtful_tail, self.poisoned) = (false, false);
        Ok(())
    }

    fn check_writable(&mut self) -> Result<(), WriteError> {
        if self.poisoned {
            return Err(WriteError::Poisoned);
        }
        if self.pending.is_some() {
            return Err(WriteError::FramePending);
        }
        self.cut_doubtful_tail()
    }

    fn abandon_tail(&mut self) {
        (self.pending, self.doubtful_tail) = (None, true);
        // The first error is the one to report. If this fails too, the next call tries again.
        let _ = self.cut_doubtful_tail();
    }

    fn cut_doubtful_tail(&mut self) -> Result<(), WriteError> {
        if self.doubtful_tail {
            let length = self.accepted_len();
            self.file.truncate(length).map_err(WriteError::io("cut"))?;
            self.synced = self.synced.min(self.accepted.offset);
            self.sync_file()?;
            (self.doubtful_tail, self.synced) = (false, self.accepted.offset);
        }
        Ok(())
    }

    /// After a failed sync the system may drop the unsynced pages and report success the next time.
    fn sync_file(&mut self) -> Result<(), WriteError> {
        self.file.sync().map_err(|cause| {
            self.poisoned |= self.synced < self.accepted.offset;
            // The header may be among the pages that the system drops, so it is written again.
            self.version = self
                .version
                .and(Some(Version::V2).filter(|_| self.accepted.offset > LogHeader::LEN as u64));
            WriteError::io("sync")(cause)
        })
    }
}

fn put_header(
    file: &mut impl LogFile,
    stored: &mut Option<Version>,
    header: LogHeader,
) -> Result<(), WriteError> {
    if *stored < Some(header.version) {
        file.write_all_at(&header.encode(), 0).map_err(WriteError::io("write"))?;
        *stored = Some(header.version);
    }
    Ok(())
}

fn random_salt() -> Result<Salt, WriteError> {
    Ok(Salt(mvcc_log_crypto::random_u64()?))
}
