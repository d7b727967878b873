//! Connections to workers. Each thread has its own, so none is ever shared or locked.

mod connection;
mod dial;
pub(crate) mod notify;
mod pool;
mod reply;
mod waker;

use std::{rc::Rc, sync::Arc};

use bytes::Bytes;
use hyper::{
    HeaderMap, Method, Request, StatusCode,
    header::{AUTHORIZATION, HOST},
    http::uri::PathAndQuery,
};
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::either::Either;

pub(crate) use self::{connection::Connection, dial::Tls, reply::Reply};
use self::{connection::HttpConnection, pool::Pool};
use crate::{
    body::Chunks,
    config::{HealthChecks, Key},
    error::{Deadline, Fault},
    fleet::Worker,
};

/// Of the proxy's own questions to a worker. `/metrics` has about 60 KiB for each rank.
const MAX_ANSWER: usize = 8 << 20;

pub(crate) struct Upstream {
    pool: Rc<Pool>,
    tls: Arc<Tls>,
    api_key: Option<Key>,
}

/// Whether an idle connection will do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reuse {
    Allowed,
    Never,
}

impl Upstream {
    pub fn new(tls: Arc<Tls>, api_key: Option<Key>) -> Self {
        let pool = Rc::default();
        Self { pool, tls, api_key }
    }

    pub async fn connect(&self, worker: &Arc<Worker>, reuse: Reuse) -> Result<Connection, Fault> {
        if reuse == Reuse::Allowed
            && let Some(wire) = self.pool.take(worker.id)
        {
            return Ok(Connection::new(wire, worker.id, self.pool.clone()));
        }
        // Boxed, so that a request's future need not have room for a TLS handshake.
        let wire = Box::pin(dial::open(worker, &self.tls)).await?;
        Ok(Connection::new(wire, worker.id, self.pool.clone()))
    }

    pub fn request(
        &self,
        worker: &Worker,
        method: Method,
        target: PathAndQuery,
        mut headers: HeaderMap,
        body: Chunks,
    ) -> Request<Chunks> {
        headers.insert(HOST, worker.host_header.clone());
        if let Some(key) = &self.api_key {
            headers.insert(AUTHORIZATION, key.authorization().clone());
        }
        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() = target.into();
        *request.headers_mut() = headers;
        request
    }

    /// A GET of the proxy's own. Anything but a 200 in time is a fault.
    pub async fn get(
        &self,
        worker: &Arc<Worker>,
        target: &PathAndQuery,
        checks: &HealthChecks,
    ) -> Result<Bytes, Fault> {
        match timeout(checks.timeout, self.exchange(worker, target)).await {
            Ok(Ok((StatusCode::OK, body))) => Ok(body),
            Ok(Ok((status, _))) => Err(Fault::Status(status)),
            Ok(Err(fault)) => Err(fault),
            Err(_) => Err(Fault::Late(Deadline::Probe)),
        }
    }

    /// `None` if asking again might get an answer. A refusal reads as null.
    pub async fn ask(
        &self,
        worker: &Arc<Worker>,
        path: &'static str,
        checks: &HealthChecks,
    ) -> Option<Value> {
        match self
            .get(worker, &PathAndQuery::from_static(path), checks)
            .await
        {
            Ok(body) => Some(serde_json::from_slice(&body).unwrap_or_default()),
            Err(Fault::Status(StatusCode::TOO_MANY_REQUESTS)) => None,
            Err(Fault::Status(status)) if !status.is_server_error() => Some(Value::Null),
            Err(_) => None,
        }
    }

    async fn exchange(
        &self,
        worker: &Arc<Worker>,
        target: &PathAndQuery,
    ) -> Result<(StatusCode, Bytes), Fault> {
        let mut reuse = Reuse::Allowed;
        loop {
            let request = self.request(
                worker,
                Method::GET,
                target.clone(),
                HeaderMap::new(),
                Chunks::default(),
            );
            match self.connect(worker, reuse).await?.send(request, None).await {
                Err(Fault::Stale) => reuse = Reuse::Never,
                Err(fault) => return Err(fault),
                Ok(mut response) => {
                    let body = response.body_mut().read_up_to(MAX_ANSWER).await?;
                    return Ok((response.status(), body));
                }
            }
        }
    }

    pub async fn is_healthy(&self, worker: &Arc<Worker>, checks: &HealthChecks) -> bool {
        self.get(worker, &checks.endpoint, checks).await.is_ok()
    }

    /// Asks a worker's Mooncake bootstrap server, which has a port of its own and neither TLS nor a
    /// key. The caller bounds the wait.
    pub async fn query_bootstrap(&self, worker: &Worker, port: u16) -> Result<Bytes, Fault> {
        let connected = dial::tcp(&worker.spec.endpoint.host, port, None).await;
        let (stream, _) = connected.map_err(|error| Fault::connecting(&error))?;
        let wire = HttpConnection::over(Either::Left(stream), None).await?;
        let mut request = Request::new(Chunks::default());
        *request.uri_mut() = PathAndQuery::from_static("/query").into();
        request
            .headers_mut()
            .insert(HOST, worker.host_header.clone());
        // A pool of its own, so that no leg is ever sent to this port.
        let mut response = Connection::new(wire, worker.id, Rc::default())
            .send(request, None)
            .await?;
        response.body_mut().read_up_to(MAX_ANSWER).await
    }

    /// Closes the connections that have been idle too long. Call it about once a second.
    pub fn sweep(&self) {
        self.pool.sweep();
    }
}
