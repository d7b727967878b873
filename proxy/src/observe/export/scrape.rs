//! Serves the metrics port, which has Prometheus's scrapes and the status page.

use std::{cell::RefCell, net::IpAddr, rc::Rc, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    header::{ACCEPT, CONTENT_SECURITY_POLICY, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use metrics::{counter, gauge};
use metrics_exporter_prometheus::PrometheusHandle;
use pdproxy_ebpf::Arrivals;
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    task::{JoinError, spawn_blocking},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    TenantTotals, router_series,
    status::{self, Status, StatusHistory},
    tenant_series, worker_series,
};
use crate::{
    fleet::{HealthStatus, Worker, WorkerView},
    kernel::{Kernel, XdpGuard},
    listen,
    observe::{Awaiting, SharedMetrics, gaps::GapReader, log, series},
    respond,
    server::Server,
};

const MAX_CONNECTIONS: usize = 64;
/// Each connection serves one scrape, within this time.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
const SCRAPE_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
/// The page can load nothing from elsewhere.
const PAGE_POLICY: HeaderValue = HeaderValue::from_static(
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:",
);

pub(crate) struct Exporter {
    pub server: Arc<Server>,
    pub kernel: Rc<RefCell<Kernel>>,
    pub totals: Option<Arc<TenantTotals>>,
    shards: Vec<SharedMetrics>,
    /// One for each of `shards`.
    gaps: RefCell<Vec<GapReader>>,
    history: RefCell<StatusHistory>,
    recorder: PrometheusHandle,
}

impl Exporter {
    pub fn new(
        server: Arc<Server>,
        totals: Option<Arc<TenantTotals>>,
        kernel: Kernel,
        shards: Vec<SharedMetrics>,
        recorder: PrometheusHandle,
    ) -> Self {
        Self {
            server,
            totals,
            kernel: Rc::new(RefCell::new(kernel)),
            gaps: RefCell::new(shards.iter().map(|_| GapReader::default()).collect()),
            shards,
            history: RefCell::default(),
            recorder,
        }
    }

    /// Moves recorded samples into their histograms. They pile up unless this is called regularly.
    pub fn upkeep(&self) {
        for (reader, shard) in self.gaps.borrow_mut().iter_mut().zip(&self.shards) {
            reader.publish(&shard.gaps);
        }
        self.recorder.run_upkeep();
    }

    pub fn sample_trends(&self) {
        let events = self.gaps.borrow().iter().map(|reader| reader.events).sum();
        let mut history = self.history.borrow_mut();
        history.trends.sample(&self.shards, events);
        history.workers.sample(&self.server.fleet.snapshot());
    }

    /// Call this twice a second.
    pub fn sample_fleet(&self) {
        let snapshot = self.server.fleet.snapshot();
        let mut history = self.history.borrow_mut();
        history.utilization.sample(&snapshot, &self.server.shared);
        history.follow(&snapshot);
    }

    fn status(&self) -> String {
        let status = Status::new(&self.server, &self.shards, &mut self.history.borrow_mut());
        serde_json::to_string(&status).unwrap_or_default()
    }

    pub async fn serve(self: Rc<Self>, listener: TcpListener, stop: CancellationToken) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        listen::accept_until(listener, &stop, |stream, peer| {
            let Ok(permit) = permits.clone().try_acquire_owned() else {
                return;
            };
            let exporter = self.clone();
            self.server.shared.work.spawn_local(async move {
                let service = service_fn(|request| exporter.respond(request, peer.ip()));
                let mut http = http1::Builder::new();
                http.keep_alive(false).header_read_timeout(None);
                let connection = http.serve_connection(TokioIo::new(stream), service);
                let _ = timeout(SCRAPE_TIMEOUT, connection).await;
                drop(permit);
            });
        })
        .await;
    }

    /// Like vllm-router, this answers a scraper on any path.
    async fn respond(
        &self,
        request: Request<Incoming>,
        peer: IpAddr,
    ) -> Result<Response<Full<Bytes>>, JoinError> {
        let accept = request.headers().get(ACCEPT);
        let accepted = accept.map_or("", |value| value.to_str().unwrap_or_default());
        let is_scraper = accepted.contains("text/plain") || accepted.contains("openmetrics");
        let (format, body) = match request.uri().path() {
            "/" if !is_scraper => ("text/html; charset=utf-8", status::PAGE.into()),
            status::PATH => ("application/json", self.status().into()),
            _ => (
                SCRAPE_FORMAT,
                self.scrape(is_scraper.then_some(peer)).await?.into(),
            ),
        };
        let mut response = respond::with_body(StatusCode::OK, format, body);
        response
            .headers_mut()
            .insert(CONTENT_SECURITY_POLICY, PAGE_POLICY);
        Ok(response.map(Full::new))
    }

    async fn scrape(&self, scraper: Option<IpAddr>) -> Result<String, JoinError> {
        self.upkeep();
        let recorded = self.recorder.render();
        let aliases = router_series::aliases(&recorded);
        let text = recorded + &aliases + &series::render_once(|| self.record_current_state());
        let (server, workers, totals) = (
            self.server.clone(),
            self.exported_workers(),
            self.totals.clone(),
        );
        // A thousand slots, or many tenants with many models, take milliseconds.
        let rest = spawn_blocking(move || {
            series::render_once(|| {
                for (view, arrivals) in workers {
                    worker_series::record(&view, arrivals);
                    router_series::record_worker(&view, &server.config());
                }
                tenant_series::record(&server.shared.scheduler);
                totals.inspect(|totals| totals.record(scraper));
            })
        });
        Ok(text + &rest.await?)
    }

    fn exported_workers(&self) -> Vec<(Arc<WorkerView>, Option<Arrivals>)> {
        let own_only = self.server.config().telemetry.own_worker_metrics;
        let is_exported_elsewhere =
            |worker: &Worker| own_only && worker.is_remote() && worker.needs_no_probe();
        // A header's text becomes a label only once a worker has answered at that address.
        let is_unproven = |worker: &Worker| {
            worker.is_named_by_header() && worker.health() == HealthStatus::Starting
        };
        let guard = &self.kernel.borrow().guard;
        let arrivals = |worker: &Worker| guard.as_ref()?.arrivals_from(worker.last_address()?);
        let snapshot = self.server.fleet.snapshot();
        let views = snapshot.views().iter();
        views
            .filter(|view| !is_exported_elsewhere(&view.worker) && !is_unproven(&view.worker))
            .map(|view| (view.clone(), arrivals(&view.worker)))
            .collect()
    }

    fn record_current_state(&self) {
        let (server, kernel) = (&self.server, self.kernel.borrow());
        gauge!(series::READY).set(u8::from(server.unready_reason().is_none()));
        router_series::record_fleet(&server.fleet.snapshot());
        gauge!(series::DAEMONS).set(server.fleet.daemons.count());
        for (group, weight) in server.fleet.settings.group_weights() {
            gauge!(series::GROUP_WEIGHT, "group" => group).set(weight);
        }
        gauge!(series::CLEANUPS_PENDING).set(server.shared.cleanups.len() as f64);
        gauge!(series::BUFFERED_BYTES).set(server.shared.scheduler.memory.used() as f64);
        gauge!(series::QUEUED).set(server.shared.scheduler.for_permits.waiting() as f64);
        self.history.borrow().utilization.record();
        counter!(series::LOG_DROPPED).absolute(log::dropped_lines());
        for awaiting in Awaiting::ALL {
            gauge!(series::OLDEST_WAITING, "awaiting" => awaiting.label())
                .set(SharedMetrics::longest_wait(&self.shards, awaiting, None));
        }
        let pinned = kernel.pinning().into_iter().flat_map(|all| all.pinned());
        for (shard, pinned) in pinned.enumerate() {
            counter!(series::EBPF_PINNED, "shard" => shard.to_string()).absolute(pinned);
        }
        for (reason, dropped) in kernel.guard.iter().flat_map(XdpGuard::drops) {
            counter!(series::XDP_DROPPED, "reason" => reason).absolute(dropped);
        }
    }
}
