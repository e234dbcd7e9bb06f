//! Judges a server's certificate as libpq does, which takes some that rustls by itself would not.

use std::sync::{Arc, LazyLock};

use p521::ecdsa::signature::Verifier as _;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, CertificateRevocationListDer, InvalidSignature,
    ServerName, SignatureVerificationAlgorithm, UnixTime, alg_id,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use crate::error::Fault;

/// ring's algorithms, and P-521, which it lacks.
pub(super) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        const P521_ONLY: &[&dyn SignatureVerificationAlgorithm] = &[&P521];
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds without cmake"
        )]
        let mut provider = rustls::crypto::ring::default_provider();
        let WebPkiSupportedAlgorithms { all, mapping } =
            &mut provider.signature_verification_algorithms;
        *all = [*all, P521_ONLY].concat().leak();
        *mapping =
            [*mapping, &[(SignatureScheme::ECDSA_NISTP521_SHA512, P521_ONLY)]].concat().leak();
        provider.into()
    });
    PROVIDER.clone()
}

#[derive(Debug)]
struct P521;

impl SignatureVerificationAlgorithm for P521 {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        p521::ecdsa::VerifyingKey::from_sec1_bytes(key)
            .and_then(|key| key.verify(message, &p521::ecdsa::Signature::from_der(signature)?))
            .or(Err(InvalidSignature))
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_SHA512
    }
}

#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` where the mode asks for encryption only.
    trust: Option<Trust>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct Trust {
    chains: Arc<WebPkiServerVerifier>,
    /// Certificates that are taken as the server's own. None is, if it might have been revoked.
    pinned: Vec<CertificateDer<'static>>,
}

impl Verifier {
    pub(super) fn new(
        trusted: Option<Vec<CertificateDer<'static>>>,
        revoked: Vec<CertificateRevocationListDer<'static>>,
        checks_name: bool,
    ) -> Result<Self, Fault> {
        let trust = trusted.map(|trusted| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted.iter().cloned());
            let pinned = if revoked.is_empty() { trusted } else { Vec::new() };
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider())
                .with_crls(revoked)
                .enforce_revocation_expiration()
                .build()
                .map(|chains| Trust { chains, pinned })
        });
        let trust = trust.transpose().map_err(|cause| {
            Fault::refused(format_args!("cannot verify certificates: {cause}"))
                .advise("check sslrootcert, and that sslcrl holds lists of version 2")
        })?;
        Ok(Self { trust, checks_name, algorithms: provider().signature_verification_algorithms })
    }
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
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(end_entity)?;
        match trust.chains.verify_server_cert(end_entity, intermediates, name, &[], now) {
            // The name is checked last, so the chain is good.
            Ok(_)
            | Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. })) => {}
            // A self-signed certificate that is its own root, which rustls refuses for being an authority's.
            Err(Error::InvalidCertificate(CertificateError::Other(_)))
                if trust.pinned.iter().any(|root| root == end_entity) => {}
            Err(error) => return Err(error),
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
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        // In TLS 1.2 a scheme does not name the curve, so it may stand for several algorithms.
        let key = public_key(certificate)?.subject_public_key;
        let of_scheme =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        of_scheme
            .flat_map(|(_, algorithms)| *algorithms)
            .find_map(|one| one.verify_signature(key.raw_bytes(), message, signed.signature()).ok())
            .map(|()| HandshakeSignatureValid::assertion())
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(certificate)?.to_der().or(Err(CertificateError::BadEncoding))?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// rustls reads only certificates of version 3, and `openssl x509 -req` makes version 1.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoOwned, Error> {
    if let Ok(parsed) = ParsedCertificate::try_from(certificate) {
        let key = SubjectPublicKeyInfoOwned::from_der(&parsed.subject_public_key_info());
        return key.or(Err(CertificateError::BadEncoding.into()));
    }
    let parsed = Certificate::from_der(certificate).or(Err(CertificateError::BadEncoding))?;
    Ok(parsed.tbs_certificate.subject_public_key_info)
}
