//! What a user of vllm-router relies on.

use std::{collections::BTreeSet, process::Command};

use crate::support::*;

const GUIDE: &str = include_str!("../../../docs/reference/migrating.md");

/// Each flag or variable in one of the guide's tables, as it is written there, and its verdict.
fn documented(heading: &str) -> Vec<(&'static str, &'static str)> {
    let table = GUIDE
        .split("\n## ")
        .find(|section| section.starts_with(heading))
        .unwrap();
    let rows = table
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|line| line.split(" | ").collect::<Vec<_>>());
    rows.flat_map(|cells| {
        cells[0]
            .split('`')
            .skip(1)
            .step_by(2)
            .map(move |flag| (flag, cells[1]))
    })
    .collect()
}

fn name(flag: &str) -> &str {
    flag.split(' ').next().unwrap()
}

#[tokio::test]
async fn every_flag_does_what_the_guide_says() {
    let folder = tempfile::tempdir().unwrap();
    let nowhere =
        crate::support::api_server::kubeconfig(folder.path(), free_ports(1), "none", None);
    for (flag, verdict) in [
        documented("Flags"),
        documented("The Rust binary"),
        documented("SGLang's router"),
    ]
    .concat()
    {
        let fleet = if matches!(name(flag), "--worker-urls" | "--selector") {
            ""
        } else {
            "--vllm-pd-disaggregation --kv-connector nixl"
        };
        // The table's addresses are examples. Ours come last, and no worker's port is open.
        let ports = Ports::free();
        let ours = format!(
            "--vllm-discovery-address {} {}",
            ports.discovery,
            ports.flags()[5..].join(" ")
        );
        let ours = if fleet.is_empty() {
            ours.splitn(3, ' ').last().unwrap()
        } else {
            &ours
        };
        let example = flag
            .replace(":8100", &format!(":{}", free_ports(1)))
            .replace(":8200", &format!(":{}", free_ports(1)));
        let mut command = binary();
        let is_for_pods =
            name(flag).ends_with("selector") || name(flag).starts_with("--service-discovery");
        let pods = match (is_for_pods, fleet.is_empty()) {
            (false, _) => "",
            (true, true) => "--service-discovery",
            (true, false) => "--service-discovery --prefill-selector a=b",
        };
        command.env("KUBECONFIG", &nowhere);
        command.args(format!("{fleet} {pods} {example} {ours}").split_whitespace());
        command.arg(format!(
            "--otlp-traces-endpoint=127.0.0.1:{}",
            free_ports(1)
        ));
        let mut process = Process::start(command);
        if verdict == "refused" {
            assert!(!process.exit().await.success());
            assert!(
                process.log().starts_with(&format!("error: {}", name(flag))),
                "{}",
                process.log()
            );
            assert!(process.log().contains("is not supported: "));
            continue;
        }
        process.logs("serves on").await;
        let warned = process
            .log()
            .contains(&format!("WARN flags: {} has no effect: ", name(flag)));
        assert_eq!(if warned { "warning" } else { "works" }, verdict, "{flag}");
    }
}

/// Starts the proxy, and returns the guide's word for what it did about `name`.
async fn verdict_on(name: &str, command: Command) -> &'static str {
    let mut process = Proxy::spawn(command, Ports::free(), "").process;
    eventually("the proxy starts or refuses to", async || {
        ["serves on", "is not supported: "]
            .iter()
            .any(|words| process.log().contains(words))
    })
    .await;
    if process.log().starts_with(&format!("error: {name} ")) {
        assert!(!process.exit().await.success());
        "refused"
    } else if process.log().contains(&format!("{name} has no effect: ")) {
        "warning"
    } else {
        "works"
    }
}

#[tokio::test]
async fn every_variable_does_what_the_guide_says() {
    let variables = documented("vllm-router's variables");
    assert!(variables.contains(&("API_KEY_VALIDATION_URLS", "refused")));
    for (name, verdict) in variables {
        let mut command = binary();
        command.env(name, "1");
        assert_eq!(verdict_on(name, command).await, verdict, "{name}");
    }
}

#[tokio::test]
async fn key_validation_in_an_env_file_is_refused_too() {
    const NAME: &str = "API_KEY_VALIDATION_URLS";
    let folder = tempfile::tempdir().unwrap();
    let below = folder.path().join("below");
    // A Python environment often has this name, and does not hide the file above it.
    std::fs::create_dir_all(below.join(".env")).unwrap();
    for (text, variable, verdict) in [
        (format!("A=b\n{NAME}=url\n"), None, "refused"),
        (format!("export {NAME} = \"url\"\r\n"), None, "refused"),
        (format!("# {NAME}=url\n{NAME}=''\n"), None, "works"),
        (format!("{NAME}=url\n"), Some(""), "works"),
    ] {
        std::fs::write(folder.path().join(".env"), &text).unwrap();
        let mut command = binary();
        command
            .current_dir(&below)
            .envs(variable.map(|value| (NAME, value)));
        assert_eq!(verdict_on(NAME, command).await, verdict, "{text}");
    }
}

#[test]
fn the_guide_covers_every_flag_that_vllm_router_lists() {
    let Some(python) = std::env::var_os("TEST_PYTHON") else {
        return skip("it needs the Python packages that `cargo xtask test` installs");
    };
    let help = Command::new(std::path::Path::new(&python).with_file_name("vllm-router"))
        .arg("--help")
        .output()
        .unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    let theirs: BTreeSet<_> = help
        .split_once("\noptions:")
        .unwrap()
        .1
        .lines()
        .filter(|line| line.starts_with("  --"))
        .map(|line| name(line.trim()))
        .collect();
    assert!(theirs.len() > 60);
    assert_eq!(
        documented("Flags")
            .into_iter()
            .map(|(flag, _)| name(flag))
            .collect::<BTreeSet<_>>(),
        theirs
    );
}

#[tokio::test]
async fn flags_come_from_the_environment_unless_they_are_given() {
    let layout = Layout::new(Mode::Mooncake, &["--dp 2"], &["--dp 2"]);
    let ports = Ports::free();
    let mut command = binary();
    command.envs([
        ("PDPROXY_VLLM_PD_DISAGGREGATION", "1".to_owned()),
        (
            "PDPROXY_PREFILL",
            format!(
                "http://{} {}",
                layout.0[0].address(),
                layout.0[0].handshake_port
            ),
        ),
        (
            "PDPROXY_DECODE",
            format!("http://{}", layout.0[1].address()),
        ),
        ("PDPROXY_INTRA_NODE_DATA_PARALLEL_SIZE", "2".to_owned()),
        ("PDPROXY_TAKEOVER", "false".to_owned()),
        ("PDPROXY_KV_CONNECTOR", "moriio".to_owned()),
        ("PDPROXY_LOG_DIR", "/logs".to_owned()),
    ]);
    let proxy = Proxy::spawn(command, ports, "--kv-connector mooncake")
        .started()
        .await;
    let (prefill, decode) = layout.start(ports);
    let cluster = Cluster {
        proxy,
        prefill,
        decode,
    }
    .ready()
    .await;
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(workers(&cluster.proxy).await.len(), 4);
    cluster.proxy.process.logs("--log-dir has no effect").await;

    // What Kubernetes sets for a Service of this name is no flag.
    let doctor = Command::new(BINARY)
        .arg("doctor")
        .env("PDPROXY_PORT", "tcp://10.0.0.1:30000")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&doctor.stdout).contains("127.0.0.1:30000"));
}

#[tokio::test]
async fn cors_allows_only_the_origins_that_are_listed() {
    let page = ("origin", "https://page.example");
    for (flags, allowed) in [
        ("", None),
        ("--cors-allowed-origins *", Some("*")),
        (
            "--cors-allowed-origins https://a.example https://page.example",
            Some(page.1),
        ),
        ("--cors-allowed-origins https://a.example", None),
    ] {
        let cluster = pair(Mode::Read, &format!("--client-api-key k {flags}")).await;
        let asks = [
            page,
            ("access-control-request-method", "POST"),
            ("access-control-request-headers", "authorization"),
        ];
        let preflight = cluster
            .proxy
            .send("OPTIONS /v1/completions", &asks, "")
            .await;
        assert_eq!(
            (
                preflight.status,
                preflight.header("access-control-allow-headers")
            ),
            (200, Some("authorization"))
        );
        let served = cluster
            .proxy
            .send(
                COMPLETIONS,
                &[page, ("authorization", "Bearer k")],
                r#"{"prompt":"a"}"#,
            )
            .await;
        let refused = cluster.proxy.send(COMPLETIONS, &[page], "").await;
        assert_eq!(
            [&preflight, &served, &refused]
                .map(|reply| reply.header("access-control-allow-origin")),
            [allowed; 3]
        );
    }
}

#[tokio::test]
async fn the_first_request_id_header_that_is_present_is_echoed() {
    let headers = [
        ("x-trace-id", "trace"),
        ("x-correlation-id", "correlation"),
        ("x-mine", "mine"),
    ];
    for (flags, echoed) in [
        ("", "correlation"),
        ("--request-id-headers x-absent X-Mine", "mine"),
    ] {
        assert_eq!(
            proxy(flags)
                .await
                .send("GET /liveness", &headers, "")
                .await
                .header("x-request-id"),
            Some(echoed)
        );
    }
}

#[tokio::test]
async fn vllm_routers_series_are_exported() {
    let cluster = pair(Mode::Read, "--disable-retries").await;
    cluster.assert_serves(Api::Chat, true).await;
    cluster.prefill[0].fail_once(Fault::InternalError);
    cluster.complete(false).await.error(502).await;
    let metrics = cluster.proxy.metrics().await;
    let [prefill, decode] = [&cluster.prefill[0], &cluster.decode[0]]
        .map(|sim| format!("worker=http://{}", sim.config.address()));
    for (selector, value) in [
        ("requests_total route=/v1/completions".to_owned(), 1.0),
        (
            "request_duration_seconds_bucket route=/v1/chat/completions le=90".to_owned(),
            1.0,
        ),
        ("errors_total error_type=status_5xx".to_owned(), 1.0),
        (format!("prefill_requests_total {prefill}"), 2.0),
        (format!("prefill_errors_total {prefill}"), 1.0),
        (format!("decode_requests_total {decode}"), 1.0),
        (format!("decode_errors_total {decode}"), 0.0),
    ] {
        assert_eq!(
            metrics.values(&format!("vllm_router_pd_{selector}")),
            [value],
            "{selector}"
        );
    }
}

#[tokio::test]
async fn srt_slurms_launch_lines_pass_its_readiness_checks() {
    for mode in [Mode::Read, Mode::NixlPull] {
        let (layout, ports) = (
            Layout::new(mode, &["--dp 4"], &["--dp 4", "--dp 4"]),
            Ports::free(),
        );
        let fleet = match mode {
            Mode::Read => format!(
                "--kv-connector moriio --vllm-discovery-address 0.0.0.0:{}",
                ports.discovery.port()
            ),
            _ => format!(
                "--prefill http://{} --decode http://{} --decode http://{}",
                layout.0[0].address(),
                layout.0[1].address(),
                layout.0[2].address()
            ),
        };
        let line = format!(
            "--vllm-pd-disaggregation {fleet} --host 0.0.0.0 --port {} --worker-startup-timeout-secs 1800 \
             --intra-node-data-parallel-size 4 --policy consistent_hash",
            ports.clients.port()
        );
        let mut command = binary();
        command
            .args(line.split_whitespace())
            .env("PDPROXY_PROMETHEUS_PORT", ports.metrics.port().to_string());
        let proxy = Proxy {
            process: Process::start(command),
            ports,
        }
        .started()
        .await;
        assert_eq!(proxy.get("/health").await.status, 503);

        let (prefill, decode) = layout.start(ports);
        let cluster = Cluster {
            proxy,
            prefill,
            decode,
        };
        let counts = json!({"prefill_count": 4, "decode_count": 8, "regular_count": 0});
        eventually("all ranks are counted", async || {
            cluster.proxy.get("/workers").await.json().await["stats"] == counts
        })
        .await;
        assert_eq!(cluster.proxy.get("/health").await.status, 200);
        cluster
            .proxy
            .post(
                "/v1/completions",
                &json!({"model": "sim", "prompt": "ping", "max_tokens": 1}),
            )
            .await
            .generated()
            .await;
    }
}

#[tokio::test]
async fn a_launcher_that_waits_for_add_prefill_and_add_decode_is_then_served() {
    let cluster = Cluster::launch(binary(), Layout::new(Mode::Read, &[""], &[""]), "").await;
    let (proxy, decode) = (&cluster.proxy, &cluster.decode[0]);
    proxy.process.logs("Add Prefill").await;
    proxy.process.logs("Add Decode").await;
    cluster.assert_serves(Api::Chat, true).await;

    // A launcher may count the lines, so a recovery must not repeat the words.
    decode.fail(Fault::Unhealthy).await;
    until_state(proxy, decode, "down").await;
    decode.heal();
    let healthy = format!("{} is healthy", decode.config.address());
    eventually("the recovery is logged", async || {
        proxy.process.log().matches(&healthy).count() >= 2
    })
    .await;
    assert_eq!(proxy.process.log().matches("Add Decode").count(), 1);
}
