//! Sets up TLS towards clients: the proxy's certificate, the check of theirs, and the protocols on offer.

use std::sync::Arc;

use anyhow::Result;
use rustls::{ServerConfig, server::WebPkiClientVerifier, sign::SingleCertAndKey};
use tokio_rustls::TlsAcceptor;

use crate::config::{Config, pem};

pub(super) fn acceptor(config: &Config) -> Result<Option<TlsAcceptor>> {
    let (access, provider) = (&config.access, crate::crypto_provider());
    let Some(identity) = pem::identity(
        ("--tls-cert-path", access.tls_cert_path.as_deref()),
        ("--tls-key-path", access.tls_key_path.as_deref()),
    )?
    else {
        return Ok(None);
    };
    let verifier =
        match pem::authorities(("--tls-client-ca-path", access.tls_client_ca_path.as_deref()))? {
            Some(roots) => {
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
