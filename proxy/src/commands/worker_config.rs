//! `pdproxy worker-config` prints each MoRI-IO worker's `--kv-transfer-config`, or any worker's
//! `--kv-events-config`.
//!
//! Each of those needs two ranges of ports, and this command chooses ranges that do not overlap.
//! A MoRI-IO worker also needs a handshake port that its peers have not seen, so that range moves
//! from one start to the next.

use std::{
    collections::{HashMap, HashSet},
    iter::{repeat, repeat_n},
    ops::Range,
    process::ExitCode,
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use serde_json::{Value, json};

use crate::{
    config::{parallel_size, port},
    net::{Endpoint, Host},
};

const WORKER: &str = "HOST:PORT[,tp=N][,dp=N][,pp=N][,node=HOST]...";
/// The handshake ranges move through these ports, counted from `--first-port`.
const MOVING_PORTS: Range<u32> = 500..3000;

/// Print one line of JSON for each node of each worker: prefill first, in the order given.
#[derive(Parser)]
#[command(name = "pdproxy worker-config")]
pub(crate) struct Options {
    /// Whether decode reads the KV or prefill writes it; required unless --kv-events is given
    #[arg(long, ignore_case = true, required_unless_present = "kv_events")]
    mode: Option<ModeFlag>,
    /// The proxy's --vllm-discovery-address, as workers reach it; required unless --kv-events is given
    #[arg(long, value_name = "HOST:PORT", value_parser = |text: &str| Endpoint::parse(text, false), required_unless_present = "kv_events")]
    proxy: Option<Endpoint>,
    /// A prefill worker's HTTP address and sizes; `dp` counts all nodes, and `node` names each further one
    #[arg(long, value_name = WORKER)]
    prefill: Vec<Instance>,
    /// A decode worker's HTTP address and sizes, in the same form as --prefill
    #[arg(long, value_name = WORKER)]
    decode: Vec<Instance>,
    /// Where each host's ranges start; the default lies below the ports that Linux hands out itself
    #[arg(long, value_name = "PORT", default_value_t = 26000, value_parser = port())]
    first_port: u16,
    /// A number that grows by one at each restart of a worker, and chooses its handshake port [default: random, or 0 for a worker on several nodes]
    #[arg(long, value_name = "N")]
    start: Option<u64>,
    /// The workers' defer_timeout, and the proxy's flag of this name
    #[arg(long, value_name = "SECS")]
    kv_hold_secs: Option<u32>,
    /// Print --kv-events-config instead, for any connector
    #[arg(long)]
    kv_events: bool,
    /// Print the flags that the proxy needs for these workers instead
    #[arg(long, conflicts_with = "kv_events")]
    proxy_flags: bool,
}

impl Options {
    fn instances(&self) -> impl Iterator<Item = &Instance> {
        self.prefill.iter().chain(&self.decode)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ModeFlag {
    Read,
    Write,
}

#[derive(Clone)]
struct Instance {
    http: Endpoint,
    nodes: Vec<Host>,
    tp: u16,
    dp: u16,
    pp: u16,
}

impl Instance {
    fn gpus_per_node(&self) -> u32 {
        u32::from(self.dp) / self.nodes.len() as u32 * u32::from(self.tp) * u32::from(self.pp)
    }
}

impl FromStr for Instance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',');
        let http = Endpoint::parse(parts.next().unwrap_or_default(), false)
            .map_err(|problem| format!("the address {problem}"))?;
        let mut instance = Self {
            nodes: vec![http.host.clone()],
            http,
            tp: 1,
            dp: 1,
            pp: 1,
        };
        for part in parts {
            match part.split_once('=') {
                Some(("tp", size)) => instance.tp = parallel_size(size)?,
                Some(("dp", size)) => instance.dp = parallel_size(size)?,
                Some(("pp", size)) => instance.pp = parallel_size(size)?,
                Some(("node", host)) => instance.nodes.push(
                    host.parse()
                        .map_err(|problem| format!("a node {problem}"))?,
                ),
                _ => return Err(format!("expected {WORKER}")),
            }
        }
        if usize::from(instance.dp).is_multiple_of(instance.nodes.len()) {
            Ok(instance)
        } else {
            Err("dp is not a multiple of the number of nodes".into())
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (configs, flags) = (configure(options)?, proxy_flags(options));
    if options.proxy_flags {
        println!("{}", flags.join(" "));
    } else {
        configs.iter().for_each(|config| println!("{config}"));
    }
    if !options.kv_events {
        let mut notes = warnings(options);
        if !options.proxy_flags && !flags.is_empty() {
            notes.push(format!("start the proxy with {}", flags.join(" ")));
        }
        notes.iter().for_each(|note| eprintln!("note: {note}"));
    }
    Ok(ExitCode::SUCCESS)
}

/// A registration gives neither an instance's other nodes nor its `defer_timeout`.
fn proxy_flags(options: &Options) -> Vec<String> {
    let mut flags = Vec::new();
    for Instance { http, nodes, .. } in options.instances() {
        if nodes.len() > 1 {
            let others: String = nodes[1..].iter().map(|node| format!(",{node}")).collect();
            flags.push(format!("--moriio-nodes {http}{others}"));
        }
    }
    if let Some(seconds) = options.kv_hold_secs {
        flags.push(format!("--kv-hold-secs {seconds}"));
    }
    flags
}

/// What depends on the model, which this command does not know.
fn warnings(options: &Options) -> Vec<String> {
    let tp_sizes: HashSet<_> = options.instances().map(|instance| instance.tp).collect();
    let warnings = [
        options.instances().any(|instance| instance.dp > 1).then_some(
            "MoRI-IO's DP needs a model with experts; with a dense model the server hangs, so run one for each rank",
        ),
        (options.mode == Some(ModeFlag::Read) && tp_sizes.len() > 1).then_some(
            "READ between unequal TP sizes ends decode, unless the model has MLA or no more KV heads than the smaller size; the proxy makes such pairs only with --allow-unequal-tp",
        ),
        options.instances().any(|instance| instance.nodes.len() > 1).then_some(
            "--moriio-nodes takes the further nodes to be headless; add the port of each that has an API server",
        ),
    ];
    warnings.into_iter().flatten().map(str::to_owned).collect()
}

fn check(options: &Options) -> Result<()> {
    ensure!(
        options.instances().count() > 0,
        "name workers with --prefill and --decode"
    );
    let Some(mode) = options.mode else {
        return Ok(());
    };
    for prefill in &options.prefill {
        let (name, is_one_node) = (&prefill.http, prefill.nodes.len() == 1);
        ensure!(
            is_one_node || mode == ModeFlag::Write,
            "{name}: READ cannot fetch from several nodes: use --mode write"
        );
        ensure!(
            prefill.pp == 1 || (is_one_node && mode == ModeFlag::Write),
            "{name}: PP works only on one node, in WRITE"
        );
        for decode in &options.decode {
            ensure!(
                prefill.tp.is_multiple_of(decode.tp) || decode.tp.is_multiple_of(prefill.tp),
                "{name} and {}: neither TP size divides the other",
                decode.http
            );
        }
    }
    if let Some(decode) = options.decode.iter().find(|decode| decode.pp > 1) {
        bail!("{}: decode cannot use PP", decode.http);
    }
    Ok(())
}

/// The ports in use on each host.
#[derive(Default)]
struct UsedPorts<'a>(HashMap<&'a Host, Vec<Range<u32>>>);

impl<'a> UsedPorts<'a> {
    fn overlap(&self, hosts: &[Host], start: u32, width: u32) -> Option<&Range<u32>> {
        let mut in_use = hosts.iter().filter_map(|host| self.0.get(host)).flatten();
        in_use.find(|range| range.start < start + width && start < range.end)
    }

    /// Reserves the lowest range at or above `first` that is free on all of the hosts.
    fn reserve(&mut self, hosts: &'a [Host], first: u16, width: u32) -> Option<u16> {
        let mut start = u32::from(first);
        while let Some(blocker) = self.overlap(hosts, start, width) {
            start = blocker.end;
        }
        for host in hosts {
            self.0.entry(host).or_default().push(start..start + width);
        }
        u16::try_from(start + width - 1)
            .and(u16::try_from(start))
            .ok()
    }
}

fn configure(options: &Options) -> Result<Vec<Value>> {
    check(options)?;
    let mut used = UsedPorts::default();
    let proxy = options.proxy.as_ref();
    if let Some(proxy) = proxy {
        used.reserve(std::slice::from_ref(&proxy.host), proxy.port, 1);
    }
    for Instance { http, nodes, .. } in options.instances() {
        ensure!(
            used.reserve(nodes, http.port, 1) == Some(http.port),
            "port {} is used twice on one of {http}'s nodes",
            http.port
        );
    }

    let mut reserve = |nodes, width| {
        used.reserve(nodes, options.first_port, width)
            .context("the ports run past 65535: lower --first-port")
    };
    // Transfers get their ports first, so that those are the same with and without events.
    let (mut transfers, mut end) = (Vec::new(), 0_u32);
    for instance in options.instances() {
        let mut base = || reserve(&instance.nodes, instance.gpus_per_node());
        let (handshake, notify) = (base()?, base()?);
        end = end.max(u32::from(notify) + instance.gpus_per_node());
        transfers.push((instance, handshake, notify));
    }
    let mut events = Vec::new();
    for instance in options.instances() {
        let mut base = || reserve(&instance.nodes, instance.dp.into());
        events.push(base().and_then(|publisher| Ok([publisher, base()?])));
    }

    let mut configs = Vec::new();
    if options.kv_events {
        for (instance, ports) in options.instances().zip(events) {
            // A rank adds its number in the whole instance to each port. Without the `*`, vLLM's PUB
            // socket would connect to the address instead of listening on it.
            let [endpoint, replay] = ports?.map(|port| format!("tcp://*:{port}"));
            let config = json!({
                "enable_kv_cache_events": true, "publisher": "zmq",
                "endpoint": endpoint, "replay_endpoint": replay,
            });
            configs.extend(vec![config; instance.nodes.len()]);
        }
        return Ok(configs);
    }

    let stride = end - u32::from(options.first_port);
    let roles = repeat_n("kv_producer", options.prefill.len()).chain(repeat("kv_consumer"));
    for (role, (instance, first_handshake, notify)) in roles.zip(transfers) {
        let handshake = handshake_port(options, instance, first_handshake, stride, &used);
        let mut extra = json!({
            "read_mode": options.mode == Some(ModeFlag::Read),
            "proxy_ip": proxy.map(|proxy| &proxy.host), "proxy_ping_port": proxy.map(|proxy| proxy.port),
            "http_port": instance.http.port, "handshake_port": handshake, "notify_port": notify,
        });
        if let Some(seconds) = options.kv_hold_secs {
            extra["defer_timeout"] = seconds.into();
        }
        for node in &instance.nodes {
            extra["host_ip"] = json!(node);
            configs.push(json!({"kv_connector": "MoRIIOConnector", "kv_role": role, "kv_connector_extra_config": extra}));
        }
    }
    Ok(configs)
}

/// Start 0 has the range at `first`, and each later one has that range moved by a multiple of
/// `stride`. All workers' ranges fit into one stride, so no two meet whatever their starts are.
fn handshake_port(
    options: &Options,
    instance: &Instance,
    first: u16,
    stride: u32,
    used: &UsedPorts<'_>,
) -> u32 {
    let (first, width) = (u32::from(first), instance.gpus_per_node());
    let shifts = (MOVING_PORTS.start.max(stride)..MOVING_PORTS.end.saturating_sub(stride))
        .step_by(stride as usize);
    let is_free = |&port: &u32| {
        port + width <= 1 << 16 && used.overlap(&instance.nodes, port, width).is_none()
    };
    let mut ports = vec![first];
    ports.extend(shifts.map(|shift| first + shift).filter(is_free));
    // Each node of a worker may run this command itself, and all must get the same port.
    let by_default = if instance.nodes.len() > 1 {
        0
    } else {
        fastrand::u64(..)
    };
    ports[(options.start.unwrap_or(by_default) % ports.len() as u64) as usize]
}
