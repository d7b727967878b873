//! Sets up the SDK's pipeline from a finished span to the collector, and counts the spans it loses.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use opentelemetry::{Context, KeyValue, trace::TracerProvider};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    resource::{EnvResourceDetector, TelemetryResourceDetector},
    trace::{
        BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracerProvider, Span, SpanData,
        SpanExporter, SpanProcessor,
    },
};
use tokio::{runtime::Handle, sync::Semaphore, task::spawn_blocking, time::timeout};
use tracing::warn;

use super::{
    settings::TraceSettings,
    transport::{self, ConnectError},
};
use crate::{
    config::Telemetry,
    observe::{Tracer, series},
    util::lock,
};

/// How long an exiting process waits for its last spans to be sent.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct TraceExport(SdkTracerProvider);

/// Reads the settings and the certificates, and connects to nothing.
pub(crate) fn check(flags: &Telemetry) -> Result<()> {
    let settings = TraceSettings::read(flags, |name| std::env::var(name).ok())?;
    settings.map_or(Ok(()), |settings| transport::tls(&settings).map(drop))
}

impl TraceExport {
    /// Starts nothing if tracing is off. Batches are sent on the calling thread's runtime.
    pub fn start(flags: &Telemetry) -> Result<Option<Self>> {
        let Some(settings) = TraceSettings::read(flags, |name| std::env::var(name).ok())? else {
            return Ok(None);
        };
        let (resource, connect_error) = (resource(), ConnectError::default());
        let mut otlp = transport::exporter(&settings, connect_error.clone())?;
        otlp.set_resource(&resource);
        let free_places = Arc::new(Semaphore::new(settings.queue_size));
        let exporter = CountingExporter {
            otlp: Arc::new(otlp),
            runtime: Handle::current(),
            address: settings.address().to_owned(),
            timeout: settings.timeout,
            free_places: free_places.clone(),
            connect_error,
            is_failing: AtomicBool::new(false),
        };
        let batching = BatchConfigBuilder::default()
            .with_max_queue_size(settings.queue_size)
            .with_max_export_batch_size(settings.batch_size)
            .with_scheduled_delay(settings.batch_delay);
        let processor = CountingProcessor {
            batches: BatchSpanProcessor::new(exporter, batching.build()),
            free_places,
        };
        let mut provider = SdkTracerProvider::builder()
            .with_resource(resource)
            .with_span_processor(processor);
        if let Some(ratio) = flags.otel_sampling_ratio {
            let without_parent = Box::new(Sampler::TraceIdRatioBased(ratio));
            provider = provider.with_sampler(Sampler::ParentBased(without_parent));
        }
        Ok(Some(Self(provider.build())))
    }

    pub fn tracer(&self) -> Tracer {
        Tracer(self.0.tracer("pdproxy"))
    }

    /// Sends the spans that are still queued. The SDK's call blocks, and this thread has to stay
    /// free to do the sending.
    pub async fn finish(self) {
        let _ = spawn_blocking(move || self.0.shutdown_with_timeout(FLUSH_TIMEOUT)).await;
    }
}

/// Each source overrides those before it.
fn resource() -> Resource {
    let name = std::env::var("OTEL_SERVICE_NAME").ok();
    let name = name.filter(|name| !name.is_empty());
    Resource::builder_empty()
        .with_service_name("pdproxy")
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(name.map(|name| KeyValue::new("service.name", name)))
        .build()
}

/// Drops and counts a span that finds the queue full. The SDK would drop it without telling us.
#[derive(Debug)]
struct CountingProcessor {
    batches: BatchSpanProcessor,
    free_places: Arc<Semaphore>,
}

impl SpanProcessor for CountingProcessor {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        match self.free_places.try_acquire() {
            Ok(place) => {
                // The exporter frees the place when the span leaves the queue.
                place.forget();
                self.batches.on_end(span);
            }
            Err(_) => metrics::counter!(series::SPANS_DROPPED).increment(1),
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.batches.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.batches.shutdown_with_timeout(timeout)
    }
}

/// Sends each batch within a time limit, and counts the spans of a batch that fails.
struct CountingExporter {
    otlp: Arc<opentelemetry_otlp::SpanExporter>,
    /// The SDK's thread has no runtime, and the exporter's sockets need one.
    runtime: Handle,
    address: String,
    timeout: Duration,
    free_places: Arc<Semaphore>,
    connect_error: ConnectError,
    /// Only the first failure of an outage is logged.
    is_failing: AtomicBool,
}

/// A derived `Debug` would print the exporter's headers, which hold keys.
impl std::fmt::Debug for CountingExporter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("CountingExporter")
    }
}

impl SpanExporter for CountingExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let (count, otlp, limit) = (batch.len(), self.otlp.clone(), self.timeout);
        self.free_places.add_permits(count);
        let send = async move { timeout(limit, otlp.export(batch)).await };
        let result = match self.runtime.spawn(send).await {
            Ok(sent) => sent.unwrap_or(Err(OTelSdkError::Timeout(limit))),
            Err(error) => Err(OTelSdkError::InternalFailure(error.to_string())),
        };
        let connect_error = lock(&self.connect_error).take();
        let was_failing = self.is_failing.swap(result.is_err(), Relaxed);
        if let Err(error) = &result {
            if !was_failing {
                let cause = connect_error.unwrap_or_else(|| error.to_string());
                warn!("cannot export spans to {}: {cause}", self.address);
            }
            metrics::counter!(series::SPANS_DROPPED).increment(count as u64);
        }
        result
    }
}
