//! Workers whose URL has a path, as behind a gateway.

use std::net::SocketAddr;

use tokio::{
    io::{AsyncBufReadExt, BufReader, copy_bidirectional},
    net::TcpListener,
};

use crate::support::*;

/// Workers behind one port. Each connection goes to the worker whose path its first request names.
struct Gateway {
    address: SocketAddr,
    sims: Vec<Sim>,
}

impl Gateway {
    /// The paths are `/pool-0`, `/pool-1` and so on.
    async fn start(mode: Mode, roles: &[Role]) -> Self {
        let start = |(index, &role)| {
            Sim::start(worker(role, mode, &format!("--root-path /pool-{index}"))).unwrap()
        };
        let sims: Vec<_> = roles.iter().enumerate().map(start).collect();
        let configs: Vec<_> = sims.iter().map(|sim| sim.config.clone()).collect();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let configs = configs.clone();
                tokio::spawn(async move {
                    let (mut client, mut line) = (BufReader::new(stream), String::new());
                    client.read_line(&mut line).await.ok()?;
                    let config = configs
                        .iter()
                        .find(|config| line.contains(&config.root_path))?;
                    let mut worker = raw(config.address(), line).await;
                    copy_bidirectional(&mut client, &mut worker).await.ok()
                });
            }
        });
        Self { address, sims }
    }

    fn url(&self, index: usize) -> String {
        format!("http://{}/pool-{index}", self.address)
    }
}

async fn complete(proxy: &Proxy) {
    let body = request_body(Api::Completions, "hello", 5, true);
    let reply = proxy.post("/v1/completions?a=b", &body).await;
    assert_eq!(
        reply.generated().await.text,
        expected_text(Api::Completions, &body, 5)
    );
}

#[tokio::test]
async fn prefill_and_decode_can_be_two_paths_of_one_gateway() {
    for (mode, connector) in [(Mode::NixlPull, "nixl"), (Mode::Mooncake, "mooncake")] {
        let gateway = Gateway::start(mode, &[Role::Prefill, Role::Decode]).await;
        let flags = format!(
            "--vllm-pd-disaggregation --kv-connector {connector} --policy least_loaded \
             --prefill {} {} --decode {}/",
            gateway.url(0),
            gateway.sims[0].config.handshake_port,
            gateway.url(1)
        );
        let proxy = proxy(&flags).await;
        proxy.until_status("/readiness", 200).await;
        complete(&proxy).await;

        let host = gateway.address.to_string();
        for (index, sim) in gateway.sims.iter().enumerate() {
            let leg = last_leg(sim);
            assert_eq!(leg.target, "/v1/completions?a=b");
            assert_eq!(leg.header("host"), Some(&*host));
            assert_eq!(sim.observed().take_violations(), [""; 0]);
            let series = format!("pdproxy_worker_healthy worker={host}/pool-{index}");
            proxy.until_metric(&series, 1.0).await;
            let is_scraped = async || sim.observed().scrapes.get() > 0;
            eventually("its metrics are read", is_scraped).await;
        }
        for worker in workers(&proxy).await {
            assert_eq!(worker["models"], json!(["sim"]));
        }
    }
}

#[tokio::test]
async fn the_worker_api_and_a_takeover_tell_workers_apart_by_their_paths() {
    let gateway = Gateway::start(Mode::NixlPull, &[Role::Regular; 4]).await;
    let [removed, drained, kept, added] = [0, 1, 2, 3].map(|index| gateway.url(index));
    let flags = format!("--worker-urls {removed} {drained} {kept} --takeover");
    let mut old = proxy(&flags).await;
    for (url, status) in [(&added, 200), (&kept, 400)] {
        let reply = old.post("/workers", &json!({"url": url})).await;
        assert_eq!(reply.status, status, "{url}");
    }
    for line in [
        format!("DELETE /workers/{}", removed.replace('/', "%2F")),
        format!("POST /workers/{drained}/drain"),
        format!("GET /workers/{kept}"),
    ] {
        assert_eq!(old.send(&line, &[], "").await.status, 200, "{line}");
    }
    let bare = format!("/workers/http://{}", gateway.address);
    assert_eq!(old.get(&bare).await.status, 404);

    let new = Proxy::spawn(binary(), old.ports, &flags);
    eventually("the old process ends", async || !old.process.is_running()).await;
    let expected = [
        [&drained, "drained"],
        [&kept, "healthy"],
        [&added, "healthy"],
    ];
    eventually("the edits are kept", async || {
        let workers = workers(&new).await;
        let states = workers.iter().map(|one| json!([one["url"], one["state"]]));
        states.collect::<Value>() == json!(expected)
    })
    .await;
    for _ in 0..4 {
        complete(&new).await;
    }
    let counts: Vec<_> = gateway.sims.iter().map(|sim| legs(sim).len()).collect();
    assert_eq!(counts, [0, 0, 2, 2]);
}
