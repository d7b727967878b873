//! Decides which certificates the proxy trusts when it connects over TLS, and which it presents.

use std::sync::{Arc, OnceLock};

use rustls::{
    ClientConfig, RootCertStore,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::TlsConnector;

use super::verifier::Verifier;
use crate::{config::Authorities, role::Role};

#[derive(Default)]
pub(crate) struct Tls {
    /// `None` stands for the system's authorities, which are read only if some worker needs them.
    authorities: Option<Authorities>,
    identity: Option<Arc<CertifiedKey>>,
    /// The workers whose certificates are not checked.
    unverified_roles: Vec<Role>,
    verifying: OnceLock<TlsConnector>,
    trusting: OnceLock<TlsConnector>,
}

impl Tls {
    pub fn new(authorities: Option<Authorities>, identity: Option<Arc<CertifiedKey>>) -> Self {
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
            self.connector_with(Some(authorities))
        })
    }

    pub(super) fn connector_for(&self, role: Role) -> &TlsConnector {
        if !self.unverified_roles.contains(&role) {
            return self.connector();
        }
        self.trusting.get_or_init(|| self.connector_with(None))
    }

    fn connector_with(&self, authorities: Option<Authorities>) -> TlsConnector {
        let provider = crate::util::crypto_provider();
        let verifier = Verifier {
            authorities,
            algorithms: provider.signature_verification_algorithms,
        };
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring supports the default versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match self.identity.clone().map(SingleCertAndKey::from) {
            Some(identity) => config.with_client_cert_resolver(Arc::new(identity)),
            None => config.with_no_client_auth(),
        };
        Arc::new(config).into()
    }
}

fn system_authorities() -> Authorities {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Authorities {
        roots: roots.into(),
        certificates: Vec::new(),
    }
}
