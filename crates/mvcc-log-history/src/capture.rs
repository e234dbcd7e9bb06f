//! One consistent look at a live database and its log.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::{LogHeader, Position as LogPosition, Salt};
use mvcc_log_reader::{Frames, Input, Limits, ReadAt, ReadError};
use mvcc_log_store::present;

use crate::database::{Base, Fingerprint, LiveDatabase, Look};
use crate::spool::{Spool, Stretch};
use crate::{DatabaseImage, HistoryError, Position, Warning};

/// A log up to this long is copied, so that a checkpoint cannot take it from a slow consumer. That is twice the
/// engine's default threshold; a longer log means that checkpoints are rare.
const COPIED_LOG_LEN: u64 = 8 << 20;
/// A database up to this long is copied to memory in one look. A longer one needs a `CopyUpdater`.
pub(crate) const SNAPSHOT_MEMORY: u64 = 8 << 20;

/// What is needed besides the schema.
#[derive(Clone, Copy)]
pub(crate) enum Need<'a> {
    Nothing,
    /// A private copy of the database: rows already passed on cannot be taken back for a retry.
    Snapshot,
    /// The fingerprint, if only that can show that this position still holds.
    ProofFor(&'a Position),
    /// The fingerprint, if the log is empty.
    Position,
}

pub(crate) struct Capture {
    pub(crate) look: Look,
    pub(crate) base: Base,
    pub(crate) log: LogCopy,
    /// The private copy of the database. It has pages only for [`Need::Snapshot`].
    pub(crate) image: DatabaseImage,
    pub(crate) fingerprint: Option<Fingerprint>,
}

impl Capture {
    pub(crate) fn take(database: &mut LiveDatabase, need: Need<'_>) -> Result<Self, HistoryError> {
        let (log_path, options) = (database.log_path.clone(), database.options.clone());
        let (_, capture) = database.read_until_some(|image, &look| {
            let (base, mut copy) = (image.base()?, Spool::new(SNAPSHOT_MEMORY as usize));
            if matches!(need, Need::Snapshot) {
                image.copy_to(&mut copy).map_err(Spool::failed)?;
            }
            let Some(log) = LogCopy::take(&log_path, options.follow)? else { return Ok(None) };
            let fingerprint = match need {
                Need::ProofFor(position)
                    if position.fingerprint.is_some()
                        && position.boundary == Some(base.boundary)
                        && position.log.is_none_or(|at| Some(at.salt) != log.salt) =>
                {
                    image.live_fingerprint(&base, position.fingerprint, || true)?
                }
                Need::Position if log.is_empty() && !options.follow => {
                    image.live_fingerprint(&base, None, || true)?
                }
                _ => None,
            };
            let image = image.over(copy.finish().map_err(Spool::failed)?);
            Ok(Some(Self { look, base, log, image, fingerprint }))
        })?;
        Ok(capture)
    }

    /// What is amiss with the files, although they can be read.
    pub(crate) fn warning(&self) -> Option<Warning> {
        if self.look.committed().is_some() && self.log.salt.is_none() {
            return Some(Warning::WalWithoutLog);
        }
        (!self.log.exists).then_some(Warning::LogMissing)
    }

    /// The position before the log's first frame.
    pub(crate) fn start(&self) -> Position {
        Position {
            fingerprint: self.fingerprint,
            ..Position::at_base(self.base.boundary, self.log.salt)
        }
    }
}

/// A log as it was at one moment.
pub(crate) struct LogCopy {
    pub(crate) exists: bool,
    pub(crate) salt: Option<Salt>,
    pub(crate) len: u64,
    pub(crate) bytes: Arc<dyn ReadAt>,
}

impl LogCopy {
    pub(crate) fn is_empty(&self) -> bool {
        self.len <= LogHeader::LEN as u64
    }

    /// `None` if the log was cut meanwhile. With `in_place`, the bytes stay in the file.
    pub(crate) fn take(path: &Path, in_place: bool) -> Result<Option<Self>, HistoryError> {
        let failed = HistoryError::io(path);
        let Some(file) = present(File::open(path)).map_err(&failed)? else {
            let bytes = Arc::new(Vec::new());
            return Ok(Some(Self { exists: false, salt: None, len: 0, bytes }));
        };
        let file = Arc::new(file);
        let salt = read_salt(&*file).map_err(&failed)?;
        let len = file.size().map_err(&failed)?;
        let bytes: Arc<dyn ReadAt> = if in_place || len > COPIED_LOG_LEN {
            Arc::new(Stretch { bytes: file.clone(), start: 0, len })
        } else {
            let mut copy = vec![0; len as usize];
            let length = file.read_fully_at(&mut copy, 0).map_err(&failed)?;
            copy.truncate(length);
            Arc::new(copy)
        };
        let is_uncut = read_salt(&*file).map_err(&failed)? == salt;
        Ok(is_uncut.then_some(Self { exists: true, salt, len, bytes }))
    }
}

/// Whether the frames of `log` lead through `at`.
pub(crate) fn passes(
    log: Arc<dyn ReadAt>,
    limits: Limits,
    at: LogPosition,
) -> Result<bool, ReadError> {
    match Frames::new(Input::file(log), limits).resume(at) {
        Err(ReadError::OtherGeneration | ReadError::Rewritten { .. }) => Ok(false),
        resumed => resumed.map(|()| true),
    }
}

/// Where the sound frames at the start of `log` end, as the engine would find on recovery, and what is wrong there.
pub(crate) fn sound_end(
    log: Arc<dyn ReadAt>,
    limits: Limits,
) -> Result<(Option<LogPosition>, Option<ReadError>), ReadError> {
    let (mut end, mut frames) = (None, Frames::new(Input::file(log), limits));
    let mut read = || {
        end = frames.header()?.map(|header| LogPosition::start(header.salt));
        while let Some(frame) = frames.next_frame()? {
            end = Some(frame.end);
        }
        Ok(())
    };
    match read() {
        Ok(()) => Ok((end, None)),
        Err(damage @ ReadError::Corrupt { .. }) => Ok((end, Some(damage))),
        Err(error) => Err(error),
    }
}

/// A bad header has no salt here; reading the log reports it.
fn read_salt(log: &dyn ReadAt) -> std::io::Result<Option<Salt>> {
    let mut bytes = [0; LogHeader::LEN];
    let length = log.read_fully_at(&mut bytes, 0)?;
    Ok(LogHeader::parse(&bytes[..length]).ok().flatten().map(|header| header.salt))
}
