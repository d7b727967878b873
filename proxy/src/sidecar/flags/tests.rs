//! How the sidecar's flags may be spelled, on the command line and in YAML.

use std::time::Duration;

use super::{load, proxy_flags};
use crate::{
    config::{Config, SidecarSettings},
    role::Role,
};

fn config(words: &[&str]) -> anyhow::Result<Config> {
    let words = ["sidecar"].iter().chain(words).map(Into::into);
    Ok(load(words.collect())?.0)
}

fn settings(words: &[&str]) -> SidecarSettings {
    config(words).unwrap().sidecar.unwrap()
}

#[test]
fn the_defaults_are_llm_ds() {
    let config = config(&[]).unwrap();
    assert!(config.serving.client_address().is_wildcard());
    assert_eq!(config.deadlines.drain, Duration::from_secs(60));
    let flags = config.sidecar.unwrap();
    assert_eq!((flags.first_port, flags.first_decode_port), (8000, 8200));
    assert!(flags.signs_own_certificate && !flags.serves_metrics && flags.pool.is_none());
    assert_eq!(
        (flags.prefill_retries, flags.prefill_retry_pause.as_millis()),
        (0, 200)
    );
}

#[test]
fn every_spelling_gives_the_same_settings() {
    let plain = [
        "--port=1",
        "--model-server-port=2",
        "--secure-proxy=false",
        "--enable-tls=prefiller,decoder",
    ];
    let yaml = "port: 1\nmodel-server-port: 2\nsecure-proxy: false\nenable-tls:\n  - prefiller\n  - decoder\ncert-path: ''\n";
    for words in [
        &[
            "-port",
            "1",
            "-vllm-port=2",
            "-secure-proxy=F",
            "-prefiller-use-tls",
            "-decoder-use-tls=1",
        ][..],
        &[
            "--port",
            "1",
            "--model-server-port",
            "2",
            "--vllm-port=3",
            "--secure-serving=0",
            "--enable-tls=decoder",
            "--enable-tls",
            "prefiller",
        ],
        &[
            &plain[..],
            &[
                "--ec-connector=",
                "",
                "--cert-path",
                "",
                "--configuration",
                "# nothing",
                "--moriio-dp-size=0",
                "--moriio-parallel-decode-wait-timeout=0s",
            ],
        ]
        .concat(),
        &["--configuration", yaml],
        &[
            "--configuration={port: 1, vllm-port: 2, secure-proxy: no, enable-tls: [prefiller, decoder], metrics-port: 0}",
        ],
    ] {
        assert_eq!(
            format!("{:?}", settings(words)),
            format!("{:?}", settings(&plain)),
            "{words:?}"
        );
    }
}

#[test]
fn a_list_on_the_command_line_replaces_the_yamls() {
    let flags = settings(&[
        "--enable-tls=decoder",
        "--configuration={enable-tls: [prefiller]}",
    ]);
    assert_eq!(flags.tls_roles, [Role::Decode]);
}

#[test]
fn the_proxys_own_flags_reach_it() {
    let config = config(&[
        "--kv-hold-secs=9",
        "--access-log",
        "--tracing",
        "--configuration={drain-timeout-secs: 5}",
    ])
    .unwrap();
    assert_eq!(
        [config.deadlines.kv_hold, config.deadlines.drain].map(|time| time.as_secs()),
        [9, 5]
    );
    assert!(
        config.telemetry.access_log
            && config.telemetry.enable_trace
            && !config.routing.routing_headers
    );
}

#[test]
fn each_of_the_proxys_flags_sets_what_it_sets_in_a_router() {
    let implied = "--vllm-pd-disaggregation --decode-fallback --disable-circuit-breaker \
        --allow-stale-pairs --no-kv-events --policy=random --load-check-interval-secs=5 \
        --host=127.0.0.1 --port=8000 --write-order=serial \
        --drain-timeout-secs=60 --log-format=json --max-workers=1024";
    for flag in proxy_flags::arguments() {
        let word = match flag.get_long().unwrap() {
            "assume-vllm-version" => "--assume-vllm-version=0.35".to_owned(),
            "ebpf" => "--ebpf=off".to_owned(),
            "log-format" => "--log-format=text".to_owned(),
            "write-order" => "--write-order=auto".to_owned(),
            long if flag.get_action().takes_values() => format!("--{long}=7"),
            long => format!("--{long}"),
        };
        let router = Config::for_plain_workers(&format!("{implied} {word}"));
        let mut sidecar = config(&["--host=127.0.0.1", &word]).unwrap();
        assert!(sidecar.sidecar.take().is_some());
        assert!(std::mem::take(&mut sidecar.workers.chosen_by_gateway));
        assert_eq!(format!("{sidecar:?}"), format!("{router:?}"), "{word}");
        assert_eq!(sidecar.access.worker_ca_path, router.access.worker_ca_path);
    }
}

#[test]
fn a_mistake_in_the_yaml_is_named() {
    for (yaml, named) in [
        ("port: eighty", "port: invalid value 'eighty'"),
        ("port: {a: 1}", "port must be a plain value"),
        ("port: 1\nport: 2", "line 2"),
        ("configuration-file: a", "no key configuration-file"),
        ("just words", "--configuration"),
    ] {
        let error = config(&["--configuration", yaml]).unwrap_err();
        assert!(format!("{error:#}").contains(named), "{yaml}: {error:#}");
    }
}
