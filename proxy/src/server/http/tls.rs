//! Sets up TLS towards clients: the proxy's certificate, the check of theirs, and the protocols on offer.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rustls::{
    ServerConfig, SupportedCipherSuite,
    crypto::CryptoProvider,
    pki_types::PrivatePkcs8KeyDer,
    server::WebPkiClientVerifier,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use crate::{
    config::{Authorities, Config, SidecarSettings, pem},
    server::Server,
    util::crypto_provider,
};

pub(crate) fn acceptor(config: &Config) -> Result<Option<TlsAcceptor>> {
    let (access, sidecar) = (&config.access, config.sidecar.as_ref());
    let from_files = pem::identity(
        ("--tls-cert-path", access.tls_cert_path.as_deref()),
        ("--tls-key-path", access.tls_key_path.as_deref()),
    )?;
    let identity = match from_files {
        Some(identity) => identity,
        None if sidecar.is_some_and(|flags| flags.signs_own_certificate) => self_signed()?,
        None => return Ok(None),
    };
    let provider = sidecar.map_or_else(|| Ok(crypto_provider()), provider_for)?;
    let client_ca = ("--tls-client-ca-path", access.tls_client_ca_path.as_deref());
    let verifier = match pem::authorities(client_ca)? {
        Some(Authorities { roots, .. }) => {
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut tls = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    let http2 = (!config.serving.disable_http2).then(|| b"h2".to_vec());
    tls.alpn_protocols = http2.into_iter().chain([b"http/1.1".to_vec()]).collect();
    Ok(Some(Arc::new(tls).into()))
}

/// No client can verify this, so it only encrypts.
fn self_signed() -> Result<Arc<CertifiedKey>> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let (chain, provider) = (vec![made.cert.into()], crypto_provider());
    Ok(CertifiedKey::from_der(chain, key.into(), &provider)?.into())
}

/// As in Go, the list of suites does not limit TLS 1.3.
fn provider_for(flags: &SidecarSettings) -> Result<Arc<CryptoProvider>> {
    let mut provider = Arc::unwrap_or_clone(crypto_provider());
    let is_tls_1_3 = |suite: &SupportedCipherSuite| suite.tls13().is_some();
    // Go also knows the ChaCha20 suites without their `_SHA256`.
    let is_listed = |suite: &SupportedCipherSuite| {
        let name = suite.suite().as_str().unwrap_or_default();
        let names = [name, name.trim_end_matches("_SHA256")];
        let listed = &flags.cipher_suites;
        listed.is_empty() || listed.iter().any(|one| names.contains(&one.as_str()))
    };
    let suites = &mut provider.cipher_suites;
    suites.retain(|suite| is_tls_1_3(suite) || (!flags.needs_tls_1_3 && is_listed(suite)));
    ensure!(
        flags.needs_tls_1_3 || !suites.iter().all(is_tls_1_3),
        "--tls-cipher-suites names no TLS 1.2 suite that pdproxy has: it needs ECDHE with GCM or ChaCha20"
    );
    Ok(provider.into())
}

/// Shakes hands, if the proxy has a certificate.
pub(super) async fn accept(
    server: &Server,
    stream: TcpStream,
) -> Option<impl AsyncRead + AsyncWrite + Unpin + use<>> {
    let Some(tls) = server.credentials.for_clients.load().tls.clone() else {
        return Some(Either::Left(stream));
    };
    let handshake = timeout(server.client_timeout, tls.accept(stream));
    let stream = Box::pin(handshake).await.ok()?.ok()?;
    Some(Either::Right(Box::new(stream)))
}
