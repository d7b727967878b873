//! `pdproxy status` fetches a running proxy's status and prints it as a table.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Parser;

use super::exit_code;
use crate::{
    config::ListenAddress,
    observe::export::status::{Level, PATH, Status, WorkerStatus},
};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER: u64 = 256 << 20;
const COLUMNS: [&str; 13] = [
    "WORKER",
    "ROLE",
    "MODEL",
    "STATE",
    "RANK",
    "LEGS",
    "WORK",
    "KV",
    "TTFT ms",
    "RTT ms",
    "RETRANSMITS",
    "FAILED",
    "WAIT s",
];

/// Print a running proxy's workers. Exit 0 if it can serve.
#[derive(Parser)]
#[command(name = "pdproxy status")]
pub(crate) struct Options {
    /// Address of its metrics listener
    #[arg(
        long,
        value_name = "HOST",
        default_value = "127.0.0.1",
        env = "PDPROXY_PROMETHEUS_HOST"
    )]
    prometheus_host: String,
    /// Port of its metrics listener
    #[arg(
        long,
        value_name = "PORT",
        default_value_t = 29000,
        env = "PDPROXY_PROMETHEUS_PORT"
    )]
    prometheus_port: u16,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let address = ListenAddress::new(&options.prometheus_host, options.prometheus_port);
    let status = fetch(&address).with_context(|| format!("no pdproxy answers on {address}"))?;
    // A reader such as `head` may close the pipe, which is no failure.
    let _ = io::stdout().write_all(render(&status).as_bytes());
    Ok(exit_code(status.unready.is_none()))
}

fn fetch(address: &ListenAddress) -> Result<Status> {
    let mut stream = TcpStream::connect_timeout(&address.resolve()?, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("GET {PATH} HTTP/1.0\r\n\r\n").as_bytes())?;
    let answer = io::read_to_string(stream.take(MAX_ANSWER))?;
    let (_, body) = answer
        .split_once("\r\n\r\n")
        .context("the answer is not HTTP")?;
    serde_json::from_str(body).context("the answer is not a status")
}

fn format_number(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".to_owned(), |value| format!("{value:.decimals$}"))
}

/// Names and warnings come from workers, so control characters are kept from the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn rows(worker: &WorkerStatus) -> impl Iterator<Item = [String; 13]> {
    worker.ranks.iter().enumerate().map(move |(index, rank)| {
        [
            worker.name.clone(),
            worker.role.clone(),
            printable(worker.model.as_deref().unwrap_or("-")),
            match &worker.cause {
                Some(cause) => format!("{}:{cause}", worker.state),
                None if worker.condition.state.is_empty() => worker.state.clone(),
                None => worker.condition.state.clone(),
            },
            index.to_string(),
            rank.legs.to_string(),
            rank.work.to_string(),
            rank.kv_usage
                .map_or("-".to_owned(), |share| format!("{:.0}%", 100.0 * share)),
            format_number(rank.first_output_ms, 1),
            format_number(worker.rtt_ms, 2),
            format_number(worker.retransmits.map(|count| count as f64), 0),
            worker.recent_failures.to_string(),
            (worker.oldest_wait_ms() / 1000).to_string(),
        ]
    })
}

/// The lines above the table.
fn summary(status: &Status) -> Vec<String> {
    let verdict = match &status.unready {
        Some(reason) => &format!("not ready: {reason}"),
        // An earlier release gives no verdict.
        None if status.verdict.text.is_empty() => "ready",
        None => &status.verdict.text,
    };
    let mut lines = vec![format!("pdproxy {} is {verdict}", status.version)];
    let roles = status.roles.iter().map(|role| {
        let wanted = role.total.saturating_sub(role.drained);
        let count = format!("{} of {wanted} {}", role.serving, role.role);
        match role.drained {
            0 => count,
            drained => format!("{count} ({drained} drained)"),
        }
    });
    let roles: Vec<_> = roles.collect();
    if !roles.is_empty() {
        lines.push(format!("Serving: {}", roles.join(", ")));
    }
    if let Some(now) = status.trends.last() {
        lines.push(format!(
            "Each second: {:.1} requests, {:.1} failures, {:.0} events. First token: {} ms; oldest wait {} ms. Daemons: {}",
            now.arrivals.unwrap_or(now.requests),
            now.failures,
            now.events,
            format_number(now.first_token_ms, 1),
            status.oldest_wait_ms,
            status.daemons,
        ));
    }
    for worker in &status.workers {
        if worker.condition.level >= Level::Warn {
            let (role, name, text) = (&worker.role, &worker.name, &worker.condition.text);
            lines.push(format!("{role} worker {name} is {text}"));
        }
    }
    for warning in &status.warnings {
        lines.push(format!("warning: {warning}"));
    }
    for gone in &status.gone {
        let note = match (gone.was_expected, gone.is_replaced) {
            (true, _) => " (expected)",
            (false, true) => " (replaced)",
            (false, false) => "",
        };
        lines.push(format!(
            "gone since {}: {} worker {}: {}{note}",
            gone.at, gone.role, gone.name, gone.cause
        ));
    }
    lines
}

fn render(status: &Status) -> String {
    let lines = summary(status).into_iter();
    let mut text: String = lines.map(|line| printable(&line) + "\n").collect();

    let mut workers: Vec<_> = status.workers.iter().collect();
    workers.sort_by(|a, b| b.role.cmp(&a.role));
    let mut table = vec![COLUMNS.map(str::to_owned)];
    table.extend(workers.into_iter().flat_map(rows));
    let widths: [usize; 13] = std::array::from_fn(|column| {
        let lengths = table.iter().map(|row| row[column].chars().count());
        lengths.max().unwrap_or(0)
    });
    for row in &table {
        let pad = |(cell, width)| format!("{cell:width$}  ");
        let cells: String = row.iter().zip(widths).map(pad).collect();
        text += &format!("\n{}", cells.trim_end());
    }
    text + "\n"
}
