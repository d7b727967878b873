//! What is in `deploy/`, as far as it can run without a cluster.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use tokio::net::UnixDatagram;

use crate::support::{
    api_server::{ApiServer, kubeconfig, render_chart},
    netns::Netns,
    *,
};

#[tokio::test]
async fn the_api_server_accepts_the_chart_and_its_workers_point_at_their_node() {
    let Some(api) = ApiServer::with_chart("--set exampleWorkers.enabled=true").await else {
        return;
    };
    // Stand-ins for the Prometheus Operator's definitions, which check only the metadata.
    for (kind, plural) in [
        ("PodMonitor", "podmonitors"),
        ("PrometheusRule", "prometheusrules"),
    ] {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.monitoring.coreos.com")},
            "spec": {
                "group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        });
        api.kubectl("create --filename -", &definition.to_string())
            .await;
    }
    api.kubectl(
        "wait --for condition=established --all customresourcedefinitions",
        "",
    )
    .await;
    let everything = "--set podMonitor.enabled=true,podMonitor.labels.team=a,alerts.enabled=true,envFromSecret=keys,tenantsSecret=tenants,\
                      xdpInterface=eth0,alsoAllowToRegister[0]=10.244.0.0/16,extraArgs[0]=--access-log";
    let some_nodes = "--set routingNodeSelector.routes=true,routingNodeSelector.zone=1";
    for (settings, objects) in [
        (everything, 9),
        ("--set connector=nixl,ebpf=off,keysSecret=own", 6),
        (some_nodes, 8),
    ] {
        let applied = api
            .kubectl(
                "apply --dry-run=server --validate=strict --filename -",
                &render_chart(settings).await,
            )
            .await;
        assert_eq!(
            applied.matches("(server dry run)").count(),
            objects,
            "{applied}"
        );
    }

    let pod = &api.get("daemonset pdproxy").await["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!(
        (&container["ports"], &pod["terminationGracePeriodSeconds"]),
        (&Value::Null, &json!(630))
    );
    assert!(
        container["args"]
            .as_array()
            .unwrap()
            .contains(&json!("--discovery-allow=$(HOST_IP)"))
    );

    assert_eq!(
        container["lifecycle"]["preStop"]["exec"]["command"],
        json!(["sleep", "5"])
    );
    for (delay, grace) in [(0, 630), (60, 685)] {
        let chart = render_chart(&format!("--set shutdownDelaySeconds={delay}")).await;
        assert!(chart.contains(&format!("terminationGracePeriodSeconds: {grace}\n")));
        assert_eq!(chart.contains("preStop"), delay > 0);
    }

    let moving = render_chart("--set ports.clients=28000,service.targetPort=30000").await;
    assert!(moving.contains("targetPort: 30000\n"));
    assert!(moving.contains(r#"value: "$(HOST_IP):30000 127.0.0.1:28000""#));
    let closed = render_chart("--set listenOnLoopback=false").await;
    assert!(!closed.contains("127.0.0.1"));

    // An upgrade with `--reuse-values` lacks the values that its first release did not have.
    for (settings, port) in [
        (
            "hints=null,ports.peers=null,routingNodeSelector=null",
            Some(29321),
        ),
        ("ports.peers=28500", Some(28500)),
        ("hints=false", None),
    ] {
        let chart = render_chart(&format!("--set {settings}")).await;
        let address = chart.split("PDPROXY_PEER_ADDRESS").nth(1);
        let address = address.and_then(|rest| rest.split_whitespace().nth(1));
        assert_eq!(
            address,
            port.map(|port| format!("$(HOST_IP):{port}")).as_deref()
        );
    }

    // The examples' settings have the keys that real engines are started with.
    let printed = run(command(&format!("{BINARY} worker-config --mode write --proxy 127.0.0.1:36367 --prefill 127.0.0.1:8100 --decode 127.0.0.1:8200")), "").await;
    for (role, printed) in ["prefill", "decode"].into_iter().zip(printed.lines()) {
        let container =
            api.get(&format!("pod pdproxy-{role}")).await["spec"]["containers"][0].take();
        let folder = tempfile::tempdir().unwrap();
        stand_in(folder.path(), "vllm", r#"echo "$5""#);
        let start = async || {
            let words: Vec<String> = ["command", "args"]
                .into_iter()
                .flat_map(|key| {
                    serde_json::from_value::<Vec<String>>(container[key].clone()).unwrap()
                })
                .collect();
            let mut shell = command(&words[0]);
            shell.args(
                words[1..]
                    .iter()
                    .map(|word| word.replace("$(HOST_IP)", "127.0.0.1")),
            );
            shell
                .env("STARTS", folder.path())
                .env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()));
            serde_json::from_str::<Value>(&run(shell, "").await).unwrap()
        };
        let (mut example, mut printed) = (
            start().await,
            serde_json::from_str::<Value>(printed).unwrap(),
        );
        assert_ne!(start().await, example, "a restart keeps its handshake port");
        for port in ["handshake_port", "notify_port"] {
            assert!(
                [&mut example, &mut printed]
                    .map(|config| config["kv_connector_extra_config"][port].take())
                    .iter()
                    .all(Value::is_u64)
            );
        }
        assert_eq!(example, printed);
    }
}

#[tokio::test]
async fn the_charts_config_reaches_the_proxy_and_a_change_to_it_starts_a_roll_out() {
    let folder = tempfile::tempdir().unwrap();
    let values = folder.path().join("values.json");
    // Helm reads each of these numbers as a float.
    let config = json!({
        "max-payload-size": 1 << 30, "request-id-headers": ["x-first", "x-second"], "access-log": null,
        "groups": {"/models/v1": {"weight": 95, "force": true}},
    });
    let content = json!({"config": config, "leaderWorkerSets": true});
    fs::write(&values, content.to_string()).unwrap();
    let settings = format!("--values {}", values.display());
    let Some(api) = ApiServer::with_chart(&settings).await else {
        return;
    };
    let proxy = api.daemon("a", Ports::free()).await;
    let groups = proxy.get("/groups").await.text().await;
    assert!(groups.contains("/models/v1"), "{groups}");
    let may_list = "auth can-i list pods --as system:serviceaccount:serving:pdproxy";
    assert_eq!(api.kubectl(may_list, "").await.trim(), "yes");

    let checksum = async |settings| {
        let chart = render_chart(settings).await;
        let line = chart.lines().find(|line| line.contains("checksum/config"));
        line.unwrap().to_owned()
    };
    let plain = checksum("").await;
    assert_ne!(checksum("--set config.access-log=true").await, plain);
    assert_eq!(checksum("--set config=null,ports.clients=1").await, plain);

    let chart = in_repository("deploy/chart");
    Process::start(command(&format!(
        "helm template {chart} --set config.port=1"
    )))
    .logs("config.port would have no effect: set ports.clients instead")
    .await;
}

#[tokio::test]
async fn kernel_programs_load_by_the_file_capabilities_that_the_image_sets() {
    let Some(cgroup) = privileged().filter(|_| has_programs(&["setcap"])) else {
        return;
    };
    // `cargo xtask dist check` finds the same on the image's binary.
    let nobody = Nobody::new();
    let setcap = format!(
        "setcap cap_net_admin,cap_bpf=ep {}",
        nobody.path().display()
    );
    run(command(&setcap), "").await;
    // As a container runtime leaves it: a bounding set, and nothing ambient.
    let mut command = cgroup.command("setpriv");
    command
        .args([
            "--reuid=65532",
            "--regid=65532",
            "--clear-groups",
            "--inh-caps=-all",
            "--bounding-set=-all,+bpf,+net_admin",
        ])
        .arg(nobody.path());
    let proxy = Proxy::spawn(command, Ports::free(), "--ebpf require")
        .started()
        .await;
    assert_eq!(proxy.metric("pdproxy_ebpf_attached").await, 3.0);
}

/// Ends a process that a script of the test's left behind.
struct Stray(i32);

impl Drop for Stray {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_raw(self.0).unwrap(),
            Signal::KILL,
        );
    }
}

#[tokio::test]
async fn the_unit_verifies_and_its_reload_is_a_takeover() {
    if !has_programs(&["systemd-analyze"]) {
        return;
    }
    let unit = fs::read_to_string(in_repository("deploy/pdproxy.service"))
        .unwrap()
        .replace("/usr/local/bin/pdproxy", BINARY);
    let folder = tempfile::tempdir().unwrap();
    let (path, socket) = (
        folder.path().join("pdproxy.service"),
        folder.path().join("notify"),
    );
    fs::write(&path, &unit).unwrap();
    let verdict = Command::new("systemd-analyze")
        .arg("verify")
        .arg(path)
        .output()
        .unwrap();
    assert!(
        verdict.status.success()
            && !String::from_utf8_lossy(&verdict.stderr).contains("pdproxy.service"),
        "{verdict:?}"
    );

    let (systemd, ports) = (UnixDatagram::bind(&socket).unwrap(), Ports::free());
    let as_the_service = |line: &str, ebpf| {
        let mut command = Command::new("sh");
        command
            .args(["-c", line])
            .env("NOTIFY_SOCKET", &socket)
            .env("PDPROXY_EBPF", ebpf);
        command
            .env("PDPROXY_PORT", ports.clients.port().to_string())
            .env("PDPROXY_PROMETHEUS_PORT", ports.metrics.port().to_string());
        command
    };
    let main_process = async || {
        let mut message = [0; 64];
        let length = tokio::time::timeout(PATIENCE, systemd.recv(&mut message))
            .await
            .unwrap()
            .unwrap();
        let message = String::from_utf8_lossy(&message[..length]).into_owned();
        message
            .strip_prefix("MAINPID=")
            .and_then(|rest| rest.strip_suffix("\nREADY=1\n"))
            .unwrap()
            .parse::<i32>()
            .unwrap()
    };
    let mut first = Process::start(as_the_service(&format!("exec {BINARY}"), "off"));
    assert_eq!(main_process().await, first.id() as i32);

    let reload = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecReload=/bin/sh -c "))
        .unwrap()
        .trim_matches('\'')
        .replace("$$", "$");
    assert!(
        !Process::start(as_the_service(&reload, "misspelt"))
            .exit()
            .await
            .success()
    );
    assert!(first.is_running());
    run(
        as_the_service(&format!("exec > /dev/null 2>&1; {reload}"), "off"),
        "",
    )
    .await;
    let successor = Stray(main_process().await);
    assert!(successor.0 != first.id() as i32 && first.exit().await.success());
    let mut client = Client::connect(ports.clients).await.unwrap();
    assert_eq!(
        client.send("GET /liveness", &[], "").await.unwrap().status,
        200
    );
}

fn stand_in(folder: &Path, name: &str, body: &str) {
    fs::write(folder.join(name), format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o755)).unwrap();
}

/// Slurm's two commands are stand-ins, and the test starts a simulated worker for each `srun`.
#[tokio::test]
async fn the_slurm_script_starts_a_fleet_and_drains_on_its_signal() {
    let (folder, ports, worker_port) = (tempfile::tempdir().unwrap(), Ports::free(), free_ports(1));
    let (home, steps) = (folder.path(), folder.path().join("steps"));
    stand_in(home, "scontrol", "echo 127.0.0.1; echo 127.0.0.2");
    stand_in(
        home,
        "srun",
        // The first start on each node fails.
        &format!(
            r#"if mkdir {0}$3; then echo "$*" >> {0}.failed; exit 1; fi; echo "$*" >> {0}"#,
            steps.display()
        ),
    );
    std::os::unix::fs::symlink(BINARY, home.join("pdproxy")).unwrap();
    let mut job = command(&format!("bash {}", in_repository("deploy/slurm.sbatch")));
    job.env(
        "PATH",
        format!("{}:{}", home.display(), std::env::var("PATH").unwrap()),
    );
    job.envs([
        ("SLURM_JOB_NODELIST", "both"),
        ("MODEL", "sim"),
        ("TP", "1"),
        ("PDPROXY_EBPF", "off"),
    ]);
    let port_settings = [
        ("PORT", ports.clients.port()),
        ("DISCOVERY_PORT", ports.discovery.port()),
        ("WORKER_PORT", worker_port),
        ("PDPROXY_PROMETHEUS_PORT", ports.metrics.port()),
    ];
    job.envs(port_settings.map(|(name, port)| (name, port.to_string())));
    let mut proxy = Proxy {
        process: Process::start(job),
        ports,
    }
    .started()
    .await;

    let launched = || fs::read_to_string(&steps).unwrap_or_default();
    eventually("both steps are launched", async || {
        launched().lines().count() == 2
    })
    .await;
    let failed = fs::read_to_string(steps.with_extension("failed")).unwrap();
    assert_eq!(
        failed
            .lines()
            .filter(|step| !launched().contains(step))
            .count(),
        2,
        "a restart keeps its ports"
    );
    let start = |step: &str| {
        let config: Value = serde_json::from_str(step.rsplit(' ').next().unwrap()).unwrap();
        let (extra, role) = (
            &config["kv_connector_extra_config"],
            if config["kv_role"] == "kv_producer" {
                Role::Prefill
            } else {
                Role::Decode
            },
        );
        let host = extra["host_ip"].as_str().unwrap();
        assert!(
            step.contains(&format!(
                "--nodelist={host} vllm serve sim --port {worker_port} "
            )),
            "{step}"
        );
        let register = format!(
            "--host {host} --register {}:{}",
            extra["proxy_ip"].as_str().unwrap(),
            extra["proxy_ping_port"]
        );
        Sim::start(SimConfig {
            port: worker_port,
            ..worker(role, Mode::Write, &register)
        })
        .unwrap()
    };
    let _workers: Vec<_> = launched().lines().map(start).collect();
    proxy.until_status("/health", 200).await;
    proxy
        .post(
            "/v1/completions",
            &request_body(Api::Completions, "hello", 2, true),
        )
        .await
        .generated()
        .await;
    proxy.process.signal(Signal::TERM);
    assert!(proxy.process.exit().await.success());
}

#[tokio::test]
async fn the_charts_notes_warn_of_ports_that_something_else_may_take() {
    if !has_programs(&["helm"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let node_port = "ports.clients is 30000, which is by default a NodePort.";
    let ephemeral = "ports.discovery is 36367, which is by default an ephemeral port.";
    for (settings, expected) in [
        ("", &[node_port, ephemeral][..]),
        ("--set connector=nixl", &[node_port]),
        ("--set ports.clients=28000,ports.discovery=29999", &[]),
    ] {
        let chart = in_repository("deploy/chart");
        let mut helm = command(&format!(
            "helm install pdproxy {chart} --dry-run=client {settings}"
        ));
        helm.env(
            "KUBECONFIG",
            kubeconfig(folder.path(), free_ports(1), "none", None),
        );
        let printed = run(helm, "").await;
        let warnings = printed
            .lines()
            .filter_map(|line| line.strip_prefix("WARNING: "));
        assert_eq!(warnings.collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn doctor_warns_of_ports_that_something_else_may_take() {
    if privileged().is_none() {
        return;
    }
    let host = Netns::create();
    let _inside = host.enter();
    let doctor = |flags: &str| {
        let output = command(&format!("{BINARY} doctor --vllm-pd-disaggregation {flags}"))
            .output()
            .unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        let warnings = report
            .lines()
            .filter_map(|line| line.strip_prefix("warn ")?.split(',').next());
        let warnings = warnings.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        (output.status, warnings.collect::<Vec<_>>())
    };
    let (fleet, discovery) = (
        "--kubernetes-fleet f --node-name n",
        "--vllm-discovery-address 127.0.0.1:36367",
    );
    let (status, warnings) = doctor(&format!("{fleet} {discovery}"));
    assert_eq!(
        warnings,
        [
            "client port 30000 is in the default range of NodePorts",
            "discovery port 36367 is an ephemeral port"
        ]
    );
    assert_eq!(doctor(&format!("{fleet} --port 28000")), (status, vec![]));

    host.run(
        "cd /proc/sys/net/ipv4; echo 29000 60999 > ip_local_port_range; \
         echo 30000,36000-37000 > ip_local_reserved_ports",
    );
    assert_eq!(
        doctor(discovery).1,
        ["metrics port 29000 is an ephemeral port"]
    );
}
