//! Records the Prometheus series of each worker and slot.
//!
//! They are recorded anew for every scrape, so a worker's series disappear when the worker does.

use std::sync::atomic::Ordering::Relaxed;

use metrics::{Label, SharedString, counter, gauge};
use pdproxy_ebpf::Arrivals;

use crate::{
    fleet::{Worker, WorkerView},
    kernel::WorkerCounter,
    observe::series,
    role::Role,
};

pub(super) fn with(
    labels: &[Label],
    name: &'static str,
    value: impl Into<SharedString>,
) -> Vec<Label> {
    [labels, &[Label::new(name, value)]].concat()
}

pub(super) fn record(view: &WorkerView, arrivals: Option<Arrivals>) {
    let worker = &view.worker;
    let labels = [
        Label::new("worker", worker.name.clone()),
        Label::new("role", worker.spec.role.name()),
    ];
    gauge!(series::INFLIGHT, labels.iter()).set(worker.open_legs());
    gauge!(series::WORKER_HEALTHY, labels.iter()).set(u8::from(view.serving));
    counter!(series::WORKER_FAILURES, labels.iter()).absolute(worker.failures.load(Relaxed));
    counter!(series::WORKER_EJECTIONS, labels.iter()).absolute(worker.ejections.load(Relaxed));
    gauge!(series::WORKER_WARNINGS, labels.iter()).set(view.warnings.len() as f64);
    let state = with(&labels, "state", view.state());
    let cause = worker.cause().unwrap_or("none");
    gauge!(series::WORKER_STATE, with(&state, "cause", cause)).set(1);
    if let Some(group) = &view.group.name {
        gauge!(series::WORKER_GROUP, with(&labels, "group", group.clone())).set(1);
    }
    if worker.spec.moriio.is_some() {
        gauge!(series::WORKER_STALE_PEERS, labels.iter()).set(view.stale_peers as f64);
    }
    for (decode, total) in worker.failed_pairs.totals() {
        counter!(series::PAIR_FAILURES, "prefill" => worker.name.clone(), "decode" => decode)
            .absolute(total);
    }
    record_slots(worker, &labels);
    if let Some(traffic) = &worker.traffic {
        record_traffic(traffic, &labels);
    }
    if let Some(arrivals) = arrivals {
        counter!(series::XDP_PACKETS, labels.iter()).absolute(arrivals.packets);
        counter!(series::XDP_BYTES, labels.iter()).absolute(arrivals.bytes);
    }
}

fn record_slots(worker: &Worker, labels: &[Label]) {
    let reports = worker.reports();
    for (rank, load) in worker.loads.iter().enumerate() {
        // In a large fleet, a daemon never uses most of the other daemons' slots.
        if worker.is_remote() && load.legs_begun() == 0 {
            continue;
        }
        let labels = with(labels, "rank", rank.to_string());
        gauge!(series::SLOT_INFLIGHT, labels.iter()).set(load.legs());
        gauge!(series::SLOT_WORK, labels.iter()).set(load.work() as f64);
        if worker.spec.role != Role::Decode {
            gauge!(series::SLOT_BACKLOG, labels.iter()).set(load.backlog() as f64);
        }
        counter!(series::SLOT_LEGS, labels.iter()).absolute(load.legs_begun());
        if let Some(waited) = load.first_output() {
            gauge!(series::SLOT_FIRST_OUTPUT, labels.iter()).set(waited);
        }
        if let Some(report) = reports.get(rank) {
            gauge!(series::SLOT_KV_USAGE, labels.iter()).set(report.kv_usage);
        }
    }
}

/// What the kernel does not measure is left out rather than shown as 0.
fn record_traffic(counter: &WorkerCounter, labels: &[Label]) {
    let Some(traffic) = counter.read() else {
        return;
    };
    let with_direction = |direction| with(labels, "direction", direction);
    counter!(series::EBPF_BYTES, with_direction("tx")).absolute(traffic.tx_bytes);
    counter!(series::EBPF_BYTES, with_direction("rx")).absolute(traffic.rx_bytes);
    counter!(series::EBPF_SEGMENTS, with_direction("rx")).absolute(traffic.rx_segments);
    if counter.watches_senders() {
        counter!(series::EBPF_SEGMENTS, with_direction("tx")).absolute(traffic.tx_segments);
        counter!(series::EBPF_RETRANSMITS, labels.iter()).absolute(traffic.retransmits);
    }
    if counter.redirects() {
        counter!(series::EBPF_REDIRECTED, labels.iter()).absolute(traffic.redirected_bytes);
    }
    if traffic.rtt_micros > 0 {
        gauge!(series::EBPF_RTT, labels.iter()).set(traffic.rtt_micros as f64 / 1e6);
    }
}
