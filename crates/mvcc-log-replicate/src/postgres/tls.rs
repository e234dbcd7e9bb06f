//! libpq's `sslmode`, on rustls.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, SupportedProtocolVersion};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::certificates::{Verifier, provider};
use super::parameters::in_home;
use crate::error::Fault;
use crate::net::Url;

const SYSTEM_ROOTS: &str = "system";

/// `sslmode`, from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Security {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Security {
    pub(super) fn of(url: &Url) -> Result<Self, String> {
        // Two older spellings, which `sslmode` outranks.
        let is_required = url.get("requiressl").is_some_and(|flag| flag.starts_with('1'))
            || url.get("ssl") == Some("true");
        let mode = url.get("sslmode").or(is_required.then_some("require"));
        let security = Self::named(mode, url.get("sslrootcert") == Some(SYSTEM_ROOTS))?;
        if url.get("sslnegotiation") == Some("direct") && security < Self::Require {
            return Err(
                "sslnegotiation=direct cannot fall back to plain text; add sslmode=require".into(),
            );
        }
        Ok(security)
    }

    fn named(mode: Option<&str>, has_system_roots: bool) -> Result<Self, String> {
        match (mode, has_system_roots) {
            (Some("verify-full"), _) | (None, true) => Ok(Self::VerifyFull),
            (_, true) => Err("anyone can get a certificate under sslrootcert=system; use sslmode=verify-full".into()),
            (Some("disable"), _) => Ok(Self::Disable),
            (None | Some("allow" | "prefer"), _) => Ok(Self::Prefer),
            (Some("require"), _) => Ok(Self::Require),
            (Some("verify-ca"), _) => Ok(Self::VerifyCa),
            _ => Err("its sslmode is unknown; use disable, allow, prefer, require, verify-ca or verify-full".into()),
        }
    }
}

pub(super) fn connector(url: &Url, security: Security) -> Result<MakeRustlsConnect, Fault> {
    let file = |name: &str, default: &str| {
        let path = url.get(name).map(PathBuf::from).or_else(|| in_home(default));
        path.filter(|_| security != Security::Disable)
    };
    let trusted = match (file("sslrootcert", ".postgresql/root.crt"), security) {
        (_, Security::Disable | Security::Prefer) | (None, Security::Require) => None,
        (Some(path), _) if path != Path::new(SYSTEM_ROOTS) => {
            Some(pem_items(&path, "no certificate")?)
        }
        (_, Security::VerifyFull) => Some(rustls_native_certs::load_native_certs().certs),
        _ => {
            return Err(Fault::refused("sslmode=verify-ca needs a root certificate")
                .advise("give sslrootcert=FILE"));
        }
    };
    let lists: Vec<CertificateRevocationListDer<'_>> = match file("sslcrl", ".postgresql/root.crl")
    {
        Some(path) if trusted.is_some() => pem_items(&path, "no revocation list")?,
        Some(_) if url.get("sslcrl").is_some() => {
            return Err(Fault::refused("sslcrl (PGSSLCRL) is set, but no certificate is verified")
                .advise(
                    "give sslmode=verify-ca or verify-full and sslrootcert=FILE, or unset it",
                ));
        }
        _ => Vec::new(),
    };
    let provider = provider();
    let verifier = Verifier::new(trusted, lists, security == Security::VerifyFull)?;
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions(url))
        .map_err(|_| {
            Fault::refused("its range of TLS versions has neither 1.2 nor 1.3")
                .advise("raise ssl_max_protocol_version")
        })?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let identity = (
        file("sslcert", ".postgresql/postgresql.crt")
            .filter(|_| url.get("sslcertmode") != Some("disable")),
        file("sslkey", ".postgresql/postgresql.key"),
    );
    let mut config = match identity {
        (Some(certificate), Some(key)) => {
            // The parser's error may quote the file.
            let secret = PrivateKeyDer::from_pem_file(&key)
                .map_err(|_| unreadable(&key, "no unencrypted key"))?;
            let signer = provider.key_provider.load_private_key(secret);
            // The usual constructor would parse the certificate, and refuse one of version 1.
            let pair = CertifiedKey::new(
                pem_items(&certificate, "no certificate")?,
                signer.map_err(|cause| unreadable(&key, cause))?,
            );
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair)))
        }
        (Some(_), None) => {
            return Err(
                Fault::refused("the client certificate has no key").advise("give sslkey=FILE")
            );
        }
        (None, _) => builder.with_no_client_auth(),
    };
    // A server demands this under `sslnegotiation=direct`.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    config.enable_sni = url.get("sslsni") != Some("0");
    Ok(MakeRustlsConnect::new(config))
}

/// libpq's names of the versions sort as the versions do.
fn versions(url: &Url) -> Vec<&'static SupportedProtocolVersion> {
    let is_allowed = |name: &str| {
        url.get("ssl_min_protocol_version").is_none_or(|lowest| lowest <= name)
            && url.get("ssl_max_protocol_version").is_none_or(|highest| name <= highest)
    };
    let known = [("TLSv1.3", &TLS13), ("TLSv1.2", &TLS12)];
    known.into_iter().filter(|(name, _)| is_allowed(name)).map(|(_, version)| version).collect()
}

fn pem_items<T: PemObject>(path: &Path, lack: &str) -> Result<Vec<T>, Fault> {
    let text = std::fs::read(path).map_err(|cause| unreadable(path, cause))?;
    let found = T::pem_slice_iter(&text).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| unreadable(path, lack))
}

fn unreadable(path: &Path, cause: impl Display) -> Fault {
    Fault::refused(format_args!("cannot use {}: {cause}", path.display())).advise("give a PEM file")
}
