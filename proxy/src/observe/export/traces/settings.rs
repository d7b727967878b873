//! Decides where spans go, from `--otlp-traces-endpoint` and the standard `OTEL_*` variables.
//!
//! The OpenTelemetry crates read the variables for headers, the sampler and the resource. This file
//! reads those that they ignore, and those whose values pdproxy needs too.

use std::{num::NonZeroU32, time::Duration};

use anyhow::{Context, Result, bail};
use hyper::Uri;
use tracing::warn;

use crate::{config::Telemetry, observe::log};

const DEFAULT_TIMEOUT_MS: u32 = 10_000;
const DEFAULT_QUEUE_SIZE: u32 = 8192;
const DEFAULT_BATCH_SIZE: u32 = 2048;
const DEFAULT_BATCH_DELAY_MS: u32 = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Grpc,
    Http,
}

/// An environment variable that is set and not empty. Messages use the name, never the value.
pub(super) struct Variable {
    pub name: String,
    pub value: String,
}

pub(super) struct TraceSettings {
    pub protocol: Protocol,
    pub url: Uri,
    /// The limit on sending one batch, retries included.
    pub timeout: Duration,
    pub queue_size: usize,
    pub batch_size: usize,
    pub batch_delay: Duration,
    pub certificate: Option<Variable>,
    pub client_certificate: Option<Variable>,
    pub client_key: Option<Variable>,
}

impl TraceSettings {
    /// Returns `None` if tracing is off. `lookup` reads one environment variable.
    pub fn read(
        flags: &Telemetry,
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let env = Environment(&lookup);
        if !flags.enable_trace
            || is(env.get("OTEL_SDK_DISABLED"), "true")
            || is(env.get("OTEL_TRACES_EXPORTER"), "none")
        {
            return Ok(None);
        }
        let (protocol, url) = match flags.otlp_traces_endpoint.clone() {
            Some(url) if url.path() == "/" => (Protocol::Grpc, url),
            Some(url) => (Protocol::Http, url),
            None => env.collector()?,
        };
        let timeout = number(env.exporter("TIMEOUT"), DEFAULT_TIMEOUT_MS);
        let timeout = timeout.min(number(env.get("OTEL_BSP_EXPORT_TIMEOUT"), timeout));
        let delay = number(env.get("OTEL_BSP_SCHEDULE_DELAY"), DEFAULT_BATCH_DELAY_MS);
        let size = |name, default| number(env.get(name), default) as usize;
        Ok(Some(Self {
            protocol,
            url,
            timeout: Duration::from_millis(timeout.into()),
            queue_size: size("OTEL_BSP_MAX_QUEUE_SIZE", DEFAULT_QUEUE_SIZE),
            batch_size: size("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", DEFAULT_BATCH_SIZE),
            batch_delay: Duration::from_millis(delay.into()),
            certificate: env.exporter("CERTIFICATE"),
            client_certificate: env.exporter("CLIENT_CERTIFICATE"),
            client_key: env.exporter("CLIENT_KEY"),
        }))
    }

    /// The collector's host and port. The rest of a URL can hold a key, so it is not logged.
    pub fn address(&self) -> &str {
        let authority = self.url.authority().map_or("", |part| part.as_str());
        authority.rsplit('@').next().unwrap_or_default()
    }
}

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    fn get(&self, name: &str) -> Option<Variable> {
        let value = self.0(name)?.trim().to_owned();
        let name = name.to_owned();
        (!value.is_empty()).then_some(Variable { name, value })
    }

    /// The variable for traces wins over the one that all signals share.
    fn exporter(&self, suffix: &str) -> Option<Variable> {
        self.get(&format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"))
            .or_else(|| self.get(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
    }

    fn protocol(&self) -> Result<Option<Protocol>> {
        let Some(Variable { name, value }) = self.exporter("PROTOCOL") else {
            return Ok(None);
        };
        match &*value.to_ascii_lowercase() {
            "grpc" => Ok(Some(Protocol::Grpc)),
            "http/protobuf" => Ok(Some(Protocol::Http)),
            _ => bail!("{name} must be grpc or http/protobuf"),
        }
    }

    fn collector(&self) -> Result<(Protocol, Uri)> {
        let protocol = self.protocol()?;
        let Some(Variable { name, value }) = self.exporter("ENDPOINT") else {
            let (protocol, url) = match protocol {
                Some(Protocol::Http) => (Protocol::Http, "http://localhost:4318/v1/traces"),
                _ => (Protocol::Grpc, "http://localhost:4317"),
            };
            return Ok((protocol, Uri::from_static(url)));
        };
        let parse = |text: &str| {
            let url = text.parse::<Uri>().ok();
            url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
                .with_context(|| format!("{name} must be a URL such as http://HOST:4317"))
        };
        let text = if value.contains("://") {
            value
        } else if is(self.exporter("INSECURE"), "true") {
            format!("http://{value}")
        } else {
            format!("https://{value}")
        };
        let url = parse(&text)?;
        let protocol = protocol.unwrap_or(match (url.path(), url.port_u16()) {
            ("/", port) if port != Some(4318) => Protocol::Grpc,
            _ => Protocol::Http,
        });
        // The shared variable is a base URL. The one for traces is complete if it has any path.
        let is_complete = name.contains("TRACES") && (url.path() != "/" || text.ends_with('/'));
        if protocol == Protocol::Grpc || is_complete {
            return Ok((protocol, url));
        }
        let url = parse(&format!("{}/v1/traces", text.trim_end_matches('/')))?;
        Ok((protocol, url))
    }
}

fn is(variable: Option<Variable>, word: &str) -> bool {
    variable.is_some_and(|variable| variable.value.eq_ignore_ascii_case(word))
}

/// OpenTelemetry's specification asks that a bad number draw a warning rather than an error.
fn number(variable: Option<Variable>, default: u32) -> u32 {
    let Some(Variable { name, value }) = variable else {
        return default;
    };
    value.parse().map(NonZeroU32::get).unwrap_or_else(|_| {
        warn!(target: log::FLAGS, "{name} is not a positive whole number, so {default} is used");
        default
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    /// `variables` holds words such as `ENDPOINT=x`, without the exporter's common prefix.
    fn collector(flags: &str, variables: &str) -> Result<String> {
        let lookup = |name: &str| {
            let prefix = format!("{}=", name.strip_prefix("OTEL_EXPORTER_OTLP_")?);
            let mut words = variables.split(' ');
            words.find_map(|word| Some(word.strip_prefix(&prefix)?.to_owned()))
        };
        let config = Config::for_test(&format!("--enable-trace {flags}"));
        let settings = TraceSettings::read(&config.telemetry, lookup)?.unwrap();
        Ok(format!("{:?} {}", settings.protocol, settings.url))
    }

    #[test]
    fn the_flag_alone_decides_the_address_and_the_protocol() {
        for (flag, expected) in [
            ("c:4317", "Grpc http://c:4317/"),
            ("c:4318", "Grpc http://c:4318/"),
            ("[::1]:9", "Grpc http://[::1]:9/"),
            ("grpc://c:4318", "Grpc http://c:4318/"),
            ("http://c:9/", "Grpc http://c:9/"),
            ("https://c", "Grpc https://c/"),
            ("c:9/spans", "Http http://c:9/spans"),
            ("grpc://c:9/spans", "Http http://c:9/spans"),
            ("http://c:4318", "Http http://c:4318/v1/traces"),
            ("https://c:4318/", "Http https://c:4318/v1/traces"),
            ("https://c/v1/traces", "Http https://c/v1/traces"),
        ] {
            for variables in ["", "PROTOCOL=grpc", "PROTOCOL=http/json ENDPOINT=http://d"] {
                let found = collector(&format!("--otlp-traces-endpoint {flag}"), variables);
                assert_eq!(found.unwrap(), expected, "{flag} with {variables}");
            }
        }
    }

    #[test]
    fn without_the_flag_the_variables_decide() {
        for (variables, expected) in [
            ("", "Grpc http://localhost:4317/"),
            ("ENDPOINT=", "Grpc http://localhost:4317/"),
            (
                "PROTOCOL=http/protobuf",
                "Http http://localhost:4318/v1/traces",
            ),
            ("ENDPOINT=c:9", "Grpc https://c:9/"),
            ("ENDPOINT=c:9 INSECURE=true", "Grpc http://c:9/"),
            ("ENDPOINT=http://c:4318", "Http http://c:4318/v1/traces"),
            (
                "ENDPOINT=http://c:4318 PROTOCOL=grpc",
                "Grpc http://c:4318/",
            ),
            ("ENDPOINT=https://c/otlp/", "Http https://c/otlp/v1/traces"),
            (
                "ENDPOINT=http://d TRACES_ENDPOINT=http://c/x",
                "Http http://c/x",
            ),
            (
                "TRACES_ENDPOINT=http://c:4318",
                "Http http://c:4318/v1/traces",
            ),
            ("TRACES_ENDPOINT=http://c:4318/", "Http http://c:4318/"),
            (
                "PROTOCOL=http/json TRACES_PROTOCOL=grpc",
                "Grpc http://localhost:4317/",
            ),
        ] {
            assert_eq!(collector("", variables).unwrap(), expected, "{variables}");
        }
    }
}
