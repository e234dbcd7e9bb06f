//! From a bucket and `AWS_*` variables to a client. No message repeats a value, since any may be a secret.

use std::collections::BTreeMap;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use reqwest::Url;

use super::Client;
use super::transport::Connector;
use crate::location::is_name;

/// No new attempt is planned after this. The transport limits each attempt.
const RETRY_FOR: Duration = Duration::from_secs(5);
/// The first that is set counts.
const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];

/// The error is what is wrong with the variables.
pub(super) fn client(
    bucket: &str,
    variables: impl IntoIterator<Item = (String, String)>,
) -> Result<Client, String> {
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
            return Err(format!("{name} has a character that cannot be part of it"));
        }
        builder = builder.with_config(key, value);
    }
    if let Some((name, value)) = ENDPOINTS.iter().find_map(|name| variables.get_key_value(*name)) {
        let url = Url::parse(value).ok().filter(is_endpoint).ok_or_else(|| {
            format!("{name} must be like https://HOST:PORT, with no user or password")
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
        return Err("only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set".into());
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
            format!("cannot set up S3: {cause}")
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
