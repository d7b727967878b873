//! These flags find workers through Kubernetes, either as pods or in the Leases of other daemons.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use crate::{
    config::{Workers, port, values::positive_seconds},
    role::Role,
};

#[derive(Clone, Debug, Args)]
pub(crate) struct Kubernetes {
    /// Name of a fleet; daemons that are given the same name share their workers through Leases
    #[arg(id = "kubernetes-fleet", long, value_name = "NAME", requires = "node_name", value_parser = |text: &str| name(text, 63))]
    pub fleet: Option<String>,
    /// Service account that owns this daemon's Lease, so that Kubernetes deletes the Lease along with it
    #[arg(long, value_name = "NAME", requires = "kubernetes-fleet", value_parser = |text: &str| name(text, 253))]
    pub lease_owner: Option<String>,
    /// This node's name in Kubernetes
    #[arg(long, value_name = "NAME", value_parser = |text: &str| name(text, 189))]
    pub node_name: Option<String>,
    /// Use the pods that match the selectors as workers; with MoRI-IO, find each instance's nodes in its LeaderWorkerSet
    #[arg(long)]
    pub service_discovery: bool,
    /// Labels of pods that serve whole requests
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = label)]
    selector: Vec<String>,
    /// Labels of prefill pods
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = label)]
    prefill_selector: Vec<String>,
    /// Labels of decode pods
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = label)]
    decode_selector: Vec<String>,
    /// HTTP port of the worker pods
    #[arg(long, value_name = "PORT", default_value_t = 80, value_parser = port())]
    service_discovery_port: u16,
    /// HTTP port of the prefill pods [default: --service-discovery-port]
    #[arg(long, value_name = "PORT", value_parser = port())]
    service_discovery_prefill_port: Option<u16>,
    /// HTTP port of the decode pods [default: --service-discovery-port]
    #[arg(long, value_name = "PORT", value_parser = port())]
    service_discovery_decode_port: Option<u16>,
    /// Namespace of the worker pods [default: all namespaces]
    #[arg(long, value_name = "NAME", value_parser = |text: &str| name(text, 63))]
    pub service_discovery_namespace: Option<String>,
    /// Longest time between two full listings of the pods
    #[arg(id = "service-discovery-relist-secs", long, value_name = "SECS", default_value = "600", value_parser = positive_seconds)]
    pub relist: Duration,
}

fn name(text: &str, max_length: usize) -> Result<String, String> {
    let is_allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    let is_name = (1..=max_length).contains(&text.len())
        && text.bytes().all(is_allowed)
        && text.trim_matches(['-', '.']) == text;
    is_name.then(|| text.to_owned()).ok_or_else(|| {
        format!("expected up to {max_length} lower-case letters, digits, dashes and dots")
    })
}

fn label(text: &str) -> Result<String, &'static str> {
    let is_allowed = |part: &str| {
        part.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
    };
    let pair = text
        .split_once('=')
        .filter(|(key, value)| !key.is_empty() && is_allowed(key) && is_allowed(value));
    pair.map(|_| text.to_owned())
        .ok_or("expected a label such as app=vllm")
}

impl Kubernetes {
    /// Whether any flag needs the API server.
    pub fn is_used(&self) -> bool {
        self.fleet.is_some() || self.service_discovery
    }

    pub fn pod_port(&self, role: Role) -> u16 {
        let for_role = match role {
            Role::Prefill => self.service_discovery_prefill_port,
            Role::Decode => self.service_discovery_decode_port,
            Role::Regular => None,
        };
        for_role.unwrap_or(self.service_discovery_port)
    }

    fn all_selectors(&self) -> [(&'static str, Role, &Vec<String>); 3] {
        [
            ("--selector", Role::Regular, &self.selector),
            ("--prefill-selector", Role::Prefill, &self.prefill_selector),
            ("--decode-selector", Role::Decode, &self.decode_selector),
        ]
    }

    /// The label selector of each role whose pods are watched.
    pub fn selectors(&self, workers: &Workers) -> Vec<(Role, String)> {
        let mut selectors = Vec::new();
        for (_, role, labels) in self.all_selectors() {
            if !labels.is_empty() && self.watches(role, workers) {
                selectors.push((role, labels.join(",")));
            }
        }
        selectors
    }

    fn watches(&self, role: Role, workers: &Workers) -> bool {
        self.service_discovery && workers.disaggregated == (role != Role::Regular)
    }

    /// Returns a warning for each flag that has no effect.
    pub fn check(&self, workers: &Workers) -> Result<Vec<String>> {
        let (has_selectors, uses_moriio) =
            (!self.selectors(workers).is_empty(), workers.uses_moriio());
        ensure!(
            !(has_selectors && uses_moriio),
            "--service-discovery cannot find MoRI-IO workers, which must register: leave out the selectors, and share them with --kubernetes-fleet"
        );
        ensure!(
            !self.service_discovery || has_selectors || uses_moriio,
            "--service-discovery needs --selector, or with --vllm-pd-disaggregation, --prefill-selector and --decode-selector"
        );
        let reason = match (self.service_discovery, workers.disaggregated) {
            (false, _) => "it needs --service-discovery",
            (true, true) => "with --vllm-pd-disaggregation, each role has a selector of its own",
            (true, false) => "it needs --vllm-pd-disaggregation",
        };
        let mut unused = Vec::new();
        for (flag, role, labels) in self.all_selectors() {
            if !labels.is_empty() && !self.watches(role, workers) {
                unused.push(flag);
            }
        }
        if !(self.service_discovery && workers.disaggregated) {
            if self.service_discovery_prefill_port.is_some() {
                unused.push("--service-discovery-prefill-port");
            }
            if self.service_discovery_decode_port.is_some() {
                unused.push("--service-discovery-decode-port");
            }
        }
        if !self.service_discovery && self.service_discovery_port != 80 {
            unused.push("--service-discovery-port");
        }
        if !self.service_discovery && self.service_discovery_namespace.is_some() {
            unused.push("--service-discovery-namespace");
        }
        let warning = |flag| format!("{flag} has no effect: {reason}");
        Ok(unused.into_iter().map(warning).collect())
    }
}
