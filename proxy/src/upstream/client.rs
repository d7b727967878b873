//! One thread's HTTP client for workers. It hands out connections for legs, and makes the proxy's
//! own requests, such as health probes.

use std::{rc::Rc, sync::Arc};

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use hyper::{
    HeaderMap, Method, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderName, HeaderValue},
    http::uri::PathAndQuery,
};
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::either::Either;

use super::{
    Connection, EarlyConnection, Tls, connect::dial, connection::HttpConnection,
    http1::WireRequest, pool::IdleConnections,
};
use crate::{
    body::Chunks,
    config::{HealthChecks, Key},
    engine,
    error::{Deadline, Fault, LegError},
    fleet::Worker,
};

/// The longest answer to one of the proxy's own requests. `/metrics` has about 60 KiB for each rank.
const MAX_ANSWER: usize = 8 << 20;
/// Lets a worker's log, or a gateway before it, tell the proxy's own completions from clients'.
const PROBE: HeaderName = HeaderName::from_static("x-pdproxy-probe");

#[derive(Clone)]
pub(crate) struct Upstream {
    pool: Rc<IdleConnections>,
    credentials: Arc<ArcSwap<WorkerCredentials>>,
}

pub(crate) struct WorkerCredentials {
    pub tls: Tls,
    pub api_key: Option<Key>,
}

/// Whether a request may use an idle connection from the pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reuse {
    Allowed,
    Never,
}

impl Upstream {
    pub fn new(credentials: Arc<ArcSwap<WorkerCredentials>>) -> Self {
        Self {
            pool: Rc::default(),
            credentials,
        }
    }

    pub async fn connect(
        &self,
        worker: &Arc<Worker>,
        reuse: Reuse,
    ) -> Result<Connection, LegError> {
        if reuse == Reuse::Allowed
            && let Some(http) = self.pool.take(worker.id)
        {
            let pool = self.pool.clone();
            return Ok(Connection { http, pool });
        }
        self.open(worker).await
    }

    /// Begins a connection for a later leg, unless the pool has one.
    pub fn connect_early(&self, worker: &Arc<Worker>) -> EarlyConnection {
        if self.pool.has_any(worker.id) {
            EarlyConnection::Absent
        } else {
            EarlyConnection::Connecting(self.open(worker))
        }
    }

    /// Boxed, so that a request's future need not have room for a TLS handshake.
    fn open(&self, worker: &Arc<Worker>) -> LocalBoxFuture<'static, Result<Connection, LegError>> {
        let (worker, pool) = (worker.clone(), self.pool.clone());
        let credentials = self.credentials.load_full();
        Box::pin(async move {
            let http = dial::open(&worker, &credentials.tls).await?;
            Ok(Connection { http, pool })
        })
    }

    /// The `Authorization` header that `--api-key` puts on every request.
    pub fn authorization(&self) -> Option<HeaderValue> {
        let credentials = self.credentials.load();
        Some(credentials.api_key.as_ref()?.authorization().clone())
    }

    /// The headers of `own` that have a value take the place of those in `passed`.
    pub fn request<const N: usize>(
        &self,
        worker: &Worker,
        method: &Method,
        target: &PathAndQuery,
        body: Chunks,
        own: [(HeaderName, Option<&HeaderValue>); N],
        passed: &HeaderMap,
    ) -> WireRequest {
        let target = worker.spec.endpoint.target(target.clone());
        let credentials = self.credentials.load();
        let key = credentials.api_key.as_ref().map(Key::authorization);
        let mut request = WireRequest::new(method, &target, body);
        request.add_header(&HOST, &worker.host_header);
        request.add_headers(own.iter().chain([&(AUTHORIZATION, key)]), passed);
        request
    }

    /// Adds no header, except a `Host` if the client sent none.
    pub fn request_as_given(
        worker: &Worker,
        method: &Method,
        target: &PathAndQuery,
        body: Chunks,
        headers: &HeaderMap,
    ) -> WireRequest {
        let mut request = WireRequest::new(method, target, body);
        let host = (!headers.contains_key(HOST)).then_some(&worker.host_header);
        request.add_headers([(HOST, host)].iter(), headers);
        request
    }

    /// Fails unless the worker answers 200 within the timeout of health checks.
    pub async fn get(
        &self,
        worker: &Arc<Worker>,
        target: &PathAndQuery,
        checks: &HealthChecks,
    ) -> Result<Bytes, LegError> {
        let mut body = Vec::new();
        let take = |piece: &[u8]| body.extend_from_slice(piece);
        self.get_in_pieces(worker, target, checks, take).await?;
        Ok(body.into())
    }

    /// The same, for a body that need not be kept whole.
    pub async fn get_in_pieces(
        &self,
        worker: &Arc<Worker>,
        target: &PathAndQuery,
        checks: &HealthChecks,
        take: impl FnMut(&[u8]),
    ) -> Result<(), LegError> {
        let headers = HeaderMap::new();
        let answer = self.fetch(worker, target, None, &headers, take);
        let answer = timeout(checks.timeout, answer).await;
        match answer.map_err(|_| Fault::Late(Deadline::Probe))?? {
            StatusCode::OK => Ok(()),
            status => Err(Fault::Status(status).into()),
        }
    }

    /// Returns `None` if asking again might get an answer, and no bytes if the worker refuses.
    pub async fn get_final(
        &self,
        worker: &Arc<Worker>,
        path: &'static str,
        checks: &HealthChecks,
    ) -> Option<Bytes> {
        let target = PathAndQuery::from_static(path);
        match self.get(worker, &target, checks).await {
            Ok(body) => Some(body),
            Err(error) => error.fault.is_final_answer().then(Bytes::new),
        }
    }

    /// The same, with JSON's null for a refusal.
    pub async fn get_json(
        &self,
        worker: &Arc<Worker>,
        path: &'static str,
        checks: &HealthChecks,
    ) -> Option<Value> {
        let body = self.get_final(worker, path, checks).await?;
        Some(serde_json::from_slice(&body).unwrap_or_default())
    }

    /// Posts one of the proxy's own requests. Returns `None` if asking again might get an answer, and
    /// JSON's null for a refusal. The caller bounds the wait.
    pub async fn probe(
        &self,
        worker: &Arc<Worker>,
        path: &'static str,
        body: Value,
    ) -> Option<Value> {
        let passed = HeaderMap::from_iter([(PROBE, HeaderValue::from_static("weights"))]);
        match self.post(worker, path, body, &passed).await.ok()? {
            (StatusCode::OK, answer) => Some(serde_json::from_slice(&answer).unwrap_or_default()),
            (status, _) if Fault::Status(status).is_final_answer() => Some(Value::Null),
            _ => None,
        }
    }

    /// Returns the answer, whatever its status. The caller bounds the wait.
    pub async fn post(
        &self,
        worker: &Arc<Worker>,
        path: &'static str,
        body: Value,
        headers: &HeaderMap,
    ) -> Result<(StatusCode, Bytes), LegError> {
        let target = PathAndQuery::from_static(path);
        self.call(worker, &target, Some(body), headers).await
    }

    /// The same, and a GET if there is no body.
    pub async fn call(
        &self,
        worker: &Arc<Worker>,
        target: &PathAndQuery,
        body: Option<Value>,
        headers: &HeaderMap,
    ) -> Result<(StatusCode, Bytes), LegError> {
        let json = body.map(|body| body.to_string().into());
        let mut answer = Vec::new();
        let take = |piece: &[u8]| answer.extend_from_slice(piece);
        let status = self.fetch(worker, target, json, headers, take).await?;
        Ok((status, answer.into()))
    }

    /// Sends a POST if there is a `json` body, and otherwise a GET. The answer's body goes to `take`.
    async fn fetch(
        &self,
        worker: &Arc<Worker>,
        target: &PathAndQuery,
        json: Option<Bytes>,
        headers: &HeaderMap,
        take: impl FnMut(&[u8]),
    ) -> Result<StatusCode, LegError> {
        let json_type = HeaderValue::from_static("application/json");
        let (method, content_type) = match json {
            Some(_) => (Method::POST, Some(&json_type)),
            None => (Method::GET, None),
        };
        let mut reuse = Reuse::Allowed;
        loop {
            let body = json.clone().unwrap_or_default().into();
            let own = [(CONTENT_TYPE, content_type)];
            let request = self.request(worker, &method, target, body, own, headers);
            match self.connect(worker, reuse).await?.send(request, None).await {
                Err(error) if error.fault == Fault::Stale => reuse = Reuse::Never,
                Err(error) => return Err(error),
                Ok(mut response) => {
                    response.body_mut().read_pieces(MAX_ANSWER, take).await?;
                    return Ok(response.status());
                }
            }
        }
    }

    pub async fn check_health(
        &self,
        worker: &Arc<Worker>,
        checks: &HealthChecks,
    ) -> Result<(), LegError> {
        if let Some(quicker) = engine::of(worker).quicker_probe(checks) {
            match self.get(worker, &quicker, checks).await {
                // It is of an older release, or was taken for the wrong engine.
                Err(error) if error.fault == Fault::Status(StatusCode::NOT_FOUND) => {}
                answer => return answer.map(drop),
            }
        }
        self.get(worker, &checks.endpoint, checks).await.map(drop)
    }

    pub async fn is_healthy(&self, worker: &Arc<Worker>, checks: &HealthChecks) -> bool {
        self.check_health(worker, checks).await.is_ok()
    }

    /// Asks whether each of the worker's engines can run the model, which `/health` does not show.
    /// Older releases lack that route, and get a health check instead.
    pub async fn can_generate(&self, worker: &Arc<Worker>, checks: &HealthChecks) -> bool {
        let target = PathAndQuery::from_static("/health_generate");
        match self.get(worker, &target, checks).await {
            Err(error) if error.fault == Fault::Status(StatusCode::NOT_FOUND) => {
                self.is_healthy(worker, checks).await
            }
            answer => answer.is_ok(),
        }
    }

    /// Queries a worker's Mooncake bootstrap server, which has a port of its own and neither TLS nor
    /// a key. The caller bounds the wait.
    pub async fn query_bootstrap(
        &self,
        worker: &Arc<Worker>,
        port: u16,
    ) -> Result<Bytes, LegError> {
        let spec = &worker.spec;
        let (stream, _) = dial::tcp(&spec.endpoint.host, port, spec.must_be_private, None).await?;
        let http = HttpConnection::over(Either::Left(stream), worker, None);
        let target = PathAndQuery::from_static("/query");
        let mut request = WireRequest::new(&Method::GET, &target, Chunks::default());
        request.add_header(&HOST, &worker.host_header);
        // The connection gets a pool of its own, so that no leg is ever sent to this port.
        let pool = Rc::default();
        let mut response = Connection { http, pool }.send(request, None).await?;
        response.body_mut().read_up_to(MAX_ANSWER).await
    }

    /// Call this about once a second.
    pub fn close_idle_connections(&self) {
        self.pool.close_expired();
    }
}
