//! Serves the metrics port, which has Prometheus's scrapes and the status page.

use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Request, Response,
    body::Incoming,
    header::{ACCEPT, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use metrics::{counter, gauge};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{net::TcpListener, sync::Semaphore, task::JoinError, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{router_series, status, tenant_series, utilization::Utilization, worker_series};
use crate::{
    fleet::{HealthStatus, Worker},
    kernel::{Kernel, XdpGuard},
    listen,
    observe::{
        export::status::{Status, StatusHistory},
        gaps::GapReader,
        log, series,
        shard::SharedMetrics,
        waiting::Awaiting,
    },
    server::Server,
};

const MAX_CONNECTIONS: usize = 64;
/// Each connection serves one scrape, within this time.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
/// The page can load nothing from elsewhere.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:";

pub(crate) struct Exporter {
    pub server: Arc<Server>,
    pub kernel: Rc<RefCell<Kernel>>,
    shards: Vec<SharedMetrics>,
    gaps: RefCell<Vec<GapReader>>,
    history: RefCell<StatusHistory>,
    utilization: RefCell<Utilization>,
    recorder: PrometheusHandle,
}

impl Exporter {
    pub fn new(
        server: Arc<Server>,
        kernel: Kernel,
        shards: Vec<SharedMetrics>,
        recorder: PrometheusHandle,
    ) -> Self {
        let gaps = RefCell::new(shards.iter().map(SharedMetrics::gap_reader).collect());
        Self {
            server,
            kernel: Rc::new(RefCell::new(kernel)),
            shards,
            gaps,
            history: RefCell::default(),
            utilization: RefCell::default(),
            recorder,
        }
    }

    /// Moves recorded samples into their histograms. They pile up unless this is called regularly.
    pub fn upkeep(&self) {
        self.gaps
            .borrow_mut()
            .iter_mut()
            .for_each(GapReader::publish);
        self.recorder.run_upkeep();
    }

    pub fn sample_trends(&self) {
        let events = self.gaps.borrow().iter().map(|reader| reader.events).sum();
        let trends = &mut self.history.borrow_mut().trends;
        trends.sample(&self.shards, events, &self.server.fleet);
    }

    /// Call this twice a second.
    pub fn sample_fleet(&self) {
        let snapshot = self.server.fleet.snapshot();
        self.utilization.borrow_mut().sample(&snapshot);
        self.history.borrow_mut().departures.follow(&snapshot);
    }

    fn status(&self) -> String {
        let (history, utilization) = (&mut self.history.borrow_mut(), self.utilization.borrow());
        let status = Status::new(&self.server, &self.shards, history, &utilization);
        serde_json::to_string(&status).unwrap_or_default()
    }

    pub async fn serve(self: Rc<Self>, listener: TcpListener, stop: CancellationToken) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        listen::accept_until(listener, &stop, |stream, _| {
            let Ok(permit) = permits.clone().try_acquire_owned() else {
                return;
            };
            let exporter = self.clone();
            self.server.shared.work.spawn_local(async move {
                let service = service_fn(|request| exporter.respond(request));
                let mut http = http1::Builder::new();
                http.keep_alive(false).header_read_timeout(None);
                let _ = timeout(
                    SCRAPE_TIMEOUT,
                    http.serve_connection(TokioIo::new(stream), service),
                )
                .await;
                drop(permit);
            });
        })
        .await;
    }

    /// Like vllm-router, this answers a scraper on any path.
    async fn respond(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, JoinError> {
        let accepted = request
            .headers()
            .get(ACCEPT)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default();
        let is_scraper = accepted.contains("text/plain") || accepted.contains("openmetrics");
        let (format, body) = match request.uri().path() {
            "/" if !is_scraper => ("text/html; charset=utf-8", Full::from(status::PAGE)),
            status::PATH => ("application/json", self.status().into()),
            _ => (
                "text/plain; version=0.0.4; charset=utf-8",
                self.scrape().await?.into(),
            ),
        };
        let mut response = Response::new(body);
        let headers = [
            (CONTENT_TYPE, format),
            (CONTENT_SECURITY_POLICY, PAGE_POLICY),
        ];
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        Ok(response)
    }

    async fn scrape(&self) -> Result<String, JoinError> {
        self.upkeep();
        let recorded = self.recorder.render();
        let aliases = router_series::aliases(&recorded);
        let text = recorded + &aliases + &series::render_once(|| self.record_current_state());
        let workers = {
            let own_only = self.server.config.telemetry.own_worker_metrics;
            let is_exported_elsewhere =
                |worker: &Worker| own_only && worker.is_remote() && worker.needs_no_probe();
            // A header's text becomes a label only once a worker has answered at that address.
            let is_unproven = |worker: &Worker| {
                worker.is_named_by_header() && worker.health() == HealthStatus::Starting
            };
            let snapshot = self.server.fleet.snapshot();
            let views = snapshot
                .views()
                .iter()
                .filter(|view| !is_exported_elsewhere(&view.worker) && !is_unproven(&view.worker));
            worker_series::render(
                views,
                self.kernel.borrow().guard.as_ref(),
                self.server.config.clone(),
            )
        };
        let tenants = tenant_series::render(&self.server.shared).await?;
        Ok(text + &workers.await? + &tenants)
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
        gauge!(series::QUEUED).set(server.shared.scheduler.queue.waiting_for_permits() as f64);
        self.utilization.borrow().record();
        counter!(series::LOG_DROPPED).absolute(log::dropped_lines());
        for awaiting in Awaiting::ALL {
            gauge!(series::OLDEST_WAITING, "awaiting" => awaiting.label())
                .set(SharedMetrics::longest_wait(&self.shards, awaiting, None));
        }
        for (shard, pinned) in kernel
            .pinning()
            .iter()
            .flat_map(|pinning| pinning.pinned())
            .enumerate()
        {
            counter!(series::EBPF_PINNED, "shard" => shard.to_string()).absolute(pinned);
        }
        for (reason, dropped) in kernel.guard.iter().flat_map(XdpGuard::drops) {
            counter!(series::XDP_DROPPED, "reason" => reason).absolute(dropped);
        }
    }
}
