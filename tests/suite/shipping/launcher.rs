//! The Python package that stands in for vllm-router's, used as trainers use it.

use std::{env, fs, path::Path, process::Command};

use crate::support::*;

const KEY: &str = "a-key-that-only-workers-know";

/// Has Python find the stand-in before the real package, and the stand-in find the built binary.
fn with_stand_in(mut python: Command) -> Command {
    let programs = Path::new(BINARY).parent().unwrap().display();
    python
        .env("PYTHONPATH", in_repository("deploy/python"))
        .env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()))
        .envs([("PDPROXY_EBPF", "off"), ("PDPROXY_SHARDS", "2")])
        .env_remove("RUST_LOG")
        .env_remove("OPENAI_API_KEY");
    python
}

/// Its workers refuse any request that lacks the key.
async fn launched(python: Command, flags: &str) -> Cluster {
    let worker = format!("--api-key {KEY} --step-ms 5");
    let layout = Layout::new(Mode::Mooncake, &[&worker], &[&worker, &worker]);
    let connector = layout.connector().unwrap();
    let flags = format!("{connector} {} {flags}", layout.urls());
    let proxy = Proxy::spawn(with_stand_in(python), Ports::free(), &flags);
    let proxy = proxy.started().await;
    let (prefill, decode) = layout.start(proxy.ports);
    let cluster = Cluster {
        proxy,
        prefill,
        decode,
    };
    cluster.until_all_serve().await;
    cluster.assert_serves(Api::Chat, true).await;
    cluster
}

async fn trainer(how: &str) -> Option<Cluster> {
    let mut python = script("trainer")?;
    python.arg(how).env("WORKER_KEY", KEY);
    Some(launched(python, "").await)
}

/// What `ps` shows for the proxy on these ports, while it runs.
fn command_line(ports: Ports) -> Option<String> {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let lines = processes.flat_map(|process| fs::read_to_string(process.path().join("cmdline")));
    let port = format!(" --port {} ", ports.clients.port());
    lines
        .map(|line| line.replace(['\0', '='], " "))
        .find(|line| line.starts_with("vllm::router ") && line.contains(&port))
}

#[tokio::test]
async fn a_trainers_process_serves_with_a_hidden_key_and_ends_its_streams_when_terminated() {
    for how in ["fork", "spawn"] {
        let Some(mut cluster) = trainer(how).await else {
            return;
        };
        let (proxy, ports) = (&cluster.proxy, cluster.proxy.ports);
        let (line, log) = (command_line(ports).unwrap(), proxy.process.log());
        assert!(!line.contains(KEY) && !line.contains("--policy"), "{line}");
        assert!(log.contains("launching with RouterArgs("), "{log}");
        assert!(!log.contains(KEY) && !log.contains("no effect"), "{log}");

        let stream = endless_stream(proxy).await;
        proxy.process.signal(Signal::USR1);
        proxy.process.logs("alive after a short wait: True").await;
        proxy.until_status("/readiness", 503).await;
        drop(stream);
        assert!(cluster.proxy.process.exit().await.success());
        assert!(cluster.proxy.process.log().ends_with("exit code: 0"));
        assert_eq!(command_line(ports), None);
    }
}

#[tokio::test]
async fn the_proxy_does_not_outlive_a_killed_process_or_a_trainer_that_ran_it_in_a_thread() {
    for how in ["fork", "thread"] {
        let Some(mut cluster) = trainer(how).await else {
            return;
        };
        let ports = cluster.proxy.ports;
        assert!(command_line(ports).is_some());
        cluster.proxy.process.signal(Signal::USR2);
        eventually("the proxy is gone", async || command_line(ports).is_none()).await;
        assert!(cluster.proxy.process.exit().await.success());
    }
}

#[tokio::test]
async fn the_module_turns_into_the_proxy_and_hides_its_key() {
    let Some(trainer) = script("trainer") else {
        return;
    };
    let mut python = Command::new(trainer.get_program());
    python.args(["-m", "vllm_router.launch_router"]);
    let cluster = launched(python, &format!("--api-key {KEY}")).await;
    let line = fs::read_to_string(format!("/proc/{}/cmdline", cluster.proxy.process.id())).unwrap();
    assert!(line.starts_with("vllm::router\0") && !line.contains(KEY));
}

#[tokio::test]
async fn the_settings_are_vllm_routers_and_mistakes_are_explained() {
    let Some(python) = script("router_args_test") else {
        return;
    };
    let mut tests = Process::start(with_stand_in(python));
    assert!(tests.exit().await.success());
    let log = tests.log();
    for reason in ["invalid value 'fastest'", "in use"] {
        assert!(log.contains(reason), "{reason} in {log}");
    }
}
