//! These flags give the proxy its keys and certificates. Keys have a type of their own, which keeps
//! them out of the log and compares them in constant time.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use hyper::header::HeaderValue;
use ipnet::IpNet;
use subtle::ConstantTimeEq;

use crate::config::values;

#[derive(Args)]
pub(crate) struct Access {
    /// Bearer token sent on every call to a worker, in place of the client's
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// File that holds --api-key
    #[arg(long, value_name = "PATH", conflicts_with = "api_key")]
    api_key_file: Option<PathBuf>,
    /// Token that clients must present on every route except the health probes; repeat to allow several
    #[arg(long, value_name = "KEY")]
    client_api_key: Vec<String>,
    /// File that holds a --client-api-key on each line
    #[arg(long, value_name = "PATH", conflicts_with = "client_api_key")]
    client_api_key_file: Option<PathBuf>,
    /// Serve callers that show no key although there is an --api-key, which is then lent to them
    #[arg(long)]
    pub allow_anonymous_clients: bool,
    /// Token that lets a caller on any address use the routes that change workers, and that loopback then needs too; repeat to allow several
    #[arg(long, value_name = "KEY")]
    admin_api_key: Vec<String>,
    /// File that holds an --admin-api-key on each line
    #[arg(long, value_name = "PATH", conflicts_with = "admin_api_key")]
    admin_api_key_file: Option<PathBuf>,
    /// Networks that may use the routes that change workers without a key [default: loopback, unless there is an --admin-api-key]
    #[arg(long, value_name = "CIDR", num_args = 1.., value_delimiter = ',', value_parser = values::network)]
    pub admin_allow: Vec<IpNet>,
    /// Forward clients' ec_transfer_params, which name an encoder that the worker then connects to
    #[arg(long)]
    pub allow_ec_transfer_params: bool,

    /// Certificate chain in PEM; with it, clients must connect with TLS
    #[arg(long, value_name = "PATH", requires = "tls_key_path")]
    pub tls_cert_path: Option<PathBuf>,
    /// Private key of --tls-cert-path, in PEM
    #[arg(long, value_name = "PATH", requires = "tls_cert_path")]
    pub tls_key_path: Option<PathBuf>,
    /// Certificate authorities in PEM; with it, clients must present a certificate that one of them has signed
    #[arg(long, value_name = "PATH", requires = "tls_cert_path")]
    pub tls_client_ca_path: Option<PathBuf>,
    /// Use https for workers that register without a scheme, as vLLM's do
    #[arg(long)]
    pub worker_tls: bool,
    /// Certificate authorities that sign the workers' certificates, in PEM [default: the system's]
    #[arg(long, value_name = "PATH")]
    pub worker_ca_path: Option<PathBuf>,
    /// Certificate chain that the proxy presents to workers, in PEM
    #[arg(long, value_name = "PATH", requires = "worker_key_path")]
    pub worker_cert_path: Option<PathBuf>,
    /// Private key of --worker-cert-path, in PEM
    #[arg(long, value_name = "PATH", requires = "worker_cert_path")]
    pub worker_key_path: Option<PathBuf>,
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Keys {
    pub worker: Option<Key>,
    pub client: Vec<Key>,
    pub admin: Vec<Key>,
}

impl Access {
    pub fn has_worker_key(&self) -> bool {
        self.api_key.is_some() || self.api_key_file.is_some()
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let paths = [
            &self.api_key_file,
            &self.client_api_key_file,
            &self.admin_api_key_file,
            &self.tls_cert_path,
            &self.tls_key_path,
            &self.tls_client_ca_path,
            &self.worker_ca_path,
            &self.worker_cert_path,
            &self.worker_key_path,
        ];
        paths.into_iter().filter_map(Option::as_deref)
    }

    pub fn read_keys(&self) -> Result<Keys> {
        let mut worker = Key::read(
            "--api-key",
            self.api_key.as_slice(),
            self.api_key_file.as_deref(),
        )?;
        ensure!(
            worker.len() <= 1,
            "--api-key-file: the key is not one line of printable text"
        );
        Ok(Keys {
            worker: worker.pop(),
            client: Key::read(
                "--client-api-key",
                &self.client_api_key,
                self.client_api_key_file.as_deref(),
            )?,
            admin: Key::read(
                "--admin-api-key",
                &self.admin_api_key,
                self.admin_api_key_file.as_deref(),
            )?,
        })
    }
}

/// A secret, kept as the `Authorization` value that carries it.
#[derive(Clone)]
pub(crate) struct Key(HeaderValue);

const SCHEME: &str = "Bearer ";

impl Key {
    /// Returns the keys that a flag gives, or else those in its file, which must have one.
    pub fn read(flag: &'static str, given: &[String], file: Option<&Path>) -> Result<Vec<Self>> {
        let from_file = |path: &Path| {
            let text = fs::read_to_string(path)
                .with_context(|| format!("cannot read {}", path.display()))?;
            let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
            let keys: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
            ensure!(!keys.is_empty(), "the key is empty");
            ensure!(
                keys.len() == 1 || !keys.iter().any(|key| key.starts_with('#')),
                "{} has a comment, which would count as a key",
                path.display()
            );
            keys.into_iter().map(Self::new).collect()
        };
        let keys = match file {
            Some(path) => from_file(path),
            None => given.iter().map(|text| Self::new(text)).collect(),
        };
        keys.context(flag)
    }

    pub fn new(text: &str) -> Result<Self> {
        let token = text.trim();
        ensure!(!token.is_empty(), "the key is empty");
        let mut header = HeaderValue::try_from(format!("{SCHEME}{token}"))
            .context("the key is not one line of printable text")?;
        header.set_sensitive(true);
        Ok(Self(header))
    }

    pub fn authorization(&self) -> &HeaderValue {
        &self.0
    }

    pub fn secret(&self) -> &[u8] {
        &self.0.as_bytes()[SCHEME.len()..]
    }

    /// Compares in constant time, so that timing reveals nothing about the key except its length.
    pub fn matches(&self, token: &[u8]) -> bool {
        self.secret().ct_eq(token).into()
    }
}
