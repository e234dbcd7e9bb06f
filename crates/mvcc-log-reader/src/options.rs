use mvcc_log_crypto::{Cipher, Key};

/// How to read a log.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ReaderOptions {
    /// The key of an encrypted log. Without a `cipher`, an unencrypted log is read all the same.
    pub key: Option<Key>,
    /// The cipher, if it is known; otherwise it is found by trial. Naming one refuses an unencrypted log.
    pub cipher: Option<Cipher>,
    /// Bounds on memory.
    pub limits: Limits,
}

impl ReaderOptions {
    /// No key, and the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the key.
    pub fn with_key(self, key: Key) -> Self {
        Self { key: Some(key), ..self }
    }
}

/// What a reader holds in memory at most, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// A frame from a pipe, which cannot be read twice. 512 MiB by default.
    pub pipe_frame: u64,
    /// A frame's extension block. 8 MiB by default, and never more than 4 GiB.
    pub metadata: u64,
    /// One op. 2 GiB by default, which is above SQLite's largest row.
    pub op: u64,
    /// A larger frame in a file is not refused but streamed, at the cost of reading it again. 2 MiB by default.
    pub buffered_frame: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { pipe_frame: 512 << 20, metadata: 8 << 20, op: 2 << 30, buffered_frame: 2 << 20 }
    }
}
