//! From a container and `AZURE_*` variables to a client.

use object_store::azure::MicrosoftAzureBuilder;

use super::Client;
use super::settings::{self, Variables};
use super::transport::Connector;

const ENDPOINTS: [&str; 2] = ["AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"];
/// object_store's name for each setting, the Azure CLI's, and that in a connection string.
const ALIASES: [(&str, &str, &str); 4] = [
    ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT", "AccountName"),
    ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY", "AccountKey"),
    ("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_TOKEN", "SharedAccessSignature"),
    ("AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_SERVICE_ENDPOINT", "BlobEndpoint"),
];

/// The error is what is wrong with the variables.
pub(super) fn client(container: &str, mut variables: Variables) -> Result<Client, String> {
    let connection = variables.get("AZURE_STORAGE_CONNECTION_STRING").cloned().unwrap_or_default();
    for (name, alias, field) in ALIASES {
        let mut fields = connection.split(';').filter_map(|part| part.trim().split_once('='));
        let in_connection =
            fields.find(|(key, _)| key.eq_ignore_ascii_case(field)).map(|(_, it)| it.to_owned());
        if let Some(value) = variables.get(alias).cloned().or(in_connection) {
            variables.entry(name.into()).or_insert(value);
        }
    }
    let endpoint = settings::endpoint(&variables, &ENDPOINTS)?;
    let options = settings::options().with_allow_http(settings::is_http(endpoint.as_deref()));
    let mut builder = MicrosoftAzureBuilder::new().with_client_options(options);
    for (key, value) in settings::known(&variables, "AZURE_")? {
        builder = builder.with_config(key, value);
    }
    if let Some(url) = &endpoint {
        builder = builder.with_endpoint(url.clone());
    }
    let api = builder
        .with_container_name(container)
        .with_retry(settings::retries())
        .with_http_connector(Connector { ca_bundle: None })
        .build()
        .map_err(|error| settings::explain(&error, &variables, "AZURE_"))?;
    let is_secret =
        |name: &&String| ["KEY", "TOKEN", "SECRET"].iter().any(|word| name.contains(word));
    let has_keys = variables.keys().filter(is_secret).any(|name| name.starts_with("AZURE_"));
    let mut client =
        Client::new(api, (!has_keys).then_some("No AZURE_* variable gives a key or a token"));
    // Azurite refuses the offset of a listing.
    client.takes_offsets = !settings::is_http(endpoint.as_deref());
    Ok(client)
}
