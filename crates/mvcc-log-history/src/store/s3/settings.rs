//! From a location and `AWS_*` variables to a client. No message repeats a value, since any may be a secret.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::path::Path as Key;
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use reqwest::Url;

use super::Client;
use super::transport::Connector;
use crate::HistoryError;

/// No new attempt is planned after this. The transport limits each attempt.
const RETRY_FOR: Duration = Duration::from_secs(5);
/// The first that is set counts.
const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];

/// The bucket and the prefix.
pub(super) fn parse_location(location: &Path) -> Result<(&str, Key), HistoryError> {
    let refuse = |cause| {
        let remedy = "write s3://BUCKET/PREFIX, with a server's address in AWS_ENDPOINT_URL and keys in \
                      AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
        HistoryError::unsupported(Path::new("s3://..."), cause, remedy)
    };
    let (_, rest) = (location.to_str().and_then(|text| text.split_once("://")))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("s3"))
        .ok_or_else(|| refuse("this is not an S3 URL in UTF-8"))?;
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if !bucket.starts_with(|first: char| first.is_ascii_alphanumeric()) || !is_name(bucket) {
        return Err(refuse("a bucket's name has only letters, digits, '.', '-' and '_'"));
    }
    if prefix.contains('?') {
        return Err(refuse("the URL takes no options"));
    }
    let prefix = Key::parse(prefix)
        .map_err(|_| refuse("the prefix has an empty part, '.', '..' or a control character"))?;
    Ok((bucket, prefix))
}

fn is_name(text: &str) -> bool {
    text.len() <= 255
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

pub(super) fn client(
    location: &Path,
    bucket: &str,
    variables: impl IntoIterator<Item = (String, String)>,
) -> Result<Client, HistoryError> {
    let refuse = |cause| HistoryError::unsupported(location, cause, "check the AWS_* variables");
    // A file of settings from Windows leaves a carriage return, and an empty variable means none.
    let variables: BTreeMap<_, _> = (variables.into_iter())
        .map(|(name, value)| (name, value.trim().to_owned()))
        .filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty())
        .collect();
    let options = ClientOptions::new().with_timeout_disabled();
    let mut builder = AmazonS3Builder::new().with_client_options(options);
    for (name, value) in &variables {
        let Ok(key) = name.to_ascii_lowercase().parse() else { continue };
        // object_store panics on what does not fit a header or a URL.
        if value.contains(char::is_control) || name.ends_with("REGION") && !is_name(value) {
            return Err(refuse(format!("{name} has a character that cannot be part of it")));
        }
        builder = builder.with_config(key, value);
    }
    if let Some((name, value)) = ENDPOINTS.iter().find_map(|name| variables.get_key_value(*name)) {
        let url = Url::parse(value).ok().filter(is_endpoint).ok_or_else(|| {
            refuse(format!("{name} must be like https://HOST:PORT, with no user or password"))
        })?;
        builder = builder
            .with_config(
                object_store::aws::AmazonS3ConfigKey::S3Endpoint,
                url.as_str().trim_end_matches('/'),
            )
            .with_allow_http(url.scheme() == "http");
    }
    let has_keys = variables.contains_key("AWS_ACCESS_KEY_ID");
    if has_keys != variables.contains_key("AWS_SECRET_ACCESS_KEY") {
        return Err(refuse(
            "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set".into(),
        ));
    }
    // It fails only if the application has chosen a provider already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(1), ..BackoffConfig::default() };
    let s3 = builder
        .with_bucket_name(bucket)
        .with_retry(RetryConfig { backoff, max_retries: 6, retry_timeout: RETRY_FOR })
        .with_disable_bulk_delete(true)
        .with_http_connector(Connector)
        .build()
        .map_err(|error| {
            // object_store quotes a value that it cannot parse. Short ones would match its own words.
            let values = variables.values().filter(|value| value.len() >= 6);
            let cause = values.fold(error.to_string(), |cause, value| cause.replace(value, "..."));
            refuse(format!("cannot set up S3: {cause}"))
        })?;
    Ok(Client { s3, has_keys })
}

fn is_endpoint(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
        && url.username().is_empty()
        && url.password().is_none()
        && url.query().is_none()
        && url.fragment().is_none()
}
