//! From a bucket and `AWS_*` variables to a client.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, Checksum};
use object_store::{Certificate, ClientOptions};

use super::settings::{self, Variables};
use super::transport::Connector;
use super::{Client, profile};

/// The first that is set counts.
pub(super) const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];

/// The error is what is wrong with the variables.
pub(super) fn client(bucket: &str, mut variables: Variables) -> Result<Client, String> {
    profile::fill_in(&mut variables)?;
    variables.retain(|name, _| name.starts_with("AWS_"));
    let ca_bundle = variables.get("AWS_CA_BUNDLE").cloned();
    let certificates = ca_bundle.as_deref().map(certificates_in).transpose()?.unwrap_or_default();
    let options =
        certificates.into_iter().fold(settings::options(), ClientOptions::with_root_certificate);
    // A bucket with Object Lock takes no write without a checksum.
    let mut builder = AmazonS3Builder::new()
        .with_client_options(options)
        .with_checksum_algorithm(Checksum::SHA256);
    for (key, value) in settings::known(&variables, "AWS_")? {
        builder = builder.with_config(key, value);
    }
    if let Some(url) = settings::endpoint(&variables, &ENDPOINTS)? {
        builder = builder.with_allow_http(settings::is_http(Some(&url)));
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, url);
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
    let s3 = builder
        .with_bucket_name(bucket)
        .with_retry(settings::retries())
        .with_disable_bulk_delete(true)
        .with_http_connector(Connector { ca_bundle })
        .build()
        .map_err(|error| settings::explain(&error, &variables, "AWS_"))?;
    Ok(Client::new(s3, (!has_keys).then_some("Neither AWS_ACCESS_KEY_ID nor a profile gives keys")))
}

/// Whether object_store finds credentials by these variables before it asks EC2's metadata service.
pub(super) fn has_role(variables: &Variables) -> bool {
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
