//! What the clouds' settings have in common. No message repeats a variable's value, since any may be a secret.

use std::collections::BTreeMap;
use std::time::Duration;

use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use reqwest::Url;

pub(super) type Variables = BTreeMap<String, String>;

/// No new attempt is planned after this. The transport limits each attempt.
const RETRY_FOR: Duration = Duration::from_secs(5);

/// A file of settings from Windows leaves a carriage return, and an empty variable means none.
pub(super) fn trimmed(variables: impl IntoIterator<Item = (String, String)>) -> Variables {
    let trimmed = variables.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
    trimmed.filter(|(_, value)| !value.is_empty()).collect()
}

pub(super) fn options() -> ClientOptions {
    // It fails only if the application has chosen a provider already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    ClientOptions::new().with_timeout_disabled()
}

pub(super) fn retries() -> RetryConfig {
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(1), ..BackoffConfig::default() };
    RetryConfig { backoff, max_retries: 6, retry_timeout: RETRY_FOR }
}

/// The variables that start with `prefix` and that object_store knows, under its keys.
pub(super) fn known<'v, K: std::str::FromStr>(
    variables: &'v Variables,
    prefix: &str,
) -> Result<Vec<(K, &'v str)>, String> {
    let mut known = Vec::new();
    for (name, value) in variables.iter().filter(|(name, _)| name.starts_with(prefix)) {
        let Ok(key) = name.to_ascii_lowercase().parse() else { continue };
        // object_store panics on what does not fit a header or a URL. One variable holds a file of JSON.
        if (value.contains(char::is_control) && name != "GOOGLE_SERVICE_ACCOUNT_KEY")
            || (name.ends_with("REGION") || name.ends_with("ACCOUNT_NAME"))
                && !crate::location::is_name(value)
        {
            return Err(format!("{name} has a character that cannot be part of it"));
        }
        known.push((key, &**value));
    }
    Ok(known)
}

/// The server's address in the first of these variables that is set, with no slash at its end.
pub(super) fn endpoint(variables: &Variables, names: &[&str]) -> Result<Option<String>, String> {
    let Some((name, value)) = names.iter().find_map(|name| variables.get_key_value(*name)) else {
        return Ok(None);
    };
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none()
    };
    match Url::parse(value).ok().filter(is_plain) {
        Some(url) => Ok(Some(url.as_str().trim_end_matches('/').to_owned())),
        None => Err(format!("{name} must be like https://HOST:PORT, with no user or password")),
    }
}

pub(super) fn is_http(endpoint: Option<&str>) -> bool {
    endpoint.is_some_and(|url| url.starts_with("http:"))
}

/// object_store quotes a value that it cannot parse. Short ones would match its own words.
pub(super) fn explain(error: &object_store::Error, variables: &Variables, prefix: &str) -> String {
    let own = variables.iter().filter(|(name, value)| name.starts_with(prefix) && value.len() >= 6);
    let cause = own.fold(error.to_string(), |cause, (_, value)| cause.replace(value, "..."));
    format!("cannot set up its client: {cause}")
}
