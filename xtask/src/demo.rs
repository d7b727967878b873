//! The proxy in front of simulated workers, on loopback.

use std::{
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::Child,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{self, cargo, command, target_dir};

const COMPLETION: &str = r#"{"model":"sim","prompt":"Hello","max_tokens":8,"stream":true}"#;

#[derive(clap::Args)]
pub struct Options {
    /// Exit after the first completion
    #[arg(long)]
    once: bool,
    /// The proxy's port; a free one is taken if this is busy
    #[arg(long, default_value_t = 30000)]
    port: u16,
    #[arg(long, default_value = "write", value_parser = ["read", "write"])]
    mode: String,
    /// More flags for the proxy
    #[arg(last = true)]
    proxy_flags: Vec<String>,
}

/// Ends its processes when dropped. On Ctrl-C they get the signal themselves.
#[derive(Default)]
struct Children(Vec<Child>);

impl Children {
    fn start(&mut self, program: &str, flags: &str, more: &[String]) -> Result<()> {
        let mut command = command(target_dir().join("debug").join(program));
        self.0
            .push(command.args(flags.split_whitespace()).args(more).spawn()?);
        Ok(())
    }

    fn check_all_run(&mut self) -> Result<()> {
        for child in &mut self.0 {
            if let Some(status) = child.try_wait()? {
                bail!("one of the demo's processes ended: {status}");
            }
        }
        Ok(())
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    shell::run(&mut cargo(
        "build --locked --package pdproxy --package pdproxy-testkit --bin pdproxy --bin pdproxy-sim",
    ))?;
    let port = free_port(options.port)?;
    let (discovery, metrics) = (free_port(port + 1)?, free_port(29000)?);
    let mut children = Children::default();
    let flags = format!(
        "--vllm-pd-disaggregation --kv-connector moriio --vllm-discovery-address 127.0.0.1:{discovery} \
         --port {port} --prometheus-port {metrics}"
    );
    children.start("pdproxy", &flags, &options.proxy_flags)?;
    let mut last = discovery;
    for role in ["prefill", "decode", "decode"] {
        let http = free_port(last + 1)?;
        let handshake = free_port(http + 1)?;
        last = free_port(handshake + 1)?;
        let flags = format!(
            "--role {role} --mode {} --register 127.0.0.1:{discovery} --port {http} \
             --handshake-port {handshake} --notify-port {last} --prefill-ms 50 --step-ms 20",
            options.mode
        );
        children.start("pdproxy-sim", &flags, &[])?;
    }

    let give_up = Instant::now() + Duration::from_secs(30);
    while request(port, "GET /health", "").is_err() {
        children.check_all_run()?;
        ensure!(Instant::now() < give_up, "the proxy did not become ready");
        sleep(Duration::from_millis(50));
    }
    println!("\nA completion, prefilled on one simulated worker and decoded on another:\n");
    let mut finished = false;
    for line in request(port, "POST /v1/completions", COMPLETION)? {
        if let Some(data) = line?.strip_prefix("data: ") {
            println!("data: {data}");
            finished = data == "[DONE]";
        }
    }
    ensure!(finished, "the stream did not finish");

    println!("\nTry:\n");
    println!("  curl -N 127.0.0.1:{port}/v1/completions -d '{COMPLETION}'");
    println!("  curl 127.0.0.1:{port}/workers");
    println!("  curl 127.0.0.1:{metrics}/metrics");
    println!("  http://127.0.0.1:{metrics}/ in a browser");
    if options.once {
        return Ok(());
    }
    println!("\nCtrl-C stops everything.");
    loop {
        children.check_all_run()?;
        sleep(Duration::from_secs(1));
    }
}

fn free_port(from: u16) -> Result<u16> {
    let is_free = |&port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    (from..u16::MAX).find(is_free).context("no port is free")
}

/// The lines of a 200 answer. HTTP/1.0 has no chunks to decode.
fn request(port: u16, line: &str, body: &str) -> Result<std::io::Lines<BufReader<TcpStream>>> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    stream.write_all(
        format!(
            "{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .as_bytes(),
    )?;
    let mut lines = BufReader::new(stream).lines();
    let status = lines.next().context("no answer")??;
    ensure!(status.contains(" 200 "), "{line}: {status}");
    Ok(lines)
}
