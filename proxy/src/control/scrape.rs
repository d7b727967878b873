//! The Prometheus listener.

use std::{
    cell::RefCell,
    convert::Infallible,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Response,
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use metrics::{Label, counter, gauge};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    fleet::Member,
    kernel::{Guard, Kernel, WorkerCounter},
    listen,
    role::Role,
    server::Server,
    telemetry::{GapReader, series},
};

const MAX_CONNECTIONS: usize = 64;
/// Each connection serves one scrape, within this time.
const SCRAPE_WITHIN: Duration = Duration::from_secs(10);

pub(crate) struct Exporter {
    pub server: Arc<Server>,
    pub recorder: PrometheusHandle,
    pub kernel: Rc<RefCell<Kernel>>,
    pub gaps: RefCell<Vec<GapReader>>,
}

impl Exporter {
    /// Folds samples into their histograms. Unless this runs now and then, they pile up.
    pub fn upkeep(&self) {
        self.gaps
            .borrow_mut()
            .iter_mut()
            .for_each(GapReader::publish);
        self.recorder.run_upkeep();
    }

    /// Answers on any path, as vllm-router's listener does.
    pub async fn serve(self: Rc<Self>, listener: TcpListener, stop: CancellationToken) {
        let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        listen::accept_until(listener, &stop, |stream, _| {
            let Ok(seat) = seats.clone().try_acquire_owned() else {
                return;
            };
            let exporter = self.clone();
            self.server.handoffs.work.spawn_local(async move {
                let service =
                    service_fn(|_| std::future::ready(Ok::<_, Infallible>(exporter.response())));
                let mut http = http1::Builder::new();
                http.keep_alive(false).header_read_timeout(None);
                let _ = timeout(
                    SCRAPE_WITHIN,
                    http.serve_connection(TokioIo::new(stream), service),
                )
                .await;
                drop(seat);
            });
        })
        .await;
    }

    fn response(&self) -> Response<Full<Bytes>> {
        self.upkeep();
        let text = self.recorder.render() + &series::render_once(|| self.record_present_state());
        let mut response = Response::new(Full::from(text));
        let format = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, format);
        response
    }

    fn record_present_state(&self) {
        let (server, kernel) = (&self.server, self.kernel.borrow());
        gauge!(series::CLEANUPS_PENDING).set(server.handoffs.backlog.len() as f64);
        gauge!(series::BUFFERED_BYTES).set(server.buffers.used() as f64);
        gauge!(series::QUEUED).set(server.admission.queued() as f64);
        for (shard, pinned) in kernel
            .pinning()
            .iter()
            .flat_map(|pinning| pinning.pinned())
            .enumerate()
        {
            counter!(series::EBPF_PINNED, "shard" => shard.to_string()).absolute(pinned);
        }
        for (reason, dropped) in kernel.guard.iter().flat_map(Guard::drops) {
            counter!(series::XDP_DROPPED, "reason" => reason).absolute(dropped);
        }
        for member in server.fleet.snapshot().members() {
            record_worker(member, kernel.guard.as_ref());
        }
    }
}

fn record_worker(member: &Member, guard: Option<&Guard>) {
    let worker = &member.worker;
    let labels = [
        Label::new("worker", worker.name.clone()),
        Label::new("role", worker.spec.role.name()),
    ];
    gauge!(series::INFLIGHT, labels.iter()).set(worker.open_legs());
    gauge!(series::WORKER_HEALTHY, labels.iter()).set(u8::from(member.serving));
    counter!(series::WORKER_FAILURES, labels.iter()).absolute(worker.failures.load(Relaxed));
    counter!(series::WORKER_EJECTIONS, labels.iter()).absolute(worker.ejections.load(Relaxed));
    let as_vllm_router = match worker.spec.role {
        Role::Prefill => Some([series::PD_PREFILL_REQUESTS, series::PD_PREFILL_ERRORS]),
        Role::Decode => Some([series::PD_DECODE_REQUESTS, series::PD_DECODE_ERRORS]),
        Role::Regular => None,
    };
    for (name, count) in as_vllm_router
        .into_iter()
        .flatten()
        .zip([&worker.legs, &worker.failures])
    {
        counter!(name, "worker" => worker.spec.endpoint.url()).absolute(count.load(Relaxed));
    }
    if let Some(traffic) = &worker.traffic {
        record_traffic(traffic, &labels);
    }
    if let Some(arrivals) = guard.and_then(|guard| guard.arrivals_from(worker.last_address()?)) {
        counter!(series::XDP_PACKETS, labels.iter()).absolute(arrivals.packets);
        counter!(series::XDP_BYTES, labels.iter()).absolute(arrivals.bytes);
    }
}

/// What the kernel does not measure is left out rather than shown as 0.
fn record_traffic(counter: &WorkerCounter, labels: &[Label]) {
    let Some(traffic) = counter.read() else {
        return;
    };
    let going = |direction: &'static str| [labels, &[Label::new("direction", direction)]].concat();
    counter!(series::EBPF_BYTES, going("tx")).absolute(traffic.tx_bytes);
    counter!(series::EBPF_BYTES, going("rx")).absolute(traffic.rx_bytes);
    counter!(series::EBPF_SEGMENTS, going("rx")).absolute(traffic.rx_segments);
    if counter.watches_senders() {
        counter!(series::EBPF_SEGMENTS, going("tx")).absolute(traffic.tx_segments);
        counter!(series::EBPF_RETRANSMITS, labels.iter()).absolute(traffic.retransmits);
    }
    if traffic.rtt_micros > 0 {
        gauge!(series::EBPF_RTT, labels.iter()).set(traffic.rtt_micros as f64 / 1e6);
    }
}
