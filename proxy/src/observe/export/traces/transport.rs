//! Builds the OTLP exporter. gRPC and HTTP share one connector, and so one TLS configuration.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig};
use rustls::{ClientConfig, RootCertStore, pki_types::CertificateDer};
use tower::{BoxError, ServiceExt};

use super::settings::{Protocol, TraceSettings, Variable};
use crate::{
    config::pem,
    util::{crypto_provider, lock},
};

/// Why the last HTTP connection could not be made. The exporter itself says only "network error".
pub(super) type ConnectError = Arc<Mutex<Option<String>>>;

/// Connects only when the first batch is sent. Must be called inside a runtime.
pub(super) fn exporter(
    settings: &TraceSettings,
    connect_error: ConnectError,
) -> Result<SpanExporter> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // Otherwise a connection to a collector that has vanished would be reused for many minutes.
    tcp.set_tcp_user_timeout(Some(settings.timeout));
    let connector = HttpsConnector::from((tcp, tls(settings)?));
    Ok(match settings.protocol {
        Protocol::Grpc => {
            let channel = tonic::transport::Endpoint::from(settings.url.clone())
                .connect_timeout(settings.timeout)
                .connect_with_connector_lazy(connector);
            SpanExporter::builder()
                .with_tonic()
                .with_channel(channel)
                .with_timeout(settings.timeout)
                .build()?
        }
        Protocol::Http => {
            let connector = connector.map_err(move |error: BoxError| {
                let error = anyhow::Error::from_boxed(error);
                *lock(&connect_error) = Some(format!("{error:#}"));
                error
            });
            SpanExporter::builder()
                .with_http()
                .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
                .with_endpoint(settings.url.to_string())
                .with_http_client(HyperClient::new(connector, settings.timeout, None))
                .with_timeout(settings.timeout)
                .build()?
        }
    })
}

pub(super) fn tls(settings: &TraceSettings) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &settings.certificate {
        Some(file) => certificates(file)?,
        None if settings.url.scheme_str() == Some("https") => {
            rustls_native_certs::load_native_certs().certs
        }
        None => Vec::new(),
    });
    let builder = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let mut config = match (&settings.client_certificate, &settings.client_key) {
        (Some(chain), Some(key)) => {
            let secret = pem::private_key(key.value.as_ref())
                .with_context(|| format!("cannot read a PEM key from {}", key.name))?;
            builder
                .with_client_auth_cert(certificates(chain)?, secret)
                .with_context(|| format!("cannot use {} with {}", key.name, chain.name))?
        }
        (Some(Variable { name, .. }), None) | (None, Some(Variable { name, .. })) => {
            bail!("{name} is set, but a client needs both a certificate and a key")
        }
        (None, None) => builder.with_no_client_auth(),
    };
    if settings.protocol == Protocol::Grpc {
        config.alpn_protocols = vec![b"h2".to_vec()];
    }
    Ok(config)
}

fn certificates(file: &Variable) -> Result<Vec<CertificateDer<'static>>> {
    pem::certificates(file.value.as_ref()).with_context(|| format!("cannot read {}", file.name))
}
