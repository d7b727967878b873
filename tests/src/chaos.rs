//! Seeded chaos: random faults, kills and client aborts, with every answer checked.
//!
//! The seed fixes each client's requests and each worker's faults. How they interleave is up to
//! the scheduler.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::SocketAddr,
    process::Command,
    time::Duration,
};

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::{
    harness::{
        Client, Cluster, Ending, Generated, Layout, eventually, expected_text, request_body,
    },
    sim::{Api, Mode, Sim},
};

const CLIENTS: u64 = 96;
/// One worker is killed each time this many requests have ended.
const REQUESTS_PER_KILL: u64 = 1000;

const PROXY_FLAGS: &str = "--ebpf off --shards 2 --log-level error --kv-hold-secs 4 --request-timeout-secs 2 \
                           --first-token-timeout-secs 2 --stream-idle-timeout-secs 1";
/// The longest deadline, a connection attempt and a wide margin. Past it, a request has hung.
const HUNG_AFTER: Duration = Duration::from_secs(20);

const WORKER_FLAGS: &str = "--defer-timeout-ms 4000 --intake-ms 1 --prefill-ms 2 --queue-ms 1 --step-ms 2 --blocks 4096 \
    --fault reset=0.005 --fault reset-and-run=0.005 --fault 4xx=0.005 --fault 5xx=0.005 --fault busy=0.005 \
    --fault stall-before-headers=0.002 --fault stall-after-headers=0.002 --fault stall-mid-stream=0.002 \
    --fault cut-mid-event=0.005 --fault end-early=0.005 --fault error-before-output=0.005 \
    --fault error-mid-stream=0.005 --fault no-params=0.005 --fault restart=0.0001";

/// How many requests ended in each way.
pub type Tally = BTreeMap<String, u64>;

/// Panics at the first wrong answer or hang, or if anything is left behind.
pub async fn run(proxy: Command, mode: Mode, requests: u64, seed: u64) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let mut flags = |sizes| format!("{WORKER_FLAGS} {sizes} --seed {}", rng.u64(..));
    // Only workers that register can differ in DP size within a role.
    let sizes = match mode.is_moriio() {
        true => [["", "--dp 2", "--tp 2"], ["", "--dp 3", "--tp 2"]],
        false => [
            ["--dp 2", "--dp 2", "--dp 2 --tp 2"],
            ["--dp 3", "--dp 3", "--dp 3 --tp 2"],
        ],
    };
    let [prefill, decode] = sizes.map(|sizes| sizes.map(&mut flags));
    let layout = Layout::new(
        mode,
        &prefill.each_ref().map(String::as_str),
        &decode.each_ref().map(String::as_str),
    );
    let mut cluster = Cluster::launch(proxy, layout.without_records(), PROXY_FLAGS)
        .await
        .ready()
        .await;
    let descriptors = fewest_descriptors(&cluster).await;

    let (address, left, tally) = (
        cluster.proxy.ports.clients,
        Cell::new(requests),
        RefCell::new(Tally::new()),
    );
    let clients = join_all((0..CLIENTS).map(|_| client(address, rng.fork(), &left, &tally)));
    let workers = cluster
        .prefill
        .iter_mut()
        .chain(&mut cluster.decode)
        .collect();
    tokio::join!(clients, kill_workers(workers, rng, &left));

    cluster.workers().for_each(Sim::heal);
    cluster.until_all_serve().await;
    cluster.until_settled().await;
    let process = &cluster.proxy.process;
    eventually("descriptors are back to where they began", async || {
        process.descriptors() <= descriptors
    })
    .await;
    for api in Api::ALL {
        cluster.assert_serves(api, true).await;
    }
    tally.into_inner()
}

/// Once every worker's model is known, each has one probe connection and nothing else.
async fn fewest_descriptors(cluster: &Cluster) -> usize {
    eventually("the workers are known", async || {
        !cluster
            .proxy
            .get("/workers")
            .await
            .text()
            .await
            .contains("unknown")
    })
    .await;
    let mut fewest = usize::MAX;
    let probed = |sim: &Sim| sim.observed().health_checks.get() >= 2;
    eventually("the proxy is at rest", async || {
        fewest = fewest.min(cluster.proxy.process.descriptors());
        cluster.workers().all(probed)
    })
    .await;
    fewest
}

async fn kill_workers(mut workers: Vec<&mut Sim>, mut rng: Rng, left: &Cell<u64>) {
    let mut next = left.get();
    while left.get() > 0 {
        sleep(Duration::from_millis(20)).await;
        if left.get() + REQUESTS_PER_KILL <= next {
            next = left.get();
            let victim = rng.usize(..workers.len());
            workers[victim].kill();
            sleep(Duration::from_millis(rng.u64(..1500))).await;
            workers[victim].restart().expect("its ports are still free");
        }
    }
}

async fn client(address: SocketAddr, mut rng: Rng, left: &Cell<u64>, tally: &RefCell<Tally>) {
    let mut connection = None;
    while left.get() > 0 {
        left.set(left.get() - 1);
        // Aborts are spread over every stage, from before the head to the last token.
        let abort = (rng.u8(..10) == 0).then(|| Duration::from_micros(1 << rng.u32(6..18)));
        let ending = match timeout(
            abort.unwrap_or(HUNG_AFTER),
            request(address, &mut connection, &mut rng),
        )
        .await
        {
            Ok(ending) => ending,
            Err(_) if abort.is_some() => "aborted by the client".to_owned(),
            Err(_) => panic!("a request hung"),
        };
        if ending == "status 503" {
            // As `Retry-After` asks, though not for as long. It keeps an outage from using up the run.
            sleep(Duration::from_millis(200)).await;
        }
        *tally.borrow_mut().entry(ending).or_default() += 1;
    }
}

/// The connection is put back only after a whole exchange, so dropping this future closes it.
async fn request(address: SocketAddr, connection: &mut Option<Client>, rng: &mut Rng) -> String {
    let (api, tokens) = (Api::ALL[rng.usize(..Api::ALL.len())], rng.u64(1..12));
    let prompt: String = (0..rng.usize(1..400)).map(|_| rng.alphanumeric()).collect();
    let body = request_body(api, &prompt, tokens, rng.bool());
    let mut client = match connection.take() {
        Some(client) => client,
        None => Client::connect(address).await.expect("the proxy accepts"),
    };
    let reply = client
        .send(&format!("POST {}", api.path()), &[], body.to_string())
        .await
        .expect("the proxy answers");
    let ending = match reply.status {
        200 => judge(reply.generated().await, &expected_text(api, &body, tokens)).to_owned(),
        status @ (400 | 502 | 503 | 504) => {
            let message = reply.error(status).await;
            assert!(!message.contains("127.0.0.1"), "{message}");
            assert!(status != 400 || message == "a simulated fault", "{message}");
            format!("status {status}")
        }
        status => panic!("status {status}: {}", reply.text().await),
    };
    *connection = Some(client);
    ending
}

fn judge(generated: Generated, expected: &str) -> &'static str {
    match generated.ending {
        Ending::Finished => {
            assert_eq!(generated.text, expected);
            "right answer"
        }
        Ending::Error(_) => {
            assert!(expected.starts_with(&generated.text), "{generated:?}");
            "error event"
        }
        Ending::Unmarked => panic!("a stream stopped without a word: {generated:?}"),
    }
}
