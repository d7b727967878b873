//! Traces, against the official OTLP definitions and a real gRPC server.

use crate::support::*;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";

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
    let ports = free_ports(2);
    for endpoint in [
        format!("127.0.0.1:{ports}"),
        format!("http://127.0.0.1:{}/v1/traces", ports + 1),
    ] {
        let Some(mut collector) = script("otlp_collector") else {
            return;
        };
        collector.args([ports, ports + 1].map(|port| port.to_string()));
        let collector = Process::start(collector);
        collector.logs("listening").await;
        let mut cluster = pair(
            Mode::Read,
            &format!("--enable-trace --otlp-traces-endpoint {endpoint}"),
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
        collector.logs("POST /v1/completions").await;
        assert!(
            !cluster.proxy.process.log().contains("cannot export")
                && !collector.log().contains("secret")
        );

        let spans: Vec<Value> = collector
            .log()
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect();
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
