//! Checks a server's certificate.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use crate::config::Authorities;

#[derive(Debug)]
pub(super) struct Verifier {
    /// With `None`, any certificate is accepted. The server must still hold its key.
    pub authorities: Option<Authorities>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

/// webpki reports this only once it has found the certificate's dates to be good.
fn is_for_an_authority(error: &Error) -> bool {
    matches!(error, Error::InvalidCertificate(CertificateError::Other(cause))
        if matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)))
}

fn has_no_names(error: &Error) -> bool {
    matches!(error, Error::InvalidCertificate(CertificateError::NotValidForNameContext { presented, .. })
        if presented.is_empty())
}

impl ServerCertVerifier for Verifier {
    /// `openssl req -x509` makes a certificate that calls itself an authority, and by default names no
    /// host. Such a one is accepted if it is itself among the authorities.
    fn verify_server_cert(
        &self,
        given: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(authorities) = &self.authorities else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(given)?;
        let is_listed = authorities.certificates.contains(given);
        let excuse = |result, is_excused: fn(&Error) -> bool| match result {
            Err(error) if is_listed && is_excused(&error) => Ok(()),
            result => result,
        };
        let (roots, algorithms) = (&authorities.roots, self.algorithms.all);
        let signed =
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms);
        excuse(signed, is_for_an_authority)?;
        excuse(verify_server_name(&parsed, name), has_no_names)?;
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
