//! Why a request failed, in words that hold no secret, and whether trying again may help.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::{fmt, iter};

use object_store::client::{HttpError, HttpErrorKind};
use reqwest::StatusCode;
use reqwest::header::HeaderMap;

#[derive(Debug)]
pub(super) struct Failure {
    /// Its host and port.
    pub(super) server: String,
    pub(super) cause: Cause,
}

#[derive(Debug)]
pub(super) enum Cause {
    Silent,
    Unreachable(String),
    Untrusted(String),
    TooLong,
    Refused { status: StatusCode, code: String, region: Option<String> },
}

impl Cause {
    /// Takes only the error code from the body. The rest may echo the request's credentials.
    pub(super) fn refused(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let word = |text: &str| -> String {
            let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || ".-".contains(*letter);
            text.chars().take_while(is_plain).take(64).collect()
        };
        let body = String::from_utf8_lossy(body);
        let code = body.split_once("<Code>").map(|(_, rest)| word(rest)).unwrap_or_default();
        // Azure has it in a header too, which is all that some answers have.
        let code =
            headers.get("x-ms-error-code").and_then(|it| it.to_str().ok()).map_or(code, word);
        let region = headers.get("x-amz-bucket-region").and_then(|region| region.to_str().ok());
        Self::Refused { status, code, region: region.map(word) }
    }
}

impl From<HttpError> for Cause {
    fn from(error: HttpError) -> Self {
        let root = causes(&error).last().unwrap_or(&error);
        match root.downcast_ref() {
            Some(rustls::Error::InvalidCertificate(_) | rustls::Error::InvalidMessage(_)) => {
                Self::Untrusted(root.to_string())
            }
            _ if error.kind() == HttpErrorKind::Timeout => Self::Silent,
            _ => Self::Unreachable(root.to_string()),
        }
    }
}

impl Failure {
    pub(super) fn within(error: &object_store::Error) -> Option<&Self> {
        causes(error).find_map(|cause| cause.downcast_ref())
    }

    pub(super) fn is_past_the_end(&self) -> bool {
        matches!(self.cause, Cause::Refused { status: StatusCode::RANGE_NOT_SATISFIABLE, .. })
    }

    pub(super) fn may_pass(&self) -> bool {
        matches!(self.meaning().0, ErrorKind::TimedOut | ErrorKind::ConnectionRefused)
    }

    /// The kind, and what a refusal means.
    fn meaning(&self) -> (ErrorKind, &'static str) {
        let (status, code) = match &self.cause {
            Cause::Silent => return (ErrorKind::TimedOut, ""),
            Cause::Unreachable(_) => return (ErrorKind::ConnectionRefused, ""),
            Cause::Untrusted(_) | Cause::TooLong => return (ErrorKind::InvalidData, ""),
            Cause::Refused { status, code, .. } => (status.as_u16(), code.as_str()),
        };
        match (status, code) {
            // Only the server's own word counts as an absence. A wrong address gives 404 too.
            (404, "NoSuchKey" | "BlobNotFound") => (ErrorKind::NotFound, "there is no such object"),
            (_, "NoSuchBucket" | "ContainerNotFound") => {
                (ErrorKind::InvalidInput, "the bucket does not exist")
            }
            (304 | 412, _) | (409, "BlobAlreadyExists") => {
                (ErrorKind::AlreadyExists, "the object exists already")
            }
            (301 | 307, _) | (_, "AuthorizationHeaderMalformed") => {
                (ErrorKind::InvalidInput, "AWS_REGION must name the bucket's region")
            }
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken" | "RequestTimeTooSkewed") => {
                (ErrorKind::PermissionDenied, why_denied(code))
            }
            (409, "BlobArchived") => {
                (ErrorKind::PermissionDenied, why_denied("InvalidObjectState"))
            }
            (501, _) => (ErrorKind::Unsupported, "the server may lack conditional writes"),
            // 409 is a rival write under way, which may yet fail.
            (408 | 409 | 429 | 500.., _) | (_, "RequestTimeout" | "NoSuchUpload") => {
                (ErrorKind::TimedOut, "the server cannot do it now")
            }
            _ => (ErrorKind::Other, "the request was refused"),
        }
    }
}

fn why_denied(code: &str) -> &'static str {
    match code {
        "RequestTimeTooSkewed" => "this machine's clock is wrong",
        "InvalidObjectState" => {
            "the object is in cold storage, such as Glacier, and has to be brought back from there first"
        }
        "InvalidAccessKeyId" => "the server does not know the key id of these credentials",
        "SignatureDoesNotMatch" | "AuthenticationFailed" => {
            "the secret key of the credentials is wrong"
        }
        "ExpiredToken" | "InvalidToken" => {
            "the session token of the credentials is wrong or has expired"
        }
        "AccessDenied" | "" => {
            "the credentials, the bucket's policy, Object Lock or a KMS key do not allow this"
        }
        "AllAccessDisabled" | "AccountProblem" | "NotSignedUp" | "InvalidPayer" => {
            "the provider has blocked the account or the bucket"
        }
        "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded" => "the bucket's quota is used up",
        _ if code.starts_with("KMS.") => "the bucket's KMS key cannot be used",
        _ => "the server forbids it",
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = &self.server;
        match &self.cause {
            Cause::Silent => write!(f, "{server} did not answer in time"),
            Cause::Unreachable(cause) => write!(f, "cannot reach {server}: {cause}"),
            Cause::Untrusted(cause) => write!(f, "TLS with {server} failed: {cause}"),
            Cause::TooLong => write!(f, "{server} sent far more than was asked for"),
            Cause::Refused { status, code, region } => {
                write!(f, "{} ({server} answered {status}", self.meaning().1)?;
                if !code.is_empty() {
                    write!(f, ", {code}")?;
                }
                if let Some(region) = region {
                    write!(f, ", region {region}")?;
                }
                f.write_str(")")
            }
        }
    }
}

impl Error for Failure {}

/// object_store repeats any request that fails with the kind `Request`, and none with `Unknown`.
impl From<Failure> for HttpError {
    fn from(failure: Failure) -> Self {
        let kind = if failure.may_pass() { HttpErrorKind::Request } else { HttpErrorKind::Unknown };
        Self::new(kind, failure)
    }
}

pub(super) fn to_io(error: &object_store::Error, lack_of_keys: Option<&str>) -> io::Error {
    let Some(failure) = Failure::within(error) else {
        return io::Error::other(format!("the request failed: {error}"));
    };
    let hint = match (failure.meaning().0, lack_of_keys) {
        (ErrorKind::NotFound | ErrorKind::AlreadyExists, _) | (_, None) => String::new(),
        (_, Some(lack)) => format!(". {lack}, so this machine's role was asked for"),
    };
    io::Error::new(failure.meaning().0, format!("{failure}{hint}"))
}

/// An error and all that led to it. `io::Error::source` would skip the error that it wraps.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}
