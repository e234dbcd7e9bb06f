//! From a bucket and `GOOGLE_*` variables to a client.

use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};

use super::Client;
use super::settings::{self, Variables};
use super::transport::Connector;

/// The second is the one by which Google's own libraries find an emulator, to which they send no credentials.
const ENDPOINTS: [&str; 2] = ["GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"];
const CREDENTIALS: [&str; 3] =
    ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN"];

/// The error is what is wrong with the variables.
pub(super) fn client(bucket: &str, variables: Variables) -> Result<Client, String> {
    let endpoint = settings::endpoint(&variables, &ENDPOINTS)?;
    // A file of credentials can name a server too.
    let allows_http = settings::is_http(endpoint.as_deref());
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_client_options(settings::options().with_allow_http(allows_http));
    for (key, value) in settings::known(&variables, "GOOGLE_")? {
        builder = builder.with_config(key, value);
    }
    let has_keys = variables.keys().any(|name| CREDENTIALS.iter().any(|it| name.starts_with(it)));
    let is_emulated = variables.contains_key(ENDPOINTS[1]) && !has_keys;
    if let Some(url) = endpoint {
        builder = builder.with_config(GoogleConfigKey::BaseUrl, url);
    }
    if is_emulated {
        // Writes would ask the machine's metadata server for a token even with signing turned off.
        let none = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
        builder = builder.with_skip_signature(true).with_credentials(Arc::new(none));
    }
    let api = builder
        .with_bucket_name(bucket)
        .with_retry(settings::retries())
        .with_http_connector(Connector { ca_bundle: None })
        .build()
        // The parser's message can quote a private key.
        .map_err(|error| match has_keys {
            true => {
                "its credentials cannot be read, or are not those of a service account or a user"
                    .into()
            }
            false => settings::explain(&error, &variables, "GOOGLE_"),
        })?;
    Ok(Client::new(
        api,
        (!has_keys && !is_emulated).then_some("GOOGLE_APPLICATION_CREDENTIALS is not set"),
    ))
}
