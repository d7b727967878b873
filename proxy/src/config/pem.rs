//! Reads certificates and their keys from the PEM files that flags name.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

/// A flag's name, for errors, and its value.
type Flag<'a> = (&'static str, Option<&'a Path>);

#[derive(Clone, Debug)]
pub(crate) struct Authorities {
    pub roots: Arc<RootCertStore>,
    pub certificates: Vec<CertificateDer<'static>>,
}

/// A bundle may be several files in one, each with its byte order mark.
fn text_of(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).replace('\u{feff}', ""))
}

/// The file must have at least one.
pub(crate) fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(text_of(path)?.as_bytes()).collect::<Result<_, _>>()?;
    ensure!(!found.is_empty(), "it holds no PEM certificate");
    Ok(found)
}

pub(crate) fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let text = text_of(path)?;
    ensure!(
        !text.contains("ENCRYPTED PRIVATE KEY") && !text.contains("Proc-Type: 4,ENCRYPTED"),
        "the key is encrypted: remove its passphrase with `openssl pkey`"
    );
    let key = PrivateKeyDer::from_pem_slice(text.as_bytes());
    key.ok().context("it holds no PEM private key")
}

pub(crate) fn authorities((flag, path): Flag<'_>) -> Result<Option<Authorities>> {
    let Some(path) = path else { return Ok(None) };
    let read = || {
        let (certificates, mut roots) = (certificates(path)?, RootCertStore::empty());
        for certificate in &certificates {
            roots.add(certificate.clone())?;
        }
        let roots = roots.into();
        anyhow::Ok(Some(Authorities {
            roots,
            certificates,
        }))
    };
    read().with_context(|| format!("{flag}: cannot use {}", path.display()))
}

/// A certificate chain with its private key.
pub(crate) fn identity(chain: Flag<'_>, key: Flag<'_>) -> Result<Option<Arc<CertifiedKey>>> {
    let ((chain_flag, Some(chain_path)), (key_flag, Some(key_path))) = (chain, key) else {
        return Ok(None);
    };
    let chain = certificates(chain_path)
        .with_context(|| format!("{chain_flag}: cannot read {}", chain_path.display()))?;
    let key = private_key(key_path)
        .with_context(|| format!("{key_flag}: cannot read {}", key_path.display()))?;
    let identity = CertifiedKey::from_der(chain, key, &crate::util::crypto_provider())
        .with_context(|| {
            format!("{chain_flag} and {key_flag} are not a certificate and its key")
        })?;
    Ok(Some(identity.into()))
}
