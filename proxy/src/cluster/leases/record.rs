//! Writes and reads the record of a daemon's workers, which is an annotation on its Lease.
//!
//! Daemons of different releases read each other's records during a roll-out. So a field may be
//! added to version 1 only with a default, and none may change its meaning.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    cluster::{record::known_edits, remote::WorkerReport, settings::SettingEdit},
    config::{Config, MAX_PARALLEL_SIZE, Workers, values::check_group_name},
    discovery::Invalid,
    fleet::MoriioSpec,
    net::Endpoint,
};

const VERSION: u32 = 1;
pub(crate) const FLEET_LABEL: &str = "pdproxy/fleet";
const RECORD: &str = "pdproxy/record";
/// Kubernetes allows 256 KiB for all of an object's annotations.
const MAX_RECORD: usize = 250 << 10;

/// Renewals that a daemon may miss before it is taken for dead.
pub(super) const MISSED_RENEWALS: u32 = 3;
/// The rate for all daemons together. Every renewal is sent to every daemon, so with a fixed period
/// the API server's work would grow with the square of their number.
const RENEWALS_PER_SECOND: u32 = 5;
const SHORTEST_PERIOD: Duration = Duration::from_secs(2);

pub(crate) fn period(daemons: u32) -> Duration {
    SHORTEST_PERIOD.max(Duration::from_secs(daemons.into()) / RENEWALS_PER_SECOND)
}

#[derive(Serialize, Deserialize)]
struct Record<T> {
    version: u32,
    #[serde(default = "Vec::new")]
    workers: Vec<T>,
    /// The daemon's `--peer-address`, if it exchanges hints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    peer_address: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(deserialize_with = "known_edits")]
    settings: Vec<SettingEdit>,
}

#[derive(Clone)]
pub(super) struct OwnLease {
    fleet: String,
    pub lease: Arc<str>,
    /// Differs for each process, so that a restart shows.
    holder: String,
    peer_address: Option<SocketAddr>,
}

impl OwnLease {
    pub fn new(fleet: &str, node: &str, peer_address: Option<SocketAddr>) -> Self {
        Self {
            fleet: fleet.to_owned(),
            lease: format!("{fleet}.{node}").into(),
            holder: format!("{node}/{:016x}", fastrand::u64(..)),
            peer_address: peer_address.filter(|address| !address.ip().is_unspecified()),
        }
    }

    pub fn selector(&self) -> String {
        format!("{FLEET_LABEL}={}", self.fleet)
    }

    pub fn write(
        &self,
        workers: Vec<WorkerReport>,
        settings: Vec<SettingEdit>,
        period: Duration,
    ) -> Lease {
        let mut record = Record {
            version: VERSION,
            workers,
            peer_address: self.peer_address.map(|address| address.to_string()),
            settings,
        };
        let mut text = json!(record).to_string();
        if text.len() > MAX_RECORD {
            // Only long lists of adapters make a record this large. Leaving the names out is safe,
            // because other daemons then take the worker to serve every model.
            for worker in &mut record.workers {
                worker.info.models.names = Arc::default();
            }
            text = json!(record).to_string();
        }
        Lease {
            metadata: ObjectMeta {
                name: Some(self.lease.to_string()),
                labels: Some([(FLEET_LABEL.to_owned(), self.fleet.clone())].into()),
                annotations: Some([(RECORD.to_owned(), text)].into()),
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(self.holder.clone()),
                lease_duration_seconds: Some((period * (MISSED_RENEWALS + 1)).as_secs() as i32),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        }
    }
}

fn require(holds: bool, field: &'static str, problem: &'static str) -> Result<(), Invalid> {
    holds.then_some(()).ok_or(Invalid { field, problem })
}

pub(super) struct LeaseContents {
    /// One bad worker does not spoil the others.
    pub workers: Vec<Result<WorkerReport, Invalid>>,
    pub peer_address: Option<SocketAddr>,
    pub settings: Vec<SettingEdit>,
}

pub(super) fn read(lease: &Lease, config: &Config) -> Result<LeaseContents, Invalid> {
    let malformed = |field| Invalid {
        field,
        problem: "lacks a member, or has one of the wrong form",
    };
    let text = lease.annotations().get(RECORD);
    let record: Record<Value> = text
        .and_then(|text| serde_json::from_str(text).ok())
        .ok_or(malformed("the record"))?;
    let is_known = record.version == VERSION;
    require(is_known, "version", "is not one that this release knows")?;
    let read = |worker| {
        let mut report: WorkerReport =
            serde_json::from_value(worker).map_err(|_| malformed("a worker"))?;
        // No record may make us send prompts in the clear.
        report.spec.endpoint.tls |= config.access.worker_tls;
        check(&report, &config.workers).map(|()| report)
    };
    // This daemon will connect to the address, so it must be one that a worker could have.
    let peer_address = record
        .peer_address
        .filter(|address| Endpoint::parse(address, false).is_ok());
    Ok(LeaseContents {
        workers: record.workers.into_iter().map(read).collect(),
        peer_address: peer_address.and_then(|address| address.parse().ok()),
        settings: record.settings,
    })
}

/// Applies the checks that a registration has to pass, where the types do not enforce them.
fn check(report: &WorkerReport, flags: &Workers) -> Result<(), Invalid> {
    const NO_ADDRESS: &str = "is not an address that could register";
    let WorkerReport { spec, info, status } = report;
    let is_address = |text: &str| Endpoint::parse(text, false).is_ok() && !text.contains('/');
    require(is_address(&spec.endpoint.authority()), "url", NO_ADDRESS)?;
    if let Some(address) = &spec.p2p_address {
        require(is_address(address), "p2p_address", NO_ADDRESS)?;
    }
    require(is_size(spec.dp_size), "dp_size", "is not 1 to 1024")?;
    if let Some(moriio) = &spec.moriio {
        let is_valid = is_valid_moriio(moriio, spec.dp_size);
        require(is_valid, "moriio", "has sizes or ports that cannot be")?;
    }
    if let Some(problem) = spec.config_conflict(flags) {
        let field = "a worker does not fit:";
        return Err(Invalid { field, problem });
    }

    let engines = info.engines.iter().flatten().map(|engine| &**engine);
    let mut names = engines.chain(info.model.as_deref());
    let is_bounded = info.models.is_within_limits()
        && info.engines.len() <= MAX_PARALLEL_SIZE.into()
        && names.all(|name| name.len() <= 1024);
    require(is_bounded, "a name", "is too long, or one too many")?;
    for name in spec.group.iter().chain(&info.root) {
        let is_valid = check_group_name(name).is_ok();
        require(is_valid, "a group", "has a name that cannot be")?;
    }
    let mut shares = status.reports.iter().map(|report| report.kv_usage);
    let are_in_range = status.reports.len() <= spec.dp_size.into()
        && shares.all(|share| (0.0..=1.0).contains(&share));
    require(are_in_range, "reports", "are out of range")
}

fn is_size(size: u16) -> bool {
    (1..=MAX_PARALLEL_SIZE).contains(&size)
}

fn is_valid_moriio(moriio: &MoriioSpec, own_ranks: u16) -> bool {
    let (dp, tp, per_node) = (moriio.dp_size, moriio.tp_size, moriio.ranks_per_node());
    let has_ports = |base: u16| base > 0 && base.checked_add(tp - 1).is_some();
    let hosts = moriio.span.as_ref().map_or(0, |span| span.hosts.len());
    [dp, tp, per_node].into_iter().all(is_size)
        && has_ports(moriio.handshake_port)
        && has_ports(moriio.notify_port)
        && moriio.first_rank.saturating_add(own_ranks) <= dp
        && (hosts == 0 || hosts * usize::from(per_node) == usize::from(dp))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must read this.
    fn version_1() -> Value {
        json!({"version": 1, "workers": [{
            "role": "decode", "url": "http://10.0.0.2:8200", "dp_size": 2, "bootstrap_port": null, "p2p_address": null,
            "moriio": {
                "mode": "write", "host": "10.0.0.1", "handshake_port": 6301, "notify_port": 61005, "tp_size": 2,
                "dp_size": 4, "first_rank": 2, "span": {"ranks_per_node": 2, "hosts": ["10.0.0.1", "10.0.0.2"]},
                "old_form": false,
            },
            "answers": true, "drained": false, "version": "0.35.0", "model": "m", "engines": [],
            "models": {"names": ["m", "adapter"], "bases": [4_565_230_118_741_950_839_u64]},
            "reports": [{"requests": 3, "kv_usage": 0.5, "kv_tokens": 4096, "lacks_prefix_cache": false}],
        }]})
    }

    fn read_one(record: &Value) -> Result<WorkerReport, Invalid> {
        read_record("", record)?.workers.remove(0)
    }

    fn read_record(flags: &str, record: &Value) -> Result<LeaseContents, Invalid> {
        let mut lease = Lease::default();
        lease.metadata.annotations =
            Some([("pdproxy/record".to_owned(), record.to_string())].into());
        read(&lease, &Config::for_test(flags))
    }

    fn record_in(lease: &Lease) -> Value {
        serde_json::from_str(&lease.annotations()["pdproxy/record"]).unwrap()
    }

    #[test]
    fn a_version_1_record_is_read_whole_and_written_alike() {
        let workers = vec![read_one(&version_1()).unwrap()];
        let lease = OwnLease::new("fleet", "node", None).write(workers, vec![], period(3));
        assert_eq!(record_in(&lease), version_1());
        assert_eq!(lease.metadata.name.unwrap(), "fleet.node");
    }

    #[test]
    fn a_record_is_held_to_the_rules_of_a_registration() {
        for (place, value) in [
            ("/version", json!(2)),
            ("/workers/0/url", json!("http://169.254.169.254:80")),
            ("/workers/0/url", json!("http://a___decode_addr_b:80")),
            ("/workers/0/p2p_address", json!("a\r\nX-Evil: 1")),
            ("/workers/0/role", json!("regular")),
            ("/workers/0/dp_size", json!(0)),
            ("/workers/0/moriio", Value::Null),
            ("/workers/0/moriio/host", json!("a,notify:1")),
            ("/workers/0/moriio/tp_size", json!(0)),
            ("/workers/0/moriio/notify_port", json!(65535)),
            ("/workers/0/moriio/first_rank", json!(65535)),
            ("/workers/0/moriio/span/ranks_per_node", json!(0)),
            ("/workers/0/moriio/span/hosts", json!(["10.0.0.1"])),
            ("/workers/0/models/names/0", json!("m".repeat(300))),
            ("/workers/0/reports/0/kv_usage", json!(1e300)),
        ] {
            let mut record = version_1();
            *record.pointer_mut(place).unwrap() = value;
            assert!(read_one(&record).is_err(), "{place}");
        }
    }

    #[test]
    fn a_peer_address_is_optional_and_checked() {
        let address = "10.0.0.1:29001".parse().ok();
        let lease = OwnLease::new("fleet", "node", address).write(vec![], vec![], period(3));
        let mut record = json!({"version": 1, "workers": [], "peer_address": "10.0.0.1:29001"});
        assert_eq!(record_in(&lease), record);
        assert_eq!(read_record("", &record).unwrap().peer_address, address);
        for unusable in ["169.254.0.1:80", "node-1:29001", ""] {
            record["peer_address"] = unusable.into();
            assert_eq!(read_record("", &record).unwrap().peer_address, None);
        }
    }

    #[test]
    fn groups_starts_and_settings_are_optional_and_checked() {
        let mut record = version_1();
        record["settings"] = json!([{"version": 5, "setting": {"group_weights": {"v2": 5.0}}}]);
        let worker = &mut record["workers"][0];
        (worker["group"], worker["root"]) = ("v2".into(), "/weights/2".into());
        worker["start"] = json!({"at": 1000, "first_used": 2000, "port_reused_at": null});
        let settings = read_record("", &record).unwrap().settings;
        let workers = vec![read_one(&record).unwrap()];
        let lease = OwnLease::new("fleet", "node", None).write(workers, settings, period(3));
        assert_eq!(record_in(&lease), record);
        record["workers"][0]["root"] = "a\nb".into();
        assert!(read_one(&record).is_err());
    }

    #[test]
    fn a_workers_path_is_kept() {
        let (mut record, url) = (version_1(), "http://10.0.0.2:8200/pool-1");
        record["workers"][0]["url"] = url.into();
        assert_eq!(read_one(&record).unwrap().spec.endpoint.url(), url);
    }

    #[test]
    fn a_record_cannot_turn_tls_off() {
        let mut contents = read_record("--worker-tls", &version_1()).unwrap();
        let report = contents.workers.remove(0).unwrap();
        assert_eq!(report.spec.endpoint.url(), "https://10.0.0.2:8200");
    }

    #[test]
    fn all_daemons_together_renew_at_most_five_times_a_second() {
        assert_eq!(
            [1, 10, 100, 1000].map(|daemons| period(daemons).as_secs()),
            [2, 2, 20, 200]
        );
    }
}
