//! TLS towards the gateway, which is on by default, and towards the workers.

use std::fs;

use super::pod::*;
use crate::support::*;

/// Has curl ask for a completion, and returns the version of HTTP and the status.
async fn curl(pod: &Pod, options: &str) -> String {
    let (prefill, address) = (pod.prefill[0].config.address(), pod.proxy.ports.clients);
    let mut curl = command(&format!(
        "curl --silent --noproxy * --output /dev/null --write-out %{{http_version}}/%{{http_code}} {options} \
         --header {PREFILL}:{prefill} --json {} https://{address}/v1/completions",
        hello(true)
    ));
    let output = tokio::task::spawn_blocking(move || curl.output().unwrap());
    String::from_utf8(output.await.unwrap().stdout).unwrap()
}

const REFUSED: &str = "0/000";

#[tokio::test]
async fn without_a_certificate_it_signs_its_own_and_follows_the_flags_on_versions_and_suites() {
    if !has_programs(&["curl"]) {
        return;
    }
    let suite = |bits| format!("--tls-max 1.2 --ciphers ECDHE-ECDSA-AES{bits}");
    let one_suite = "--tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256";
    for (flags, options, expected) in [
        ("", "--http1.1 --tls-max 1.2".to_owned(), "1.1/200"),
        (
            "--tls-min-version=VersionTLS13",
            "--http2".to_owned(),
            "2/200",
        ),
        (
            "--tls-min-version=VersionTLS13",
            "--tls-max 1.2".to_owned(),
            REFUSED,
        ),
        (one_suite, suite("128-GCM-SHA256"), "2/200"),
        (one_suite, suite("256-GCM-SHA384"), REFUSED),
    ] {
        let pod = Pod::new(Mode::NixlPull, "", "", &format!("--secure-serving {flags}")).await;
        assert_eq!(
            curl(&pod, &format!("--insecure {options}")).await,
            expected,
            "{flags} {options}"
        );
    }
}

#[tokio::test]
async fn the_certificate_in_cert_path_is_read_again_when_it_changes() {
    if !has_programs(&["curl"]) {
        return;
    }
    let (folder, [first, second]) = (
        tempfile::tempdir().unwrap(),
        [(); 2].map(|()| Identity::generate()),
    );
    let mount = |identity: &Identity| {
        for (from, to) in [("cert", "tls.crt"), ("key", "tls.key")] {
            fs::copy(identity.path(from), folder.path().join(to)).unwrap();
        }
    };
    mount(&first);
    let flags = format!(
        "--secure-proxy=true --cert-path={}",
        folder.path().display()
    );
    let pod = Pod::new(Mode::NixlPull, "", "", &flags).await;
    let trusting = async |identity: &Identity| {
        curl(&pod, &format!("--cacert {}", identity.path("cert"))).await
    };
    assert_eq!(
        [trusting(&first).await, trusting(&second).await],
        ["2/200", REFUSED]
    );
    mount(&second);
    eventually("it shows the new certificate", async || {
        trusting(&second).await == "2/200"
    })
    .await;
}

#[tokio::test]
async fn each_stage_has_its_own_tls_and_its_own_check() {
    let identity = Identity::generate();
    let authority = format!(
        "--enable-tls=prefiller,decoder --worker-ca-path={}",
        identity.path("cert")
    );
    for (flags, decode_has_tls, status) in [
        (
            "--enable-tls=prefiller --tls-insecure-skip-verify=prefiller",
            false,
            200,
        ),
        (
            "--enable-tls=prefiller --enable-tls=decoder --tls-insecure-skip-verify=decoder",
            true,
            502,
        ),
        (
            "-prefiller-use-tls -decoder-use-tls -prefiller-tls-insecure-skip-verify -decoder-tls-insecure-skip-verify",
            true,
            200,
        ),
        (&authority, true, 200),
    ] {
        let mut layout = identity.workers();
        layout.0[1].tls.take_if(|_| !decode_has_tls);
        let pod = Pod::launch(sidecar(), layout, flags).await;
        assert_eq!(pod.complete(false).await.status, status, "{flags}");
        assert_eq!(leg_count(&pod.prefill), usize::from(status == 200));
    }
}
