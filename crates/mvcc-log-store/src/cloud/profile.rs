//! The profiles in AWS's shared files. No message repeats a line of those, since any may be a secret.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ini::{Ini, ParseOption};

use super::s3::{ENDPOINTS, has_role};
use super::settings::Variables;
use crate::present;

const MAX_FILE_LEN: u64 = 4 << 20;
const KEYS: [&str; 3] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
/// These give credentials through another program or service, which we do not ask.
const INDIRECT: [&str; 4] = ["role_arn", "credential_process", "sso_session", "sso_start_url"];

/// Adds the variables that the chosen profile stands for, where none is set already.
pub(super) fn fill_in(variables: &mut Variables) -> Result<(), String> {
    let named = variables.get("AWS_PROFILE").or(variables.get("AWS_DEFAULT_PROFILE")).cloned();
    let name = named.as_deref().unwrap_or("default");
    let has_credentials = variables.contains_key("AWS_ACCESS_KEY_ID") || has_role(variables);
    let Some(mut profile) = read_profile(name, variables)? else {
        return match named.filter(|_| !has_credentials) {
            Some(name) => {
                Err(format!("AWS's config and credentials files have no profile {name:?}"))
            }
            None => Ok(()),
        };
    };
    if !has_credentials {
        // The profile's own keys would be another identity than the role that it names.
        let is_used = |setting: &&str| {
            profile.contains_key(*setting)
                && (*setting == "role_arn" || !profile.contains_key(KEYS[0]))
        };
        if let Some(setting) = INDIRECT.into_iter().find(is_used) {
            return Err(format!(
                "the profile {name:?} gets its credentials by {setting}, which is not supported; set the \
                 variables that `aws configure export-credentials --format env` prints"
            ));
        }
        variables.extend(
            KEYS.iter().filter_map(|&key| Some((key.to_uppercase(), profile.remove(key)?))),
        );
    }
    let others: [(&str, &[&str]); 3] = [
        ("region", &["AWS_REGION", "AWS_DEFAULT_REGION"]),
        ("endpoint_url", &ENDPOINTS),
        ("ca_bundle", &["AWS_CA_BUNDLE"]),
    ];
    for (setting, names) in others {
        if !names.iter().any(|&name| variables.contains_key(name)) {
            variables.extend(profile.remove(setting).map(|value| (names[0].into(), value)));
        }
    }
    Ok(())
}

/// The profile's settings in both files, of which the credentials file counts more.
fn read_profile(
    name: &str,
    variables: &Variables,
) -> Result<Option<BTreeMap<String, String>>, String> {
    let home = variables.get("HOME").or(variables.get("USERPROFILE")).map(PathBuf::from);
    let mut profile = None::<BTreeMap<_, _>>;
    for (variable, usual) in
        [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
    {
        let given = variables.get(variable).map(PathBuf::from);
        let Some(path) = given.clone().or_else(|| Some(home.as_ref()?.join(".aws").join(usual)))
        else {
            continue;
        };
        let text = match present(read_text(&path)) {
            // A service often runs with the home folder of another user.
            Err(error) if given.is_none() && error.kind() == io::ErrorKind::PermissionDenied => {
                None
            }
            read => read.map_err(|cause| format!("cannot read {}: {cause}", path.display()))?,
        };
        let literally =
            ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
        let file =
            Ini::load_from_str_opt(&text.unwrap_or_default(), literally).map_err(|error| {
                format!("{}, line {}: this is no setting", path.display(), error.line)
            })?;
        let section_in = |section: &str| section.trim_start_matches("profile ").trim() == name;
        for (_, settings) in file.iter().filter(|(section, _)| section.is_some_and(section_in)) {
            let settings = settings.iter().filter(|(_, value)| !value.is_empty());
            let settings = settings.map(|(key, value)| (key.to_lowercase(), value.to_owned()));
            profile.get_or_insert_default().extend(settings);
        }
    }
    Ok(profile)
}

pub(super) fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_LEN {
        return Err(io::Error::other(format!("it is over the limit of {MAX_FILE_LEN} bytes")));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
