//! Decides which certificates the proxy trusts when it connects over TLS, and which it presents.

use std::sync::{Arc, OnceLock};

use rustls::{
    ClientConfig, RootCertStore,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::TlsConnector;

#[derive(Default)]
pub(crate) struct Tls {
    /// `None` stands for the system's authorities, which are read only if some worker needs them.
    authorities: Option<Arc<RootCertStore>>,
    identity: Option<Arc<CertifiedKey>>,
    connector: OnceLock<TlsConnector>,
}

impl Tls {
    pub fn new(
        authorities: Option<Arc<RootCertStore>>,
        identity: Option<Arc<CertifiedKey>>,
    ) -> Self {
        Self {
            authorities,
            identity,
            connector: OnceLock::new(),
        }
    }

    pub fn connector(&self) -> &TlsConnector {
        self.connector.get_or_init(|| {
            let config = ClientConfig::builder_with_provider(crate::crypto_provider())
                .with_safe_default_protocol_versions()
                .expect("ring supports the default versions")
                .with_root_certificates(
                    self.authorities.clone().unwrap_or_else(system_authorities),
                );
            let config = match self.identity.clone().map(SingleCertAndKey::from) {
                Some(identity) => config.with_client_cert_resolver(Arc::new(identity)),
                None => config.with_no_client_auth(),
            };
            Arc::new(config).into()
        })
    }
}

fn system_authorities() -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
}
