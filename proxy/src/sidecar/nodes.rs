//! Looks up the nodes that the MoRI-IO flags name. Workers know each other by address, and a pod's
//! address changes when it is replaced.

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use tokio::{net::lookup_host, time::timeout};

use crate::{
    config::WriteSettings,
    net::{Host, check_worker_ip},
};

/// IPv4 addresses, as MoRI-IO takes no others.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Nodes {
    pub own: Host,
    pub prefill: Vec<Host>,
    pub decode: Vec<Host>,
}

impl Nodes {
    pub async fn resolve(flags: &WriteSettings) -> Result<Self> {
        let one = async |flag: &str, host: &Host| {
            let found = timeout(flags.resolve_timeout, address_of(host)).await;
            let found = found.unwrap_or_else(|_| bail!("the resolver does not answer"));
            found.with_context(|| format!("{flag}: cannot use {host}"))
        };
        let all = async |flag, hosts: &[Host]| {
            try_join_all(hosts.iter().map(|host| one(flag, host))).await
        };
        Ok(Self {
            own: one("--moriio-local-pod-ip", &flags.own_host).await?,
            prefill: all("--moriio-remote-hosts", &flags.prefill.nodes).await?,
            decode: all("--moriio-decode-hosts", &flags.decode.nodes).await?,
        })
    }
}

async fn address_of(host: &Host) -> Result<Host> {
    let addresses = lookup_host((host.to_string(), 0)).await?;
    let usable =
        addresses.filter(|address| address.is_ipv4() && check_worker_ip(address.ip()).is_ok());
    // Resolvers rotate their answers, which must not look like a move.
    let lowest = usable.map(|address| Host::Ip(address.ip())).min();
    lowest.context("it has no IPv4 address that a worker may have")
}
