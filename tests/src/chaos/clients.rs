//! The chaos test's clients, which check every answer.

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
    time::Duration,
};

use fastrand::Rng;
use tokio::time::{sleep, timeout};

use super::Tally;
use crate::{
    harness::{Client, Ending, Generated, expected_text, request_body},
    sim::{Api, Mode},
};

/// The longest deadline, a connection attempt and a wide margin. Past it, a request has hung.
pub(super) const HUNG_AFTER: Duration = Duration::from_secs(20);

/// What the clients and the operator know of the run.
pub(super) struct Progress {
    pub left: Cell<u64>,
    pub tally: RefCell<Tally>,
    /// The clients go on past their number of requests while this is set.
    pub must_go_on: Cell<bool>,
    /// Without eBPF, a takeover may reset a connection that is just being made.
    pub is_taking_over: Cell<bool>,
}

impl Progress {
    pub fn is_over(&self) -> bool {
        self.left.get() == 0 && !self.must_go_on.get()
    }

    pub fn count(&self, what: &str) {
        *self.tally.borrow_mut().entry(what.to_owned()).or_default() += 1;
    }
}

pub(super) async fn client(address: SocketAddr, mode: Mode, mut rng: Rng, progress: &Progress) {
    let mut connection = None;
    while !progress.is_over() {
        progress.left.update(|left| left.saturating_sub(1));
        // Aborts are spread over every stage, from before the head to the last token.
        let abort = (rng.u8(..10) == 0).then(|| Duration::from_micros(1 << rng.u32(6..18)));
        let ending = match timeout(
            abort.unwrap_or(HUNG_AFTER),
            request(address, mode, &mut connection, &mut rng, progress),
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
        progress.count(&ending);
    }
}

/// The connection is put back only after a whole answer, so dropping this future closes it.
async fn request(
    address: SocketAddr,
    mode: Mode,
    connection: &mut Option<Client>,
    rng: &mut Rng,
    progress: &Progress,
) -> String {
    let (api, tokens) = (Api::of(mode)[rng.usize(..Api::ALL.len())], rng.u64(1..12));
    let prompt: String = (0..rng.usize(1..400)).map(|_| rng.alphanumeric()).collect();
    let body = request_body(api, &prompt, tokens, rng.bool());
    // A long body is read in another way.
    let padding = " ".repeat(if rng.u8(..20) == 0 { 40 << 10 } else { 0 });
    let send = async {
        let mut client = match connection.take() {
            Some(client) => client,
            None => Client::connect(address).await?,
        };
        let reply = client
            .send(
                &format!("POST {}", api.path()),
                &[],
                format!("{body}{padding}"),
            )
            .await?;
        std::io::Result::Ok((client, reply))
    };
    let (client, reply) = match send.await {
        Err(_) if progress.is_taking_over.get() => return "reset in a takeover".to_owned(),
        sent => sent.expect("the proxy answers"),
    };
    let is_kept_open = reply.header("connection") != Some("close");
    let ending = match reply.status {
        200 => judge(
            api,
            reply.generated().await,
            &expected_text(api, &body, tokens),
        )
        .to_owned(),
        status @ (400 | 502 | 503 | 504) => {
            let message = reply.error(status).await;
            assert!(!message.contains("127.0.0.1"), "{message}");
            assert!(
                status != 400 || message.ends_with("a simulated fault"),
                "{message}"
            );
            format!("status {status}")
        }
        status => panic!("status {status}: {}", reply.text().await),
    };
    *connection = is_kept_open.then_some(client);
    ending
}

pub(super) fn judge(api: Api, generated: Generated, expected: &str) -> &'static str {
    match generated.ending {
        Ending::Finished => {
            assert_eq!(generated.text, expected);
            "right answer"
        }
        Ending::Error(_) => {
            assert!(expected.starts_with(&generated.text), "{generated:?}");
            match api {
                Api::Completions | Api::Chat => "error event in a completion or a chat",
                _ => "error event in another API",
            }
        }
        Ending::Unmarked => panic!("a stream stopped without a word: {generated:?}"),
    }
}
