//! libpq's `sslmode`, on rustls.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::address::in_home;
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
        match (url.get("sslmode"), url.get("sslrootcert") == Some(SYSTEM_ROOTS)) {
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
        (Some(path), _) if path != Path::new(SYSTEM_ROOTS) => Some(certificates(&path)?),
        (_, Security::VerifyFull) => Some(rustls_native_certs::load_native_certs().certs),
        _ => {
            return Err(Fault::refused("sslmode=verify-ca needs a root certificate")
                .advise("give sslrootcert=FILE"));
        }
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().flatten().cloned());
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without cmake")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = Verifier {
        trusted,
        roots,
        checks_name: security == Security::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(Fault::failed)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let identity = (
        file("sslcert", ".postgresql/postgresql.crt"),
        file("sslkey", ".postgresql/postgresql.key"),
    );
    let config = match identity {
        (Some(certificate), Some(key)) => {
            // The parser's error may quote the file.
            let secret = PrivateKeyDer::from_pem_file(&key)
                .map_err(|_| unreadable(&key, "no unencrypted key"))?;
            builder
                .with_client_auth_cert(certificates(&certificate)?, secret)
                .map_err(|cause| unreadable(&key, cause))?
        }
        (Some(_), None) => {
            return Err(
                Fault::refused("the client certificate has no key").advise("give sslkey=FILE")
            );
        }
        (None, _) => builder.with_no_client_auth(),
    };
    Ok(MakeRustlsConnect::new(config))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Fault> {
    let text = std::fs::read(path).map_err(|cause| unreadable(path, cause))?;
    let found = CertificateDer::pem_slice_iter(&text).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| unreadable(path, "no certificate"))
}

fn unreadable(path: &Path, cause: impl Display) -> Fault {
    Fault::refused(format_args!("cannot use {}: {cause}", path.display())).advise("give a PEM file")
}

#[derive(Debug)]
struct Verifier {
    /// `None` where the mode asks for encryption only.
    trusted: Option<Vec<CertificateDer<'static>>>,
    roots: RootCertStore,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(end_entity)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // A self-signed certificate that is its own root, which rustls refuses for being an authority's.
            Err(Error::InvalidCertificate(CertificateError::Other(_)))
                if trusted.iter().any(|root| root == end_entity) => {}
            verdict => verdict?,
        }
        if self.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
