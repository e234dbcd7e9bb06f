use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::{Folder, Store};

/// How long a store waits for its server by default.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// The place of an archive.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// A folder, which need not exist.
    Folder(PathBuf),
    /// The objects directly under a prefix. The server and the credentials come from the cloud's usual variables.
    Bucket {
        /// Whose protocol it speaks.
        cloud: Cloud,
        /// The name of the bucket, or in Azure of the container.
        bucket: String,
        /// With no slash at either end; empty for the top of the bucket.
        prefix: String,
    },
}

/// A kind of object store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cloud {
    /// `s3://`, with the `AWS_*` variables.
    S3,
    /// `gs://`, with the `GOOGLE_*` variables.
    Google,
    /// `az://`, with the `AZURE_*` variables.
    Azure,
}

impl Cloud {
    const ALL: [Self; 3] = [Self::S3, Self::Google, Self::Azure];

    fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }

    fn usage(self) -> &'static str {
        match self {
            Self::S3 => {
                "write s3://BUCKET/PREFIX, with a server's address in AWS_ENDPOINT_URL and keys in AWS_ACCESS_KEY_ID and \
                 AWS_SECRET_ACCESS_KEY"
            }
            Self::Google => {
                "write gs://BUCKET/PREFIX, with a file of credentials in GOOGLE_APPLICATION_CREDENTIALS"
            }
            Self::Azure => {
                "write az://CONTAINER/PREFIX, with AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY"
            }
        }
    }
}

/// Why no archive can be at a place.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}; {remedy}")]
pub struct LocationError {
    /// The place, without any part that may be a secret.
    pub place: String,
    /// What is wrong.
    pub cause: String,
    /// What to do.
    pub remedy: &'static str,
}

impl Location {
    /// Reads a folder's path, or a URL with `s3`, `gs` or `az`, and refuses any other.
    pub fn parse(typed: &Path) -> Result<Self, LocationError> {
        let Some(scheme) = scheme(typed) else { return Ok(Self::Folder(typed.to_owned())) };
        // The rest of a URL may hold a password.
        let refuse = |cause: &str, remedy| {
            Err(LocationError { place: format!("{scheme}://..."), cause: cause.into(), remedy })
        };
        let Some(cloud) = Cloud::ALL.into_iter().find(|cloud| cloud.scheme() == scheme) else {
            let remedy = "give a folder, s3://BUCKET/PREFIX with the server's address in AWS_ENDPOINT_URL, \
                          gs://BUCKET/PREFIX or az://CONTAINER/PREFIX";
            return refuse("an archive cannot be kept at this kind of URL", remedy);
        };
        let remedy = cloud.usage();
        let Some((_, rest)) = typed.to_str().and_then(|text| text.split_once("://")) else {
            return refuse("this URL is not UTF-8", remedy);
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix = prefix.strip_prefix('/').unwrap_or(prefix);
        let prefix = prefix.strip_suffix('/').unwrap_or(prefix);
        let is_odd = |part: &str| ["", ".", ".."].contains(&part);
        if !bucket.starts_with(|first: char| first.is_ascii_alphanumeric()) || !is_name(bucket) {
            refuse("a bucket's name has only letters, digits, '.', '-' and '_'", remedy)
        } else if prefix.contains('?') {
            refuse("the URL takes no options", remedy)
        } else if prefix.contains(|letter: char| letter.is_ascii_control())
            || (!prefix.is_empty() && prefix.split('/').any(is_odd))
        {
            refuse("the prefix has an empty part, '.', '..' or a control character", remedy)
        } else {
            Ok(Self::Bucket { cloud, bucket: bucket.into(), prefix: prefix.into() })
        }
    }

    /// Whether this is a URL rather than a path, of a kind that [`parse`](Self::parse) knows or not.
    pub fn is_url(typed: &Path) -> bool {
        scheme(typed).is_some()
    }

    /// Whether it is reached over the network.
    pub fn is_remote(&self) -> bool {
        !matches!(self, Self::Folder(_))
    }

    /// The place of this name within it.
    pub fn join(&self, name: &str) -> Self {
        match self.clone() {
            Self::Folder(folder) => Self::Folder(folder.join(name)),
            Self::Bucket { cloud, bucket, prefix } => {
                let prefix = format!("{prefix}/{name}").trim_start_matches('/').to_owned();
                Self::Bucket { cloud, bucket, prefix }
            }
        }
    }

    /// The folder's path, or the URL.
    pub fn to_path(&self) -> PathBuf {
        if let Self::Folder(folder) = self { folder.clone() } else { self.to_string().into() }
    }

    /// The store there, whose new files get this Unix mode. Nothing is read yet.
    ///
    /// It waits up to ten minutes for a server that has stalled or is throttling.
    pub fn open(&self, mode: u32) -> Result<Arc<dyn Store>, LocationError> {
        self.open_with_patience(mode, PATIENCE)
    }

    /// Like [`open`](Self::open). With no patience it fails within seconds, for a caller who tries again by itself.
    #[cfg_attr(not(feature = "s3"), allow(unused_variables))]
    pub fn open_with_patience(
        &self,
        mode: u32,
        patience: Duration,
    ) -> Result<Arc<dyn Store>, LocationError> {
        match self {
            Self::Folder(path) => Ok(Arc::new(Folder::at(path).with_mode(mode))),
            #[cfg(feature = "s3")]
            Self::Bucket { cloud, bucket, prefix } => {
                let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
                let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
                Ok(Arc::new(
                    crate::Bucket::new(*cloud, bucket, prefix, variables)?.with_patience(patience),
                ))
            }
            #[cfg(not(feature = "s3"))]
            Self::Bucket { .. } => Err(LocationError {
                place: self.to_string(),
                cause: "this build has no support for object stores".into(),
                remedy: "use a build with the Cargo feature `s3`",
            }),
        }
    }

    /// The Unix mode for new files beside the segments that are there: no more open than any of them.
    pub fn mode_of_segments(&self) -> u32 {
        let Self::Folder(folder) = self else { return 0o600 };
        let files = std::fs::read_dir(folder).into_iter().flatten().flatten().take(16);
        let segments = files
            .filter(|file| file.path().extension().is_some_and(|extension| extension == "segment"));
        segments.map(|file| crate::private_mode(&file.path())).min().unwrap_or(0o600)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket { cloud, bucket, prefix } => {
                let slash = if prefix.is_empty() { "" } else { "/" };
                write!(f, "{}://{bucket}{slash}{prefix}", cloud.scheme())
            }
        }
    }
}

/// Whether it can be the name of a bucket or a region.
pub(crate) fn is_name(text: &str) -> bool {
    text.len() <= 255
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

/// A URL's scheme, in lower case. A single letter is a Windows drive.
fn scheme(typed: &Path) -> Option<String> {
    let text = typed.to_string_lossy();
    let (scheme, _) = text.split_once("://")?;
    let is_scheme = scheme.len() > 1
        && scheme.starts_with(|first: char| first.is_ascii_alphabetic())
        && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
    is_scheme.then(|| scheme.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_never_taken_for_a_folder() {
        for folder in ["backups", "s3:/bucket", "./s3://bucket", "C://backups"].map(Path::new) {
            assert_eq!(Location::parse(folder).unwrap(), Location::Folder(folder.into()));
        }
        for url in [
            "r2://bucket",
            "https://me:hunter2@host/a",
            "S3://me:hunter2/x@bucket/a",
            "s3://",
            "s3://me:hunter2@bucket",
            "s3://b/a?key=hunter2",
            "s3://b/a//b",
            "s3://b/../c",
        ] {
            let said = format!("{:?}", Location::parse(Path::new(url)).unwrap_err());
            assert!(said.contains("s3://BUCKET/PREFIX") && !said.contains("hunter2"), "{said}");
        }
    }
}
