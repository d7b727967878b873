//! Decides which certificates the proxy trusts when it connects to a worker over TLS.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use anyhow::Context;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_rustls::TlsConnector;

/// The authorities that workers' certificates must come from.
#[derive(Default)]
pub(crate) struct Tls(OnceLock<TlsConnector>);

impl Tls {
    /// `flag` names the file in an error.
    pub fn trusting(flag: &str, authorities: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = authorities else {
            return Ok(Self::default());
        };
        let read = || {
            let mut roots = RootCertStore::empty();
            for certificate in CertificateDer::pem_file_iter(path)? {
                roots.add(certificate?)?;
            }
            anyhow::ensure!(!roots.is_empty(), "it holds no PEM certificate");
            Ok(Self(connector(roots).into()))
        };
        read().with_context(|| format!("{flag}: cannot use {}", path.display()))
    }

    /// The system's authorities are read only if some worker needs them.
    pub fn connector(&self) -> &TlsConnector {
        self.0.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            connector(roots)
        })
    }
}

fn connector(roots: RootCertStore) -> TlsConnector {
    let config = ClientConfig::builder_with_provider(crate::crypto_provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_root_certificates(roots);
    Arc::new(config.with_no_client_auth()).into()
}
