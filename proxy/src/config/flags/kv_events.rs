//! These flags say where workers' KV events come from, and what an offloaded block is worth.

use clap::Args;

use crate::{
    config::values::{fraction, size_from},
    net::{Endpoint, Host, parse_port},
};

const SOURCE: &str = "URL=ENDPOINT[,ENDPOINT...]";

#[derive(Clone, Debug, Args)]
pub(crate) struct KvEvents {
    /// Follow no worker's KV events, and tag no leg
    #[arg(long)]
    pub no_kv_events: bool,
    /// Memory for what KV events report, over all ranks; a rank that does not fit keeps the estimate
    #[arg(long, value_name = "BYTES", default_value = "512Mi", value_parser = |text: &str| size_from::<usize>(0, text))]
    pub kv_events_bytes: usize,
    /// Where a worker publishes KV events, as one tcp://HOST:PORT for each DP rank [default: from the worker's /kv_event_sources]
    #[arg(long, value_name = SOURCE, num_args = 1..)]
    kv_event_source: Vec<String>,
    /// The same as --kv-event-source
    #[arg(long, value_name = SOURCE, num_args = 1..)]
    pd_kv_events: Vec<String>,
    /// Where such a worker replays its KV events
    #[arg(long, value_name = SOURCE, num_args = 1..)]
    kv_event_replay_source: Vec<String>,
    /// What a block that was offloaded to the host's memory is worth, if one on the GPU is worth 1
    #[arg(long, value_name = "SHARE", default_value = "0.8", value_parser = fraction)]
    pub kv_penalty_host: f64,
    /// The same for a block in an external store
    #[arg(long, value_name = "SHARE", default_value = "0.6", value_parser = fraction)]
    pub kv_penalty_external: f64,
    /// The same for a block on disk
    #[arg(long, value_name = "SHARE", default_value = "0.3", value_parser = fraction)]
    pub kv_penalty_disk: f64,
}

/// The sockets of one DP rank.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EventSource {
    pub publisher: ZmqAddress,
    pub replay: Option<ZmqAddress>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ZmqAddress {
    pub host: Host,
    pub port: u16,
}

impl ZmqAddress {
    /// Reads `tcp://HOST:PORT`. A wildcard stands for the worker's own host.
    pub fn parse(text: &str, worker: &Endpoint) -> Result<Self, &'static str> {
        let address = text
            .strip_prefix("tcp://")
            .ok_or("does not start with tcp://")?;
        let (host, port) = address.rsplit_once(':').ok_or("has no port")?;
        let host = match host {
            "*" | "0.0.0.0" | "[::]" | "::" => worker.host.clone(),
            host => host.parse()?,
        };
        let port = parse_port(port)?;
        Ok(Self { host, port })
    }
}

impl KvEvents {
    /// The sources that the flags give a worker, in the order of its ranks.
    pub fn sources_of(&self, worker: &Endpoint) -> Option<Vec<EventSource>> {
        let find = |values: &[String]| {
            let mut usable = values.iter().filter_map(|value| parse_source(value).ok());
            usable
                .rfind(|(url, _)| url == worker)
                .map(|(_, addresses)| addresses)
        };
        let publishers = find(&self.kv_event_source).or_else(|| find(&self.pd_kv_events))?;
        let mut replays = find(&self.kv_event_replay_source).into_iter().flatten();
        let source = |publisher| EventSource {
            publisher,
            replay: replays.next(),
        };
        Some(publishers.into_iter().map(source).collect())
    }

    /// Returns a warning for each source that is unusable. Events only improve routing, so such a
    /// source does not stop the proxy.
    pub(super) fn check(&self) -> Vec<String> {
        let flags = [
            ("--kv-event-source", &self.kv_event_source),
            ("--pd-kv-events", &self.pd_kv_events),
            ("--kv-event-replay-source", &self.kv_event_replay_source),
        ];
        let mut warnings = Vec::new();
        for (flag, values) in flags {
            let problems = values.iter().filter_map(|value| parse_source(value).err());
            warnings.extend(problems.map(|problem| format!("{flag} has no effect: {problem}")));
        }
        warnings
    }
}

fn parse_source(value: &str) -> Result<(Endpoint, Vec<ZmqAddress>), String> {
    let (url, addresses) = value
        .split_once('=')
        .ok_or_else(|| format!("{value} is not {SOURCE}"))?;
    let worker = Endpoint::from_url_or_address(url.trim(), false)
        .map_err(|problem| format!("{url} {problem}"))?;
    let parse = |text: &str| {
        ZmqAddress::parse(text.trim(), &worker).map_err(|problem| format!("{text} {problem}"))
    };
    let addresses = addresses.split(',').map(parse).collect::<Result<_, _>>()?;
    Ok((worker, addresses))
}
