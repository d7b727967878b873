//! Chaos where features meet. The seed chooses which are on: the queue, HTTP/2, keep-alives, resumes with
//! moves, a peer, takeovers, early first tokens, fetches, and SGLang in vLLM's place.
//! Tenants, lists, clients that stop reading,
//! reloads, a state file and a decode that is short of sequences are always there.

use std::{array::from_fn, cell::RefCell, net::SocketAddr, process::Command, time::Duration};

use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{
    Tally, WORKER_FLAGS,
    audit::{self, Finished, TENANTS},
    clients::{HUNG_AFTER, Progress, judge},
};
use crate::{
    harness::{
        Client, Cluster, Ending, Generated, Layout, Ports, Proxy, expected_text, free_ports,
        request_body,
    },
    sim::{Api, Mode, Sim},
};

const CLIENTS: usize = 16;
/// Prefill soon evicts a conversation's start, and decode keeps it.
const CACHES: [&str; 2] = [
    "--kv-both --cache-tokens 4000 --token-us 20",
    "--cache-tokens 1000000",
];
const START_BYTES: usize = 10_000;
const PROXY_FLAGS: &str = "--ebpf off --shards 2 --log-format json --access-log --request-timeout-secs 3 \
    --first-token-timeout-secs 3 --stream-idle-timeout-secs 2 --client-timeout-secs 2 --queue-timeout-secs 3 \
    --itl-target-ms 50 --load-check-interval-secs 0.1 --admin-allow 127.0.0.1";

#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub queue: bool,
    pub http2: bool,
    pub keep_alive: bool,
    pub resume: bool,
    pub peer: bool,
    pub takeovers: bool,
    pub early_token: bool,
    pub fetches: bool,
    pub sglang: bool,
}

impl Features {
    /// Each of the seed's nine lowest bits turns one on.
    pub fn of(seed: u64) -> Self {
        let [
            queue,
            http2,
            keep_alive,
            resume,
            peer,
            takeovers,
            early_token,
            fetches,
            sglang,
        ] = from_fn(|bit| seed >> bit & 1 == 1);
        Self {
            queue,
            http2,
            keep_alive,
            resume,
            peer,
            takeovers,
            early_token,
            fetches,
            sglang,
        }
    }

    fn mode(self) -> Mode {
        if self.sglang {
            Mode::Sglang
        } else {
            Mode::NixlPull
        }
    }

    fn flags(self) -> String {
        let flags = [
            (self.queue, "--max-prefill-backlog-tokens 100"),
            (self.keep_alive, "--sse-keep-alive-secs 1"),
            (self.resume, "--resume-streams"),
            (self.early_token, "--early-first-token"),
        ];
        flags
            .map(|(is_on, flag)| if is_on { flag } else { "" })
            .join(" ")
    }
}

fn config_file(version: usize) -> String {
    let (permits, is_odd) = (12 - version % 3, version % 2 == 1);
    format!(
        "max-concurrent-requests = {permits}\nrouting-headers = {is_odd}\nretry-initial-backoff-ms = {permits}"
    )
}

/// Panics at the first wrong answer or hang, if anything is left behind, or if `audit.rs` objects.
pub async fn run(proxy: impl Fn() -> Command, requests: u64, seed: u64) -> Tally {
    let (features, mut rng) = (Features::of(seed), Rng::with_seed(seed));
    let workers = [0, 0, 1, 1].map(|role| {
        let caches = if features.fetches { CACHES[role] } else { "" };
        format!(
            "{WORKER_FLAGS} {caches} --max-num-seqs 4 --seed {}",
            rng.u64(..)
        )
    });
    let [prefill, decode] = [0, 2].map(|first| [&*workers[first], &workers[first + 1]]);
    let layout = Layout::new(features.mode(), &prefill, &decode).without_records();
    let folder = tempfile::tempdir().expect("a folder");
    let [config, tenants, key] = [
        ("config", config_file(0)),
        ("tenants", audit::tenants_file()),
        ("key", "shared-key".to_owned()),
    ]
    .map(|(name, text)| {
        std::fs::write(folder.path().join(name), text).expect("a file");
        folder.path().join(name).display().to_string()
    });
    let peers = [(); 2].map(|()| format!("127.0.0.1:{}", free_ports(1)));
    let flags = peers.each_ref().map(|own| {
        let hints = format!(
            "--peer-key-file {key} --peer-address {own} --peers {}",
            peers.join(" ")
        );
        let hints = if features.peer { &*hints } else { "" };
        let state = folder.path().join(own).display().to_string();
format!("{} {PROXY_FLAGS} --config {config} --state-file {state} --tenants-file {tenants} {hints} {}", layout.flags(),
            features.flags()
        )
    });
    let (prefill, decode) = layout.start(Ports::free());
    let start = async |flags: &str| Proxy::spawn(proxy(), Ports::free(), flags).started().await;
    let mut cluster = Cluster {
        proxy: start(&flags[0]).await,
        prefill,
        decode,
    }
    .ready()
    .await;
    let mut others = Vec::new();
    if features.peer {
        others.push(start(&flags[1]).await);
        others[0].until_status("/readiness", 200).await;
    }

    let progress = Progress {
        left: requests.into(),
        tally: Tally::new().into(),
        must_go_on: true.into(),
        is_taking_over: false.into(),
    };
    let addresses: Vec<_> = [&cluster.proxy]
        .into_iter()
        .chain(&others)
        .map(|proxy| proxy.ports.clients)
        .collect();
    let finished = RefCell::default();
    let clients = (0..CLIENTS).map(|index| {
        let user = User {
            tenant: TENANTS[index % TENANTS.len()],
            address: addresses[index / TENANTS.len() % addresses.len()],
            features,
            progress: &progress,
            finished: &finished,
        };
        user.run(rng.fork())
    });
    let clients = join_all(clients);
    let mut replaced = Vec::new();
    let operate = async {
        for round in 0.. {
            std::fs::write(&config, config_file(round + 1)).expect("a file");
            let victim = &mut cluster.decode[round % 2];
            move_and_kill(&cluster.proxy, victim).await;
            if features.takeovers {
                progress.is_taking_over.set(true);
                let new = Proxy::spawn(
                    proxy(),
                    cluster.proxy.ports,
                    &format!("{} --takeover", flags[0]),
                );
                new.process.logs("serves on").await;
                replaced.push(std::mem::replace(&mut cluster.proxy, new));
                // The old process listens for a moment longer, and then closes its idle connections.
                let old = &mut replaced.last_mut().expect("it was just added").process;
                assert!(old.exit().await.success(), "a replaced process failed");
                progress.is_taking_over.set(false);
                progress.count("(takeovers)");
            }
            progress.must_go_on.set(false);
            if progress.is_over() {
                return;
            }
        }
    };
    tokio::join!(clients, operate);

    cluster.workers().for_each(Sim::heal);
    for proxy in &others {
        proxy.until_metric("pdproxy_inflight_requests", 0.0).await;
    }
    cluster.until_settled().await;
    cluster
        .proxy
        .until_metric("pdproxy_reload_failed", 0.0)
        .await;
    let running: Vec<_> = [&cluster.proxy].into_iter().chain(&others).collect();
    let checked = audit::check(&running, &replaced, &cluster.decode, &finished.take()).await;
    let mut tally = progress.tally.take();
    tally.insert("(bills that equal the engines' work)".into(), checked);
    let is_source = |sim: &Sim| sim.observed().handed_over.get();
    tally.insert(
        "(legs that fetched from decode)".into(),
        cluster.decode.iter().map(is_source).sum(),
    );
    tally
}

/// Without `--resume-streams`, the drain moves nothing.
async fn move_and_kill(proxy: &Proxy, victim: &mut Sim) {
    let path = format!("POST /workers/{}", victim.config.address());
    for step in ["drain?move=true", "undrain"] {
        assert_eq!(
            proxy.send(&format!("{path}/{step}"), &[], "").await.status,
            200
        );
        sleep(Duration::from_millis(700)).await;
    }
    victim.kill();
    victim
        .restart_at_new_port()
        .expect("its ports are still free");
    sleep(Duration::from_secs(1)).await;
}

struct User<'a> {
    tenant: &'static str,
    address: SocketAddr,
    features: Features,
    progress: &'a Progress,
    finished: &'a RefCell<Vec<Finished>>,
}

impl User<'_> {
    async fn run(self, mut rng: Rng) {
        while !self.progress.is_over() {
            self.progress.left.update(|left| left.saturating_sub(1));
            let abort = (rng.u8(..10) == 0).then(|| Duration::from_micros(1 << rng.u32(6..18)));
            let was_taking_over = self.progress.is_taking_over.get();
            let ending = match timeout(abort.unwrap_or(HUNG_AFTER), self.request(&mut rng)).await {
                Ok(Ok(ending)) => ending,
                Ok(Err(_)) if was_taking_over || self.progress.is_taking_over.get() => {
                    "reset in a takeover".to_owned()
                }
                Ok(Err(error)) => panic!("the proxy did not answer: {error}"),
                Err(_) if abort.is_some() => "aborted by the client".to_owned(),
                Err(_) => panic!("a request hung"),
            };
            if matches!(&*ending, "status 429" | "status 503") {
                sleep(Duration::from_millis(100)).await;
            }
            self.progress.count(&ending);
        }
    }

    async fn request(&self, rng: &mut Rng) -> std::io::Result<String> {
        let mut prompt = || {
            (0..rng.usize(1..400))
                .map(|_| rng.alphanumeric())
                .collect::<String>()
        };
        let mut prompts = [prompt(), prompt(), prompt()];
        // The last tenant's limit on tokens leaves no room for these.
        if self.features.fetches && self.tenant != TENANTS[3] && rng.bool() {
            prompts[0].insert_str(0, &rng.char('a'..='b').to_string().repeat(START_BYTES));
        }
        let (api, tokens, is_list) = (
            Api::of(self.features.mode())[rng.usize(..Api::ALL.len())],
            rng.u64(1..40),
            rng.bool(),
        );
        // SGLang's chats stand for several choices, which are all alike here.
        let has_choices = is_list && api == Api::Chat && self.features.sglang;
        if has_choices {
            prompts = from_fn(|_| prompts[0].clone());
        }
        let takes_list = has_choices || matches!(api, Api::Completions | Api::NativeGenerate);
        let prompts = &prompts[..if is_list && takes_list { 3 } else { 1 }];
        let mut body = request_body(api, &prompts[0], tokens, rng.bool());
        match (api, prompts.len()) {
            (_, 1) => {}
            (Api::Chat, count) => body["n"] = count.into(),
            (Api::NativeGenerate, _) => body["text"] = prompts.into(),
            _ => body["prompt"] = prompts.into(),
        }
        let mut client = if self.features.http2 && rng.bool() {
            Client::connect_http2(self.address, 1024).await?
        } else {
            Client::connect(self.address).await?
        };
        let label = format!("{}-{:x}", self.tenant, rng.u64(..));
        let headers = [
            ("x-api-key", self.tenant),
            ("x-request-id", &label),
            ("x-sim-label", &label),
        ];
        let mut reply = client
            .send(&format!("POST {}", api.path()), &headers, body.to_string())
            .await?;
        if rng.u8(..100) == 0 {
            sleep(Duration::from_secs(3)).await;
            return Ok("stopped reading".to_owned());
        }
        let (status, text) = (reply.status, reply.try_text().await?);
        if status != 200 {
            assert!(
                matches!(status, 400 | 429 | 502 | 503 | 504),
                "status {status}: {text}"
            );
            return Ok(format!("status {status}"));
        }
        let whole = Generated::parse(&text, reply.is_stream());
        if whole.ending == Ending::Finished {
            self.finished.borrow_mut().push(Finished {
                label,
                prompts: prompts.len(),
                output: tokens * prompts.len() as u64,
            });
        }
        let mut ending = "";
        for (index, prompt) in prompts.iter().enumerate() {
            let text = if prompts.len() > 1 {
                text_of_choice(&whole.parts, index)
            } else {
                whole.text.clone()
            };
            let expected = expected_text(api, &request_body(api, prompt, tokens, false), tokens);
            ending = judge(
                api,
                Generated {
                    text,
                    ending: whole.ending.clone(),
                    parts: Vec::new(),
                },
                &expected,
            );
        }
        Ok(ending.to_owned())
    }
}

fn text_of_choice(parts: &[Value], index: usize) -> String {
    let in_list = parts.first().and_then(|answers| answers.get(index));
    let in_event = || parts.iter().rfind(|part| part["index"] == index);
    if let Some(native) = in_list.or_else(in_event) {
        return native["text"].as_str().unwrap_or_default().to_owned();
    }
    let choices = parts
        .iter()
        .filter_map(|part| part["choices"].as_array())
        .flatten();
    choices
        .filter(|choice| choice["index"] == index)
        .filter_map(|choice| {
            ["/text", "/delta/content", "/message/content"]
                .iter()
                .find_map(|place| choice.pointer(place)?.as_str())
        })
        .collect()
}
