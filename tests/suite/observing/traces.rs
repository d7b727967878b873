//! Traces, against the official OTLP definitions and a real gRPC server.

use std::fs;

use crate::support::*;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";
const DROPPED: &str = "pdproxy_spans_dropped_total";

struct Collector {
    process: Process,
    grpc: String,
    http: String,
}

impl Collector {
    /// With `None`, the calling test has been reported as skipped.
    async fn start(flags: &str) -> Option<Self> {
        Self::with_http_on(format!("127.0.0.1:{}", free_ports(1)), flags).await
    }

    async fn with_http_on(http: String, flags: &str) -> Option<Self> {
        let (mut command, grpc) = (
            script("otlp_collector")?,
            format!("127.0.0.1:{}", free_ports(1)),
        );
        command.args([&grpc, &http]).args(flags.split_whitespace());
        let process = Process::start(command);
        process.logs("listening").await;
        Some(Self {
            process,
            grpc,
            http,
        })
    }

    /// The variables that choose this collector and one of its protocols.
    fn variables(&self, scheme: &str, protocol: &str) -> String {
        let (address, protocol) = match protocol {
            "grpc" => (&self.grpc, "grpc"),
            _ => (&self.http, "http/protobuf"),
        };
        format!(
            "OTEL_EXPORTER_OTLP_ENDPOINT={scheme}://{address} OTEL_EXPORTER_OTLP_PROTOCOL={protocol}"
        )
    }

    fn spans(&self) -> Vec<Value> {
        let log = self.process.log();
        log.lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    /// Waits for the three spans of one request, and returns the request's own.
    async fn request_span(&self, protocol: &str) -> Value {
        let spans = || {
            self.spans()
                .into_iter()
                .filter(|span| span["protocol"] == protocol)
        };
        eventually("the spans have arrived", async || spans().count() == 3).await;
        spans().next_back().unwrap()
    }
}

/// The binary with `NAME=VALUE` words as its only variables.
fn binary_with(variables: &str) -> std::process::Command {
    let mut command = binary();
    let pairs = variables
        .split_whitespace()
        .map(|word| word.split_once('=').unwrap());
    command.env_clear().envs(pairs);
    command
}

async fn traced_pair(variables: &str, flags: &str) -> Cluster {
    let (layout, flags) = (
        Layout::new(Mode::Read, &[""], &[""]),
        format!("--enable-trace {flags}"),
    );
    Cluster::launch(binary_with(variables), layout, &flags)
        .await
        .ready()
        .await
}

/// Returns the proxy's whole log.
async fn stop(cluster: &mut Cluster) -> String {
    cluster.proxy.process.signal(Signal::TERM);
    assert!(cluster.proxy.process.exit().await.success());
    cluster.proxy.process.log()
}

async fn complete(cluster: &Cluster, flags: &str) -> String {
    let (traceparent, body) = (
        format!("00-{TRACE}-{CALLER}-{flags}"),
        request_body(Api::Completions, "a secret", 5, true),
    );
    cluster
        .proxy
        .send(
            COMPLETIONS,
            &[("traceparent", &traceparent)],
            body.to_string(),
        )
        .await
        .generated()
        .await;
    traceparent
}

#[tokio::test]
async fn each_request_is_a_span_with_a_child_for_each_leg() {
    for protocol in ["grpc", "http"] {
        let Some(collector) = Collector::start("").await else {
            return;
        };
        let endpoint = match protocol {
            "grpc" => collector.grpc.clone(),
            _ => format!("http://{}/v1/traces", collector.http),
        };
        let mut cluster = traced_pair(
            "OTEL_BSP_SCHEDULE_DELAY=600000",
            &format!("--otlp-traces-endpoint {endpoint}"),
        )
        .await;

        let unsampled = complete(&cluster, "00").await;
        assert_eq!(
            last_leg(&cluster.decode[0]).header("traceparent"),
            Some(&*unsampled)
        );
        cluster.prefill[0].fail_once(Fault::Busy);
        complete(&cluster, "01").await;
        // The last spans leave before the process does.
        cluster.proxy.process.signal(Signal::TERM);
        cluster.proxy.process.exit().await;
        collector.process.logs("POST /v1/completions").await;
        assert!(
            !cluster.proxy.process.log().contains("cannot export")
                && !collector.process.log().contains("secret")
        );

        let spans = collector.spans();
        let (request, legs) = spans.split_last().unwrap();
        assert_eq!(
            (
                &request["parent"],
                &request["service"],
                &request["http.response.status_code"]
            ),
            (&json!(CALLER), &json!("pdproxy"), &json!(200))
        );
        let outline: Vec<_> = legs
            .iter()
            .map(|leg| json!([leg["name"], leg["error"]]))
            .collect();
        assert_eq!(
            outline,
            [
                json!(["prefill", "answered 503 Service Unavailable"]),
                json!(["prefill", ""]),
                json!(["decode", ""])
            ]
        );
        for (leg, sim) in legs[1..].iter().zip(cluster.workers()) {
            assert_eq!(
                (&leg["trace"], &leg["parent"], &leg["server.port"]),
                (&json!(TRACE), &request["id"], &json!(sim.config.port))
            );
            assert_eq!(
                last_leg(sim).header("traceparent").unwrap(),
                format!("00-{TRACE}-{}-01", leg["id"].as_str().unwrap())
            );
            assert!(
                [
                    &request["times"][0],
                    &leg["times"][0],
                    &leg["times"][1],
                    &request["times"][1]
                ]
                .map(Value::as_u64)
                .is_sorted()
            );
        }
    }
}

#[tokio::test]
async fn without_tracing_the_header_is_forwarded_and_without_a_collector_spans_are_counted() {
    let plain = pair(Mode::Write, "").await;
    let traceparent = complete(&plain, "01").await;
    assert!(
        plain
            .workers()
            .all(|sim| last_leg(sim).header("traceparent") == Some(&traceparent))
    );

    let traced = pair(
        Mode::Write,
        &format!(
            "--enable-trace --otlp-traces-endpoint 127.0.0.1:{}",
            free_ports(1)
        ),
    )
    .await;
    traced.assert_serves(Api::Chat, true).await;
    traced
        .proxy
        .until_metric("pdproxy_spans_dropped_total", 3.0)
        .await;
}

#[tokio::test]
async fn the_standard_variables_choose_the_collector_its_key_and_the_resource() {
    let Some(collector) = Collector::start("--key Bearer=sesame").await else {
        return;
    };
    for protocol in ["grpc", "http"] {
        let variables = collector.variables("http", protocol)
            + " OTEL_EXPORTER_OTLP_HEADERS=x=y,authorization=Bearer%3Dsesame OTEL_SERVICE_NAME=front \
               OTEL_RESOURCE_ATTRIBUTES=service.name=other,k8s.node.name=node-7";
        let cluster = traced_pair(&variables, "").await;
        complete(&cluster, "01").await;
        let span = collector.request_span(protocol).await;
        assert_eq!(
            ["service.name", "service.version", "k8s.node.name"].map(|key| &span["resource"][key]),
            ["front", env!("CARGO_PKG_VERSION"), "node-7"]
        );
    }
}

#[tokio::test]
async fn the_flag_wins_over_the_variables_and_port_4318_means_http() {
    // An address of its own keeps the fixed port free for other runs.
    let [high, low] = free_ports(1).to_be_bytes();
    let Some(collector) = Collector::with_http_on(format!("127.43.{high}.{low}:4318"), "").await
    else {
        return;
    };
    for (protocol, address, other) in [
        ("http", &collector.http, "grpc"),
        ("grpc", &collector.grpc, "http"),
    ] {
        let flag = format!("--otlp-traces-endpoint http://{address}");
        let cluster = traced_pair(&collector.variables("http", other), &flag).await;
        complete(&cluster, "01").await;
        collector.request_span(protocol).await;
    }
}

/// A folder with self-signed certificates and their keys, such as `server.pem` and `server.key`.
fn certificates() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["server", "client"] {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, name);
        let path = folder.path().join(name);
        fs::write(
            path.with_extension("pem"),
            params.self_signed(&key).unwrap().pem(),
        )
        .unwrap();
        fs::write(path.with_extension("key"), key.serialize_pem()).unwrap();
    }
    folder
}

#[tokio::test]
async fn tls_reaches_only_a_collector_that_the_system_trusts() {
    let folder = certificates();
    let folder = folder.path().display();
    let Some(collector) = Collector::start(&format!("--tls {folder}")).await else {
        return;
    };
    for (protocol, path, address) in [
        ("grpc", "", &collector.grpc),
        ("http", "/v1/traces", &collector.http),
    ] {
        let flag = format!("--otlp-traces-endpoint https://{address}{path}");
        let wary = traced_pair(&format!("SSL_CERT_FILE={folder}/client.pem"), &flag).await;
        complete(&wary, "01").await;
        wary.proxy.until_metric(DROPPED, 3.0).await;
        wary.proxy.process.logs("invalid peer certificate").await;

        let trusting = traced_pair(&format!("SSL_CERT_FILE={folder}/server.pem"), &flag).await;
        complete(&trusting, "01").await;
        collector.request_span(protocol).await;
    }
}

#[tokio::test]
async fn variables_name_the_certificates_for_mutual_tls() {
    let folder = certificates();
    let folder = folder.path().display();
    let Some(collector) =
        Collector::start(&format!("--tls {folder} --client-ca {folder}/client.pem")).await
    else {
        return;
    };
    for protocol in ["grpc", "http"] {
        let variables = format!(
            "{} OTEL_EXPORTER_OTLP_CERTIFICATE={folder}/server.pem \
             OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE={folder}/client.pem \
             OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY={folder}/client.key",
            collector.variables("https", protocol)
        );
        let cluster = traced_pair(&variables, "").await;
        complete(&cluster, "01").await;
        collector.request_span(protocol).await;
    }
}

#[tokio::test]
async fn a_batch_is_sent_again_to_a_busy_collector() {
    for protocol in ["grpc", "http"] {
        let Some(collector) = Collector::start("--busy 2").await else {
            return;
        };
        let cluster = traced_pair(&collector.variables("http", protocol), "").await;
        complete(&cluster, "01").await;
        collector.request_span(protocol).await;
        assert_eq!(cluster.proxy.metric(DROPPED).await, 0.0);
    }
}

#[tokio::test]
async fn a_key_that_the_collector_quotes_in_its_refusal_is_not_logged() {
    let Some(collector) = Collector::start("--key right").await else {
        return;
    };
    for (protocol, reason) in [("grpc", "Unauthenticated"), ("http", "401")] {
        let variables = collector.variables("http", protocol)
            + " OTEL_EXPORTER_OTLP_TRACES_HEADERS=authorization=sesame";
        let mut cluster = traced_pair(&variables, "--log-level debug").await;
        complete(&cluster, "01").await;
        cluster.proxy.until_metric(DROPPED, 3.0).await;
        let log = stop(&mut cluster).await;
        let warnings: Vec<_> = log
            .lines()
            .filter(|line| line.contains("cannot export"))
            .collect();
        assert!(
            matches!(warnings[..], [only] if only.ends_with(reason)) && !log.contains("sesame"),
            "{log}"
        );
    }
}

#[tokio::test]
async fn a_collector_that_hangs_fills_only_the_queue_and_does_not_hold_up_the_exit() {
    for protocol in ["grpc", "http"] {
        let Some(collector) = Collector::start("--hang").await else {
            return;
        };
        let variables = collector.variables("http", protocol)
            + " OTEL_EXPORTER_OTLP_TIMEOUT=600000 OTEL_BSP_SCHEDULE_DELAY=600000 \
               OTEL_BSP_MAX_EXPORT_BATCH_SIZE=3 OTEL_BSP_MAX_QUEUE_SIZE=4";
        let mut cluster = traced_pair(&variables, "").await;
        complete(&cluster, "01").await;
        collector.process.logs("export over").await;
        for _ in 0..3 {
            complete(&cluster, "01").await;
        }
        cluster.proxy.until_metric(DROPPED, 9.0 - 4.0).await;
        stop(&mut cluster).await;
    }
}

#[tokio::test]
async fn a_batch_that_gets_no_answer_is_dropped_at_the_timeout() {
    let Some(collector) = Collector::start("--hang").await else {
        return;
    };
    for (protocol, variable) in [
        ("grpc", "OTEL_EXPORTER_OTLP_TIMEOUT"),
        ("http", "OTEL_BSP_EXPORT_TIMEOUT"),
    ] {
        let variables = format!(
            "{} OTEL_EXPORTER_OTLP_TIMEOUT=600000 {variable}=200",
            collector.variables("http", protocol)
        );
        let cluster = traced_pair(&variables, "").await;
        complete(&cluster, "01").await;
        cluster.proxy.until_metric(DROPPED, 3.0).await;
    }
}

#[tokio::test]
async fn workers_are_told_not_to_sample_what_the_sampler_declined() {
    let sampler = "OTEL_TRACES_SAMPLER=parentbased_traceidratio OTEL_TRACES_SAMPLER_ARG=0";
    assert_only_the_callers_trace_is_sampled(sampler, "").await;
}

#[tokio::test]
async fn the_sampling_ratio_flag_overrides_the_variable_and_follows_the_caller() {
    assert_only_the_callers_trace_is_sampled(
        "OTEL_TRACES_SAMPLER=always_on",
        "--otel-sampling-ratio 0",
    )
    .await;
}

async fn assert_only_the_callers_trace_is_sampled(sampler: &str, flags: &str) {
    let Some(collector) = Collector::start("").await else {
        return;
    };
    let variables = format!("{} {sampler}", collector.variables("http", "grpc"));
    let cluster = traced_pair(&variables, flags).await;
    cluster.assert_serves(Api::Chat, true).await;
    for sim in cluster.workers() {
        assert!(
            last_leg(sim)
                .header("traceparent")
                .unwrap()
                .ends_with("-00")
        );
    }
    complete(&cluster, "01").await;
    collector.request_span("grpc").await;
    assert!(collector.spans().iter().all(|span| span["trace"] == TRACE));
}

#[tokio::test]
async fn a_disabled_sdk_starts_no_thread_and_only_forwards_the_header() {
    let flag = format!("--otlp-traces-endpoint 127.0.0.1:{}", free_ports(1));
    for (variables, is_on) in [
        ("OTEL_SDK_DISABLED=false", true),
        ("OTEL_SDK_DISABLED=TRUE", false),
        ("OTEL_TRACES_EXPORTER=none", false),
    ] {
        let cluster = traced_pair(variables, &flag).await;
        let sent = complete(&cluster, "01").await;
        let is_replaced = last_leg(&cluster.decode[0]).header("traceparent") != Some(&sent);
        let threads = fs::read_dir(format!("/proc/{}/task", cluster.proxy.process.id())).unwrap();
        let mut names = threads
            .flatten()
            .flat_map(|thread| fs::read_to_string(thread.path().join("comm")));
        let has_thread = names.any(|name| name.starts_with("OpenTelemetry"));
        assert_eq!((is_replaced, has_thread), (is_on, is_on), "{variables}");
    }
}

#[tokio::test]
async fn a_variable_that_cannot_work_is_named_at_the_start() {
    let endpoint = format!(
        "OTEL_EXPORTER_OTLP_ENDPOINT=https://127.0.0.1:{}",
        free_ports(1)
    );
    for (name, value) in [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "ftp://127.0.0.1"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/dev/null"),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "/dev/null"),
    ] {
        let command = binary_with(&format!("{endpoint} {name}={value}"));
        let mut proxy = Proxy::spawn(command, Ports::free(), "--enable-trace");
        assert_eq!(proxy.process.exit().await.code(), Some(1));
        assert!(proxy.process.log().contains(name), "{name}");
    }
}
