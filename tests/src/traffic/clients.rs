//! Plays traffic against anything that can serve a turn, and sums up how that went.

use std::{
    cell::{Cell, RefCell},
    fmt,
    rc::Rc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, timeout};

use super::Prompt;
use crate::bench::percentile;

#[derive(Clone)]
pub struct Turn {
    /// From the last answer's end, or from the start for a session's first turn.
    pub pause: Duration,
    pub prompt: Prompt,
    pub output: u64,
    /// Its first token is on time within the time that an idle worker takes over this many tokens.
    pub allowed_tokens: u64,
    pub tenant: Option<&'static str>,
}

#[derive(Clone)]
pub struct Traffic {
    pub sessions: Rc<[Vec<Turn>]>,
    /// This many clients each play one session after another. With `None`, every session is played once.
    pub clients: Option<usize>,
    pub length: Duration,
    /// What is answered before this is left out.
    pub warm_up: Duration,
}

pub struct Served {
    pub wait: Duration,
    pub is_on_time: bool,
    pub tenant: Option<&'static str>,
    pub output: u64,
}

/// Times are the traffic's own, whatever the speed that it was played at.
#[derive(Default)]
pub struct Outcome {
    pub served: Vec<Served>,
    pub failed: u64,
    /// Of any request, even one that still waited at the end.
    pub longest_wait: Duration,
    pub measured: Duration,
    /// Prompt tokens after the warm-up, as the workers counted them: cached and computed.
    pub tokens: [u64; 2],
}

struct Run<'a> {
    traffic: &'a Traffic,
    speed: f64,
    token_time: Duration,
    began: Instant,
    outcome: RefCell<Outcome>,
}

/// A request that waits for its first token. It notes that wait however it ends.
struct Waiting<'a>(&'a Run<'a>, Instant, Option<Instant>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Self(run, sent, answered) = *self;
        let longest = &mut run.outcome.borrow_mut().longest_wait;
        *longest = (answered.unwrap_or_else(Instant::now) - sent)
            .mul_f64(run.speed)
            .max(*longest);
    }
}

impl Run<'_> {
    async fn play(&self, number: usize, serve: &impl AsyncFn(&Turn, &dyn Fn()) -> bool) {
        let sessions = &self.traffic.sessions;
        for turn in &sessions[number % sessions.len()] {
            sleep(turn.pause.div_f64(self.speed)).await;
            let mut turn = turn.clone();
            // A session that is played again is another user's.
            turn.prompt.session += (number / sessions.len() * sessions.len()) as u64;
            let waiting = RefCell::new(Waiting(self, Instant::now(), None));
            let first_token = || {
                let Waiting(_, sent, answered) = &mut *waiting.borrow_mut();
                self.note(
                    &turn,
                    (*answered.insert(Instant::now()) - *sent).mul_f64(self.speed),
                );
            };
            let has_failed = !serve(&turn, &first_token).await;
            self.outcome.borrow_mut().failed += u64::from(has_failed);
        }
    }

    fn note(&self, turn: &Turn, wait: Duration) {
        if self.began.elapsed().mul_f64(self.speed) >= self.traffic.warm_up {
            self.outcome.borrow_mut().served.push(Served {
                wait,
                is_on_time: wait <= self.token_time * turn.allowed_tokens as u32,
                tenant: turn.tenant,
                output: turn.output,
            });
        }
    }
}

impl Traffic {
    /// `serve` calls its second argument at the first token, and returns at the end whether all went well.
    /// `count` gives the workers' cached and computed tokens so far.
    pub async fn play(
        &self,
        (speed, token_time): (f64, Duration),
        serve: impl AsyncFn(&Turn, &dyn Fn()) -> bool,
        count: impl Fn() -> [u64; 2],
    ) -> Outcome {
        let run = Run {
            traffic: self,
            speed,
            token_time,
            began: Instant::now(),
            outcome: RefCell::default(),
        };
        let clients = self.clients.unwrap_or(self.sessions.len());
        let next = Cell::new(clients);
        let client = async |first| {
            run.play(first, &serve).await;
            while self.clients.is_some() {
                run.play(next.replace(next.get() + 1), &serve).await;
            }
        };
        // Clients would go on for ever. Sessions that are played once are all waited for.
        let length = self
            .clients
            .map_or(Duration::MAX, |_| self.length.div_f64(speed));
        let all: FuturesUnordered<_> = (0..clients).map(client).collect();
        let warm = async {
            sleep(self.warm_up.div_f64(speed)).await;
            count()
        };
        let (_, before) = tokio::join!(timeout(length, all.count()), warm);
        Outcome {
            measured: self.length - self.warm_up,
            tokens: [0, 1].map(|kind| count()[kind] - before[kind]),
            ..run.outcome.take()
        }
    }
}

impl Outcome {
    pub const HEADINGS: &str = "Turns a second | On time, % | Hits, % | Mean first token, s | p50 | p99 | Longest wait | Failed |";

    pub fn turns_per_second(&self) -> f64 {
        self.served.len() as f64 / self.measured.as_secs_f64()
    }

    pub fn share_on_time(&self) -> f64 {
        self.served.iter().filter(|one| one.is_on_time).count() as f64 / self.served.len() as f64
    }

    pub fn hit_rate(&self) -> f64 {
        let [cached, computed] = self.tokens.map(|tokens| tokens as f64);
        cached / (cached + computed)
    }

    fn waits(&self) -> Vec<f64> {
        self.served
            .iter()
            .map(|one| one.wait.as_secs_f64())
            .collect()
    }

    pub fn mean_wait(&self) -> f64 {
        self.waits().iter().sum::<f64>() / self.served.len() as f64
    }

    pub fn wait_at(&self, share: f64) -> f64 {
        if self.served.is_empty() {
            f64::NAN
        } else {
            percentile(&self.waits(), share)
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.2} | {:.1} | {:.1} | {:.3} | {:.2} | {:.1} | {:.0} | {} |",
            self.turns_per_second(),
            100.0 * self.share_on_time(),
            100.0 * self.hit_rate(),
            self.mean_wait(),
            self.wait_at(0.5),
            self.wait_at(0.99),
            self.longest_wait.as_secs_f64(),
            self.failed,
        )
    }
}
