//! Certificates for the tests of TLS.

use std::{fs, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use super::Layout;
use crate::sim::Mode;

/// A certificate for loopback that signs itself, and the files that hold it.
pub struct Identity {
    pub folder: tempfile::TempDir,
    pub server: Arc<ServerConfig>,
    /// The same, but it serves only clients that present this certificate too.
    pub strict_server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
}

impl Identity {
    pub fn generate() -> Self {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1", "localhost"].map(String::from))
            .unwrap();
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("cert"), made.cert.pem()).unwrap();
        fs::write(folder.path().join("key"), made.signing_key.serialize_pem()).unwrap();

        #[expect(deprecated, reason = "it is the provider that the proxy is built with")]
        let provider: Arc<CryptoProvider> = rustls::crypto::ring::default_provider().into();
        let key = PrivateKeyDer::try_from(made.signing_key.serialize_der()).unwrap();
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let strict =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone());
        let [server, strict_server] = [
            WebPkiClientVerifier::no_client_auth(),
            strict.build().unwrap(),
        ]
        .map(|verifier| {
            let server = server.clone().with_client_cert_verifier(verifier);
            server
                .with_single_cert(vec![made.cert.der().clone()], key.clone_key())
                .unwrap()
        });
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap();
        let client = client.with_root_certificates(roots).with_no_client_auth();
        Self {
            folder,
            server: server.into(),
            strict_server: strict_server.into(),
            client: client.into(),
        }
    }

    /// Has `server` present what is now in the files.
    pub fn serve_from_files(&mut self) {
        let chain = vec![CertificateDer::from_pem_file(self.path("cert")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(self.path("key")).unwrap();
        let builder = ServerConfig::builder_with_provider(self.server.crypto_provider().clone());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        self.server = builder
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap()
            .into();
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub fn workers(&self) -> Layout {
        let mut layout = Layout::new(Mode::Write, &[""], &[""]);
        layout
            .0
            .iter_mut()
            .for_each(|config| config.tls = Some(self.server.clone()));
        layout
    }
}
