use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::{ErrorKind, ReplicateError, SqliteTarget, Target};

/// Where a built-in target is. It displays without any password.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Address {
    /// A SQLite file.
    Sqlite(PathBuf),
}

impl Address {
    /// A URL of a supported scheme, or else a path.
    pub fn parse(text: &OsStr) -> Result<Self, ReplicateError> {
        match text.to_str().and_then(|text| text.split_once("://")) {
            Some((scheme, _)) if scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
                Err(ReplicateError::new(
                    ErrorKind::Refused,
                    format_args!("{scheme}://"),
                    "this build has no such target",
                ))
            }
            _ => Ok(Self::Sqlite(text.into())),
        }
    }

    /// The file, if the target is one.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Sqlite(path) => Some(path),
        }
    }

    /// The target. Nothing is opened before its first use.
    pub fn target(&self) -> Box<dyn Target> {
        match self {
            Self::Sqlite(path) => Box::new(SqliteTarget::new(path)),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target().fmt(f)
    }
}
