use std::io;

use mvcc_log_format::FormatError;

/// Why a log cannot be read on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The operating system refused.
    #[error("cannot read at offset {offset}: {cause}")]
    #[non_exhaustive]
    Io {
        /// Where the read was to start.
        offset: u64,
        /// The system's error.
        #[source]
        cause: io::Error,
    },
    /// A bad header, a bad frame with sound frames after it, or bad contents under a good checksum.
    #[error("corrupt at offset {offset}: {cause}{}", sound_suffix(*.next_sound_frame))]
    #[non_exhaustive]
    Corrupt {
        /// Where the header or frame starts.
        offset: u64,
        /// What is wrong with it.
        cause: Corruption,
        /// Where a sound frame follows, if one was looked for.
        next_sound_frame: Option<u64>,
    },
    /// The log is encrypted and no key was given.
    #[error("the log is encrypted, and no key was given")]
    KeyMissing,
    /// The key, with the cipher if one was named, does not open the first frame.
    #[error("the key does not open the log: it is the wrong key or the wrong cipher")]
    WrongKey,
    /// A cipher was named, so an unauthenticated log is not trusted.
    #[error("the log is not encrypted, although a cipher is expected")]
    NotEncrypted,
    /// The log was cut or restarted under a new salt: the position belongs to another generation.
    #[error("the log is not the generation that the position belongs to")]
    OtherGeneration,
    /// The salt matches, but the frames before the position are not the ones that were read.
    #[error("the frame that ended at offset {offset} was overwritten or taken back")]
    #[non_exhaustive]
    Rewritten {
        /// The position's offset.
        offset: u64,
    },
    /// One of the [`Limits`](crate::Limits) was passed.
    #[error("{what} at offset {offset} is over the limit of {limit} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// Where the frame starts.
        offset: u64,
        /// What is too large.
        what: &'static str,
        /// The limit in force.
        limit: u64,
    },
}

/// What is wrong with a corrupt header or frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Corruption {
    /// The bytes break the format.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The key opens other chunks of this log, but not this one.
    #[error("an authentication tag does not match")]
    Authentication,
}

impl ReadError {
    #[doc(hidden)]
    #[cold]
    pub fn corrupt(offset: u64, cause: impl Into<Corruption>) -> Self {
        Self::Corrupt { offset, cause: cause.into(), next_sound_frame: None }
    }

    pub(crate) fn io(offset: u64) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { offset, cause }
    }
}

fn sound_suffix(next: Option<u64>) -> String {
    next.map(|offset| format!(", and a sound frame follows at offset {offset}")).unwrap_or_default()
}
