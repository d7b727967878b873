//! Loads the certificate and key with which the proxy serves clients over TLS.

use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio_rustls::TlsAcceptor;

use crate::config::Access;

pub(super) fn acceptor(access: &Access) -> Result<Option<TlsAcceptor>> {
    let (Some(chain_path), Some(key_path)) = (&access.tls_cert_path, &access.tls_key_path) else {
        return Ok(None);
    };
    let chain = CertificateDer::pem_file_iter(chain_path)
        .and_then(Iterator::collect)
        .with_context(|| format!("--tls-cert-path: cannot read {}", chain_path.display()))?;
    let key = PrivateKeyDer::from_pem_file(key_path)
        .with_context(|| format!("--tls-key-path: cannot read {}", key_path.display()))?;
    let mut config = ServerConfig::builder_with_provider(crate::crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("--tls-cert-path and --tls-key-path are not a certificate and its key")?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Some(Arc::new(config).into()))
}
