//! Calls a running proxy's worker API, for the subcommands that do.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::{ClientConnection, StreamOwned, pki_types::ServerName};
use serde_json::Value;

use crate::{
    config::{Key, ListenAddress, pem},
    net::Endpoint,
    upstream::Tls,
};

/// Longer than the proxy waits for a change to be published and saved.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(40);
const MAX_ANSWER: u64 = 4 << 20;

#[derive(Args)]
pub(super) struct Flags {
    /// Any daemon's client address
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:30000", value_parser = |text: &str| Endpoint::from_url_or_address(text, false))]
    proxy: Endpoint,
    /// The daemon's key of this name, unless the caller's address needs none
    #[arg(
        long,
        value_name = "KEY",
        env = "PDPROXY_ADMIN_API_KEY",
        hide_env_values = true
    )]
    admin_api_key: Option<String>,
    /// File that holds --admin-api-key
    #[arg(long, value_name = "PATH", env = "PDPROXY_ADMIN_API_KEY_FILE")]
    admin_api_key_file: Option<PathBuf>,
    /// Certificate authorities that sign the daemon's certificate, in PEM [default: the system's]
    #[arg(long, value_name = "PATH")]
    ca_path: Option<PathBuf>,
    /// Certificate chain to present to a daemon that has --tls-client-ca-path, in PEM
    #[arg(long, value_name = "PATH", requires = "key_path")]
    cert_path: Option<PathBuf>,
    /// Private key of --cert-path, in PEM
    #[arg(long, value_name = "PATH", requires = "cert_path")]
    key_path: Option<PathBuf>,
}

pub(super) struct Client<'a> {
    proxy: &'a Endpoint,
    tls: Tls,
    key: Option<Key>,
}

pub(super) fn worker_route(worker: &str, action: &str) -> String {
    format!(
        "/workers/{}/{action}",
        utf8_percent_encode(worker, NON_ALPHANUMERIC)
    )
}

impl Flags {
    pub fn client(&self) -> Result<Client<'_>> {
        let authorities = pem::authorities(("--ca-path", self.ca_path.as_deref()))?;
        let identity = pem::identity(
            ("--cert-path", self.cert_path.as_deref()),
            ("--key-path", self.key_path.as_deref()),
        )?;
        let keys = Key::read(
            "--admin-api-key",
            self.admin_api_key.as_slice(),
            self.admin_api_key_file.as_deref(),
        )?;
        Ok(Client {
            proxy: &self.proxy,
            tls: Tls::new(authorities, identity),
            key: keys.into_iter().next(),
        })
    }
}

impl Client<'_> {
    /// Fails with the proxy's message unless it answers 200.
    pub fn call(&self, method: &str, route: &str, body: &str) -> Result<Value> {
        match self.send(method, route, body)? {
            (200, answer) => Ok(answer),
            (_, answer) => bail!("{}", message_in(&answer)),
        }
    }

    /// Returns the answer's status and its body.
    pub fn send(&self, method: &str, route: &str, body: &str) -> Result<(u16, Value)> {
        let (target, host, length) = (
            self.proxy.target(route.parse()?),
            self.proxy.authority(),
            body.len(),
        );
        let mut request =
            format!("{method} {target} HTTP/1.0\r\nhost: {host}\r\ncontent-length: {length}\r\n")
                .into_bytes();
        if let Some(key) = &self.key {
            request.extend([b"authorization: ", key.authorization().as_bytes(), b"\r\n"].concat());
        }
        request.extend([b"\r\n", body.as_bytes()].concat());
        self.exchange(&request)
            .with_context(|| format!("no pdproxy answers on {}", self.proxy))
    }

    fn exchange(&self, request: &[u8]) -> Result<(u16, Value)> {
        let host = self.proxy.host.to_string();
        let address = ListenAddress::new(&host, self.proxy.port).resolve()?;
        let stream = TcpStream::connect_timeout(&address, ANSWER_TIMEOUT)?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let answer = if self.proxy.tls {
            let config = self.tls.connector().config().clone();
            let session = ClientConnection::new(config, ServerName::try_from(host)?)?;
            round_trip(StreamOwned::new(session, stream), request)?
        } else {
            round_trip(stream, request)?
        };
        let parts = answer.split(' ').nth(1).zip(answer.split_once("\r\n\r\n"));
        let (status, (_, body)) = parts.context("the answer is not HTTP")?;
        Ok((
            status.parse()?,
            serde_json::from_str(body).context("the answer is not JSON")?,
        ))
    }
}

fn round_trip(mut stream: impl Read + Write, request: &[u8]) -> io::Result<String> {
    stream.write_all(request)?;
    io::read_to_string(stream.take(MAX_ANSWER))
}

pub(super) fn message_in(body: &Value) -> String {
    let error = &body["error"];
    let message = error.as_str().or(error["message"].as_str());
    message.unwrap_or("the request was refused").to_owned()
}
