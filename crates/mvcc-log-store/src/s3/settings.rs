//! From a bucket and `AWS_*` variables to a client. No message repeats a value, since any may be a secret.

use std::collections::BTreeMap;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, Checksum};
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};
use reqwest::Url;

use super::transport::Connector;
use super::{Client, profile};
use crate::location::is_name;

/// No new attempt is planned after this. The transport limits each attempt.
const RETRY_FOR: Duration = Duration::from_secs(5);
/// The first that is set counts.
pub(super) const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];

/// The error is what is wrong with the variables.
pub(super) fn client(
    bucket: &str,
    variables: impl IntoIterator<Item = (String, String)>,
) -> Result<Client, String> {
    // A file of settings from Windows leaves a carriage return, and an empty variable means none.
    let mut variables: BTreeMap<_, _> = (variables.into_iter())
        .map(|(name, value)| (name, value.trim().to_owned()))
        .filter(|(_, value)| !value.is_empty())
        .collect();
    profile::fill_in(&mut variables)?;
    variables.retain(|name, _| name.starts_with("AWS_"));
    let ca_bundle = variables.get("AWS_CA_BUNDLE").cloned();
    let certificates = ca_bundle.as_deref().map(certificates_in).transpose()?.unwrap_or_default();
    let options = ClientOptions::new().with_timeout_disabled();
    let options = certificates.into_iter().fold(options, ClientOptions::with_root_certificate);
    // A bucket with Object Lock takes no write without a checksum.
    let mut builder = AmazonS3Builder::new()
        .with_client_options(options)
        .with_checksum_algorithm(Checksum::SHA256);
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
    let is_set = |name| variables.get(name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if is_set("AWS_EC2_METADATA_DISABLED")
        && !(has_keys || has_role(&variables) || is_set("AWS_SKIP_SIGNATURE"))
    {
        return Err(
            "there are no credentials: neither AWS_ACCESS_KEY_ID nor a profile gives keys, and \
                    AWS_EC2_METADATA_DISABLED forbids asking for this machine's role"
                .into(),
        );
    }
    // It fails only if the application has chosen a provider already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(1), ..BackoffConfig::default() };
    let s3 = builder
        .with_bucket_name(bucket)
        .with_retry(RetryConfig { backoff, max_retries: 6, retry_timeout: RETRY_FOR })
        .with_disable_bulk_delete(true)
        .with_http_connector(Connector { ca_bundle })
        .build()
        .map_err(|error| {
            // object_store quotes a value that it cannot parse. Short ones would match its own words.
            let values = variables.values().filter(|value| value.len() >= 6);
            let cause = values.fold(error.to_string(), |cause, value| cause.replace(value, "..."));
            format!("cannot set up S3: {cause}")
        })?;
    Ok(Client::new(s3, has_keys))
}

/// Whether object_store finds credentials by these variables before it asks EC2's metadata service.
pub(super) fn has_role(variables: &BTreeMap<String, String>) -> bool {
    let ways: [&[&str]; 3] = [
        &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
        &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
        &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    ];
    ways.iter().any(|names| names.iter().all(|&name| variables.contains_key(name)))
}

fn certificates_in(file: &str) -> Result<Vec<Certificate>, String> {
    let pem = profile::read_text(file.as_ref())
        .map_err(|cause| format!("AWS_CA_BUNDLE: cannot read {file}: {cause}"))?;
    let certificates = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
    match certificates.is_empty() {
        true => Err(format!("AWS_CA_BUNDLE: {file} has no certificate in PEM form")),
        false => Ok(certificates),
    }
}

fn is_endpoint(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
        && url.username().is_empty()
        && url.password().is_none()
        && url.query().is_none()
        && url.fragment().is_none()
}
