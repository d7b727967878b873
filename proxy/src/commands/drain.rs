//! `pdproxy drain` has every daemon stop using a worker, and can wait until the worker is idle.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::{ClientConnection, StreamOwned, pki_types::ServerName};
use serde_json::Value;

use crate::{
    config::{self, Key, ListenAddress, pem},
    net::Endpoint,
    upstream::Tls,
};

const ASK_EVERY: Duration = Duration::from_millis(200);
/// Longer than the proxy waits for a change to be published.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(35);
const MAX_ANSWER: u64 = 64 << 10;
const NOT_MOVED: &str = "the daemon runs without --resume-streams, so its streams are not moved";

/// Have every daemon stop sending requests to a worker, until it restarts or leaves the fleet.
#[derive(Parser)]
#[command(name = "pdproxy drain")]
pub(crate) struct Options {
    /// The worker's URL, or its HOST:PORT
    #[arg(value_name = "WORKER")]
    worker: String,
    /// Return only when no request needs the worker any more
    #[arg(long)]
    wait: bool,
    /// Move its open streams to other workers, at daemons that have --resume-streams
    #[arg(id = "move", long)]
    moves: bool,
    /// Longest wait, after which the exit status is 1
    #[arg(id = "timeout-secs", long, value_name = "SECS", default_value = "600", value_parser = config::seconds)]
    timeout: Duration,
    /// Keep the worker drained after its restart, until it is undrained
    #[arg(long)]
    until_undrained: bool,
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

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (worker, give_up) = (&options.worker, Instant::now() + options.timeout);
    let authorities = pem::authorities(("--ca-path", options.ca_path.as_deref()))?;
    let identity = pem::identity(
        ("--cert-path", options.cert_path.as_deref()),
        ("--key-path", options.key_path.as_deref()),
    )?;
    let (request, tls) = (request(options)?, Tls::new(authorities, identity));
    let mut is_drained = false;
    loop {
        let answer = send(&options.proxy, &tls, &request)
            .with_context(|| format!("no pdproxy answers on {}", options.proxy));
        let waiting_for = match answer {
            Ok((200, body)) => {
                if options.moves && !is_drained && body["resumes_streams"] != true {
                    let _ = writeln!(io::stderr(), "warning: {NOT_MOVED}");
                }
                if !options.wait || body["may_stop"] == true {
                    break;
                }
                ensure!(
                    body["may_stop"] == false,
                    "the daemon is too old to say when a worker may be stopped"
                );
                is_drained = true;
                format!("its load is {}", body["load"])
            }
            // The worker has left the fleet.
            Ok((404, _)) if is_drained => break,
            // One process is replacing another.
            Ok((503, body)) => message_in(&body),
            Err(error) if is_drained => format!("{error:#}"),
            Ok((_, body)) => bail!("{}", message_in(&body)),
            Err(error) => return Err(error),
        };
        ensure!(
            Instant::now() < give_up,
            "--timeout-secs has passed, and {worker} may not be stopped yet: {waiting_for}"
        );
        thread::sleep(ASK_EVERY);
    }
    let outcome = if options.wait {
        "may be stopped"
    } else {
        "is drained"
    };
    // A hook's output may be closed, which is no failure.
    let _ = writeln!(io::stdout(), "{worker} {outcome}");
    Ok(ExitCode::SUCCESS)
}

fn request(options: &Options) -> Result<Vec<u8>> {
    let keys = Key::read(
        "--admin-api-key",
        options.admin_api_key.as_slice(),
        options.admin_api_key_file.as_deref(),
    )?;
    let worker = utf8_percent_encode(&options.worker, NON_ALPHANUMERIC);
    let until = if options.until_undrained {
        "undrain"
    } else {
        "restart"
    };
    let moves = if options.moves { "&move=true" } else { "" };
    let target = options
        .proxy
        .target(format!("/workers/{worker}/drain?until={until}{moves}").parse()?);
    let host = options.proxy.authority();
    let mut request =
        format!("POST {target} HTTP/1.0\r\nhost: {host}\r\ncontent-length: 0\r\n").into_bytes();
    if let Some(key) = keys.first() {
        request.extend([b"authorization: ", key.authorization().as_bytes(), b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    Ok(request)
}

/// Returns the answer's status and its body.
fn send(proxy: &Endpoint, tls: &Tls, request: &[u8]) -> Result<(u16, Value)> {
    let host = proxy.host.to_string();
    let address = ListenAddress::new(&host, proxy.port).resolve()?;
    let stream = TcpStream::connect_timeout(&address, ANSWER_TIMEOUT)?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    let answer = if proxy.tls {
        let config = tls.connector().config().clone();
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

fn round_trip(mut stream: impl Read + Write, request: &[u8]) -> io::Result<String> {
    stream.write_all(request)?;
    io::read_to_string(stream.take(MAX_ANSWER))
}

fn message_in(body: &Value) -> String {
    let error = &body["error"];
    let message = error.as_str().or(error["message"].as_str());
    message.unwrap_or("the request was refused").to_owned()
}
