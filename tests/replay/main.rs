//! Replays traffic in virtual time, through the proxy's own scheduler and policies and onto modelled engines.
//! `cargo xtask replay` runs it.

mod cache;
mod engine;
mod fleet;
mod model;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use pdproxy_testkit::{
    bench::workloads::positive,
    traffic::{self, Outcome},
};

use crate::{
    fleet::Layout,
    model::{Hardware, Model},
};

#[derive(Parser)]
struct Options {
    /// A folder of WEKA's sessions, or a file in the Mooncake paper's format [default: seeded agents]
    #[arg(long, value_name = "PATH")]
    trace: Option<PathBuf>,
    /// How busy a file's requests would keep prefill, with no cache and no cost of context
    #[arg(long, value_name = "SHARE", default_value = "1", value_parser = positive)]
    load: f64,
    /// The proxy's flags; each use is a run of its own
    #[arg(long, allow_hyphen_values = true, default_values = ["--place-at-once", ""])]
    flags: Vec<String>,
    #[arg(long, default_value = "ideal")]
    hardware: Hardware,
    /// Make the engines this many times as fast
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = positive)]
    faster: f64,
    /// The size of each prefill rank's cache [default: the hardware's]
    #[arg(long, value_name = "TOKENS")]
    cache_tokens: Option<u64>,
    /// Give each decode rank a prefix cache of this size [default: the hardware's]
    #[arg(long, value_name = "TOKENS")]
    decode_cache_tokens: Option<u64>,
    /// Move KV at this many tokens a second [default: the hardware's]
    #[arg(long, value_name = "N", value_parser = positive)]
    transfer_speed: Option<f64>,
    /// Each decode worker's ranks
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    decode_ranks: Vec<u16>,
    #[command(flatten)]
    traffic: traffic::Options,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let [mut prefill, mut decode] = options
        .hardware
        .models()
        .map(|model: Model| model.faster(options.faster));
    prefill.kv_tokens = options.cache_tokens.unwrap_or(prefill.kv_tokens);
    if let Some(tokens) = options.decode_cache_tokens {
        (decode.kv_tokens, decode.caches_prefixes) = (tokens, true);
    }
    if let Some(speed) = options.transfer_speed {
        (prefill.transfer, decode.transfer) = (speed.recip(), speed.recip());
    }
    let layout = Layout {
        prefill: (prefill, vec![1; options.traffic.prefill_workers.into()]),
        decode: (decode, options.decode_ranks),
    };
    println!(
        "| Traffic | Flags | {} Mean gap, ms |\n{}|",
        Outcome::HEADINGS,
        "|---".repeat(11)
    );
    for (name, traffic) in
        options
            .traffic
            .runs(options.trace.as_deref(), options.load, prefill.token_time())?
    {
        for flags in &options.flags {
            let run = layout.replay(&traffic, flags)?;
            println!(
                "| {name} | {flags} | {} {:.1} |",
                run.outcome,
                run.mean_gap * 1e3
            );
        }
    }
    Ok(())
}
