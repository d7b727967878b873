//! Sends finished spans to an OTLP collector, over gRPC or HTTP.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, Uri,
    client::conn::{http1, http2},
    header::{CONTENT_TYPE, HOST, TE},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::any_value::Value,
    resource::v1::Resource,
    trace::v1::{ResourceSpans, ScopeSpans, Span},
};
use prost::Message;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::warn;

use crate::telemetry::{
    series,
    span::{Finished, attribute},
};

const BATCH: usize = 2048;
const GATHER_FOR: Duration = Duration::from_millis(500);
const EXPORT_WITHIN: Duration = Duration::from_secs(5);
const MAX_ANSWER: usize = 64 << 10;
const GRPC_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

/// After `stop`, sends what is left and returns. A batch that fails is not tried again.
pub(crate) async fn export(collector: Uri, mut finished: Finished, stop: CancellationToken) {
    let mut was_fine = true;
    while !(stop.is_cancelled() && finished.is_empty()) {
        if finished.len() < BATCH {
            stop.run_until_cancelled(sleep(GATHER_FOR)).await;
        }
        let spans: Vec<_> = std::iter::from_fn(|| finished.try_recv().ok())
            .take(BATCH)
            .collect();
        let count = spans.len() as u64;
        if count == 0 {
            continue;
        }
        let result = timeout(EXPORT_WITHIN, send(&collector, encode(spans)))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        if let Err(error) = &result {
            metrics::counter!(series::SPANS_DROPPED).increment(count);
            if was_fine {
                warn!("cannot export spans to {collector}: {error:#}");
            }
        }
        was_fine = result.is_ok();
    }
}

fn encode(spans: Vec<Span>) -> Vec<u8> {
    let names = [
        ("service.name", "pdproxy"),
        ("service.version", env!("CARGO_PKG_VERSION")),
    ];
    let attributes = names
        .map(|(key, value)| attribute(key, Value::StringValue(value.into())))
        .into();
    let resource_spans = vec![ResourceSpans {
        resource: Some(Resource {
            attributes,
            ..Resource::default()
        }),
        scope_spans: vec![ScopeSpans {
            spans,
            ..ScopeSpans::default()
        }],
        ..ResourceSpans::default()
    }];
    ExportTraceServiceRequest { resource_spans }.encode_to_vec()
}

async fn send(collector: &Uri, message: Vec<u8>) -> Result<()> {
    let authority = collector.authority().context("it has no host")?.as_str();
    let io = TokioIo::new(TcpStream::connect(authority).await?);
    let is_grpc = collector.path() == "/";
    let (response, _connection) = if is_grpc {
        let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
        let request = Request::post(format!("http://{authority}{GRPC_METHOD}"))
            .header(CONTENT_TYPE, "application/grpc")
            .header(TE, "trailers");
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
        let connection = AbortOnDropHandle::new(tokio::spawn(connection));
        (
            sender
                .send_request(request.body(Full::<Bytes>::from(framed))?)
                .await?,
            connection,
        )
    } else {
        let request = Request::post(collector.path())
            .header(HOST, authority)
            .header(CONTENT_TYPE, "application/x-protobuf");
        let (mut sender, connection) = http1::handshake(io).await?;
        let connection = AbortOnDropHandle::new(tokio::spawn(connection));
        (
            sender
                .send_request(request.body(Full::<Bytes>::from(message))?)
                .await?,
            connection,
        )
    };
    let (head, body) = response.into_parts();
    ensure!(head.status.is_success(), "it answered {}", head.status);
    let body = Limited::new(body, MAX_ANSWER)
        .collect()
        .await
        .map_err(anyhow::Error::from_boxed)?;
    let status = body.trailers().unwrap_or(&head.headers).get("grpc-status");
    ensure!(
        !is_grpc || status.is_some_and(|status| status == "0"),
        "it answered with gRPC status {status:?}"
    );
    Ok(())
}
