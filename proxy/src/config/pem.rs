//! Reads certificates and their keys from the PEM files that flags name.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

/// A flag's name, for errors, and its value.
type Flag<'a> = (&'static str, Option<&'a Path>);

pub(crate) fn authorities((flag, path): Flag<'_>) -> Result<Option<Arc<RootCertStore>>> {
    let Some(path) = path else { return Ok(None) };
    let read = || {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_file_iter(path)? {
            roots.add(certificate?)?;
        }
        ensure!(!roots.is_empty(), "it holds no PEM certificate");
        Ok(Some(roots.into()))
    };
    read().with_context(|| format!("{flag}: cannot use {}", path.display()))
}

/// A certificate chain with its private key.
pub(crate) fn identity(chain: Flag<'_>, key: Flag<'_>) -> Result<Option<Arc<CertifiedKey>>> {
    let ((chain_flag, Some(chain_path)), (key_flag, Some(key_path))) = (chain, key) else {
        return Ok(None);
    };
    let chain = CertificateDer::pem_file_iter(chain_path)
        .and_then(Iterator::collect)
        .with_context(|| format!("{chain_flag}: cannot read {}", chain_path.display()))?;
    let key = PrivateKeyDer::from_pem_file(key_path)
        .with_context(|| format!("{key_flag}: cannot read {}", key_path.display()))?;
    let identity =
        CertifiedKey::from_der(chain, key, &crate::crypto_provider()).with_context(|| {
            format!("{chain_flag} and {key_flag} are not a certificate and its key")
        })?;
    Ok(Some(identity.into()))
}
