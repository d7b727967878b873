//! Decides which certificates the proxy trusts when it connects over TLS, and which it presents.

use std::sync::{Arc, OnceLock};

use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier,
    client::WantsClientCert,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::TlsConnector;

use super::unverified::AnyCertificate;
use crate::role::Role;

#[derive(Default)]
pub(crate) struct Tls {
    /// `None` stands for the system's authorities, which are read only if some worker needs them.
    authorities: Option<Arc<RootCertStore>>,
    identity: Option<Arc<CertifiedKey>>,
    /// The workers whose certificates are not checked.
    unverified_roles: Vec<Role>,
    verifying: OnceLock<TlsConnector>,
    trusting: OnceLock<TlsConnector>,
}

impl Tls {
    pub fn new(
        authorities: Option<Arc<RootCertStore>>,
        identity: Option<Arc<CertifiedKey>>,
    ) -> Self {
        Self {
            authorities,
            identity,
            ..Self::default()
        }
    }

    pub fn trusting(self, unverified_roles: Vec<Role>) -> Self {
        Self {
            unverified_roles,
            ..self
        }
    }

    pub fn connector(&self) -> &TlsConnector {
        self.verifying.get_or_init(|| {
            let authorities = self.authorities.clone().unwrap_or_else(system_authorities);
            self.with_identity(builder().with_root_certificates(authorities))
        })
    }

    pub(super) fn connector_for(&self, role: Role) -> &TlsConnector {
        if !self.unverified_roles.contains(&role) {
            return self.connector();
        }
        self.trusting.get_or_init(|| {
            let verifier =
                AnyCertificate(crate::crypto_provider().signature_verification_algorithms);
            self.with_identity(
                builder()
                    .dangerous()
                    .with_custom_certificate_verifier(Arc::new(verifier)),
            )
        })
    }

    fn with_identity(&self, config: ConfigBuilder<ClientConfig, WantsClientCert>) -> TlsConnector {
        let config = match self.identity.clone().map(SingleCertAndKey::from) {
            Some(identity) => config.with_client_cert_resolver(Arc::new(identity)),
            None => config.with_no_client_auth(),
        };
        Arc::new(config).into()
    }
}

fn builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(crate::crypto_provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
}

fn system_authorities() -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
}
