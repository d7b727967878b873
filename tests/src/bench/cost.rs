//! What a request and a token cost in CPU, time and memory, beside other proxies.

use std::time::Duration;

use super::{
    load::{Load, id_prompt, text_prompt},
    percentile,
    subject::{Kind, Subject},
    table::Row,
};
use crate::{
    bench::load::Transport,
    harness::{Identity, eventually},
    sim::Mode,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Figure {
    CpuPerToken,
    CpuPerRequest,
    FirstToken,
    /// The same, with no request before it.
    ColdFirstToken,
    MemoryPerStream,
    IdleMemory,
}

struct Work {
    name: &'static str,
    unit: &'static str,
    figure: Figure,
    load: Load,
    decode_flags: &'static str,
}

fn works() -> [Work; 14] {
    let tls = Transport::Tls(Identity::generate().into());
    use Figure::*;
    let work = |name, unit, figure, load, decode_flags| Work {
        name,
        unit,
        figure,
        load,
        decode_flags,
    };
    let streams =
        |bytes, tokens, count| Load::new(text_prompt(bytes), tokens, count, 1).staggered(500);
    let requests = |prompt, connections, each| Load::new(prompt, 1, connections, each);
    let paced = Load {
        pause: Duration::from_secs(3),
        ..Load::new(text_prompt(4 << 10), 4, 64, 4).staggered(1000)
    };
    [
        work(
            "CPU per token: 256 streams, 16 ms step",
            "µs",
            CpuPerToken,
            streams(256, 200, 256),
            "--step-ms 16",
        ),
        work(
            "CPU per token: the same on four HTTP/2 connections",
            "µs",
            CpuPerToken,
            streams(256, 200, 256).over(Transport::Http2(4)),
            "--step-ms 16",
        ),
        work(
            "CPU per token: the same with TLS",
            "µs",
            CpuPerToken,
            streams(256, 200, 256).over(tls.clone()),
            "--step-ms 16",
        ),
        work(
            "CPU per request: 4 KiB, 32 connections",
            "µs",
            CpuPerRequest,
            requests(text_prompt(4 << 10), 32, 250),
            "",
        ),
        work(
            "CPU per request: the same with TLS",
            "µs",
            CpuPerRequest,
            requests(text_prompt(4 << 10), 32, 250).over(tls),
            "",
        ),
        work(
            "CPU per request: an agent's chat of 400 messages",
            "µs",
            CpuPerRequest,
            Load::agent(4, 50),
            "",
        ),
        work(
            "CPU per request: 512 KiB of text with escapes",
            "µs",
            CpuPerRequest,
            requests(text_prompt(512 << 10), 4, 75),
            "",
        ),
        work(
            "CPU per request: 128k token ids",
            "µs",
            CpuPerRequest,
            requests(id_prompt(128 << 10), 4, 25),
            "",
        ),
        work(
            "CPU per request: 4 KiB, paced",
            "µs",
            CpuPerRequest,
            paced.clone(),
            "--step-ms 16",
        ),
        work(
            "First token: one connection",
            "µs",
            FirstToken,
            requests(text_prompt(256), 1, 2000),
            "",
        ),
        work(
            "First token: 4 KiB, paced",
            "µs",
            FirstToken,
            paced,
            "--step-ms 16",
        ),
        work(
            "First token: 256 streams open in 130 ms, fresh process",
            "µs",
            ColdFirstToken,
            streams(256, 20, 256),
            "--step-ms 16",
        ),
        work(
            "Memory per stream: 4,000 streams, 32 KiB prompts",
            "KiB",
            MemoryPerStream,
            streams(32 << 10, 2, 4000),
            "--step-ms 3600000",
        ),
        work(
            "Idle memory",
            "MiB",
            IdleMemory,
            requests(text_prompt(256), 0, 0),
            "",
        ),
    ]
}

/// Time that all cores have not been idle, which includes the kernel's work for any process.
fn machine_time() -> Duration {
    let read = |path| std::fs::read_to_string(path).expect("procfs is mounted");
    let seconds: Vec<f64> = read("/proc/uptime")
        .split_whitespace()
        .map(|word| word.parse().expect("a number"))
        .collect();
    Duration::from_secs_f64(
        seconds[0] * read("/proc/cpuinfo").matches("processor").count() as f64 - seconds[1],
    )
}

/// The figure, and for CPU also the whole machine's.
async fn measure(subject: &Subject, mode: Mode, work: &Work) -> Result<[f64; 2], String> {
    // The others stay on plain HTTP/1.1, as the yardstick.
    let transport = if subject.kind == Kind::Pdproxy {
        work.load.transport.clone()
    } else {
        Transport::Http1
    };
    let mut subject = subject.clone();
    if let Transport::Tls(identity) = &transport {
        let [cert, key] = ["cert", "key"].map(|name| identity.path(name));
        subject.flags += &format!(" --tls-cert-path {cert} --tls-key-path {key}");
    }
    let running = subject.start(mode, work.decode_flags).await;
    let (address, process) = (running.proxy.ports.clients, &running.proxy.process);
    let prefill = (subject.kind == Kind::Sidecar).then(|| running.workers[0].config.address());
    let load = Load {
        prefill,
        transport: transport.clone(),
        ..work.load.clone()
    };
    let warm_up = Load::new(
        text_prompt(256),
        1,
        if work.figure == Figure::ColdFirstToken {
            0
        } else {
            8
        },
        20,
    );
    let warm_up = Load {
        prefill,
        transport,
        ..warm_up
    };
    warm_up.run(address).await?;
    let mut earlier = warm_up.requests();
    // A fresh process pays once for the first use of each page of its buffers and tables.
    if work.figure == Figure::CpuPerRequest && load.pause.is_zero() {
        load.run(address).await?;
        earlier += load.requests();
    }

    let (cpu, machine, memory) = (process.cpu_time(), machine_time(), process.memory("VmRSS"));

    if work.figure == Figure::MemoryPerStream {
        let decode = running
            .workers
            .last()
            .expect("there is a worker")
            .observed();
        let all = (earlier + load.requests()) as u64;
        let grown = async {
            eventually("each stream has a token", async || {
                decode.tokens_generated.get() >= all
            })
            .await;
            process.memory("VmRSS").saturating_sub(memory)
        };
        return tokio::select! {
            ended = load.run(address) => Err(ended.err().unwrap_or_default()),
            grown = grown => Ok([grown as f64 / 1024.0 / load.requests() as f64; 2]),
        };
    }
    let first_tokens = load.run(address).await?;
    let spent = [
        process.cpu_time() - cpu,
        machine_time().saturating_sub(machine),
    ];
    assert!(
        running.has_transferred(earlier + load.requests()),
        "{} skipped transfers",
        subject.name
    );
    let each = |count: usize| spent.map(|time| time.as_secs_f64() * 1e6 / count as f64);
    Ok(match work.figure {
        Figure::CpuPerToken => each(load.requests() * load.tokens),
        Figure::CpuPerRequest => each(load.requests()),
        Figure::FirstToken | Figure::ColdFirstToken => [percentile(&first_tokens, 0.5); 2],
        Figure::MemoryPerStream | Figure::IdleMemory => [memory as f64 / f64::from(1 << 20); 2],
    })
}

/// Prints each row as it is done, and then the whole machine's CPU for the rows that have it.
pub async fn compare(
    subjects: &[Subject],
    mode: Mode,
    rounds: usize,
    only: Option<&str>,
) -> Vec<Row> {
    println!("{mode:?}: median (lowest to highest) of {rounds} interleaved rounds\n");
    Row::print_head("Work", subjects);
    let (mut rows, mut machine_rows) = (Vec::new(), Vec::new());
    for work in works()
        .iter()
        .filter(|work| only.is_none_or(|part| work.name.contains(part)))
    {
        let [mut row, mut machine] =
            [(); 2].map(|()| Row::new(work.name, work.unit, subjects.len()));
        for round in 0..rounds {
            for (index, subject) in subjects.iter().enumerate() {
                let is_plain = matches!(work.load.transport, Transport::Http1);
                if !is_plain && !matches!(subject.kind, Kind::Relay | Kind::Floor | Kind::Pdproxy) {
                    row.left_out[index] = true;
                    machine.left_out[index] = true;
                    continue;
                }
                match measure(subject, mode, work).await {
                    Ok([own, whole]) => {
                        row.samples[index].push(own);
                        machine.samples[index].push(whole);
                    }
                    Err(error) => eprintln!("{} failed round {round}: {error}", subject.name),
                }
            }
        }
        println!("{row}");
        rows.push(row);
        machine_rows.extend(
            matches!(work.figure, Figure::CpuPerToken | Figure::CpuPerRequest).then_some(machine),
        );
    }
    println!();
    Row::print_head("Whole machine", subjects);
    machine_rows.iter().for_each(|row| println!("{row}"));
    rows
}
