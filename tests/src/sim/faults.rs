//! The named ways in which a simulated worker fails.

use std::collections::{HashMap, HashSet, VecDeque};

use clap::ValueEnum;
use hyper::HeaderMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Fault {
    /// Stop listening for HTTP
    Refuse,
    /// Stop listening and close idle connections, but keep open requests, as vLLM does on SIGTERM
    Terminate,
    /// Answer /health with 503
    Unhealthy,
    /// Take 5 s over /health
    SlowHealth,
    /// Answer no request and fail /health_generate, while /health passes
    Hung,
    /// Read nothing of a POST's body for 14 s, as an API server does whose event loop is blocked
    SlowToRead,
    /// Read and write nothing on any connection, while the engine goes on
    Stalled,
    /// Refuse requests for a fingerprint, as a gateway might
    NoProbes,
    /// Answer the probe of the chat template with 500
    NoTemplate,
    /// Turn requests away and report being asleep, while /health passes
    Asleep,
    /// Keep serving, but answer /is_sleeping with true, as during a pause that queues requests
    BrieflyPaused,
    /// Send no heartbeat
    NoHeartbeat,
    /// Accept connections to the notify ports, but never read from them
    DeafNotify,
    /// Answer /v1/models with 401, as to a proxy that has no key
    Unlisted,
    /// Send no KV events to subscribers, but number them and keep them for replay
    DropEvents,
    /// Close the connection, with the engine never seeing the request
    Reset,
    /// Close the connection while the engine carries on
    ResetAndRun,
    /// Answer 400, as a schema error does: the peer is not told
    #[value(name = "4xx")]
    BadRequest,
    /// Answer 400 after the engine has run, as when its output cannot be parsed
    #[value(name = "late-4xx")]
    LateBadRequest,
    /// Answer 500
    #[value(name = "5xx")]
    InternalError,
    /// Answer 500 with a message that quotes the request, as some Python exceptions do
    QuotingError,
    /// Answer 503
    Busy,
    /// Answer 503 from the engine, as a paused one does: a stream gets it as an error event
    Paused,
    /// Run the request, but have the fault `stalled` begin
    StallServer,
    /// Never answer
    StallBeforeHeaders,
    /// Send what comes before the engine's first output, then nothing
    StallAfterHeaders,
    /// Fall silent after two tokens
    StallMidStream,
    /// Close the connection half-way through the third token's event, or through a plain body
    CutMidEvent,
    /// End a stream in good order after two tokens, without its last events
    EndEarly,
    /// Send an error event before the first token
    ErrorBeforeOutput,
    /// Send an error event after two tokens
    ErrorMidStream,
    /// End the generation after two tokens with the reason "abort", as on /sleep
    Abort,
    /// As prefill, stop on the first token: keep no blocks and return no params
    NoParams,
    /// Answer with more than any limit allows
    Flood,
    /// Die of the request, and be back after half a second with a new handshake port
    Restart,
}

impl Fault {
    /// It is a state of the worker, rather than something that strikes one request.
    fn is_lasting(self) -> bool {
        matches!(
            self,
            Self::Refuse
                | Self::Terminate
                | Self::Unhealthy
                | Self::SlowHealth
                | Self::Hung
                | Self::Asleep
                | Self::BrieflyPaused
                | Self::SlowToRead
                | Self::Stalled
                | Self::NoProbes
                | Self::NoTemplate
                | Self::NoHeartbeat
                | Self::DeafNotify
                | Self::Unlisted
                | Self::DropEvents
        )
    }
}

pub(super) struct Faults {
    lasting: HashSet<Fault>,
    next: VecDeque<Fault>,
    shares: Vec<(Fault, f64)>,
    rng: fastrand::Rng,
    /// How many streams have come with each value of `x-sim-cuts`.
    cut_streams: HashMap<String, usize>,
}

impl Faults {
    pub fn new(faults: &[(Fault, f64)], seed: u64) -> Self {
        let mut new = Self {
            lasting: HashSet::new(),
            next: VecDeque::new(),
            shares: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
            cut_streams: HashMap::new(),
        };
        faults
            .iter()
            .for_each(|&(fault, share)| new.set(fault, share));
        new
    }

    pub fn set(&mut self, fault: Fault, share: f64) {
        match fault.is_lasting() {
            true => drop(self.lasting.insert(fault)),
            false => self.shares.push((fault, share)),
        }
    }

    pub fn once(&mut self, fault: Fault) {
        assert!(
            !fault.is_lasting(),
            "{fault:?} does not strike single requests"
        );
        self.next.push_back(fault);
    }

    pub fn end(&mut self, fault: Fault) {
        self.lasting.remove(&fault);
    }

    pub fn clear(&mut self) {
        self.lasting.clear();
        self.next.clear();
        self.shares.clear();
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.lasting.contains(&fault)
    }

    /// With the header `x-sim-cuts: 300 80`, the first such stream is cut after 300 bytes, the second
    /// after 80, and no other.
    pub fn next_cut(&mut self, headers: &HeaderMap) -> Option<usize> {
        let cuts = headers.get("x-sim-cuts")?.to_str().ok()?;
        let seen = self.cut_streams.entry(cuts.to_owned()).or_default();
        *seen += 1;
        cuts.split(' ').nth(*seen - 1)?.parse().ok()
    }

    /// The fault that strikes the next request.
    pub fn draw(&mut self) -> Option<Fault> {
        let by_chance = || {
            self.shares
                .iter()
                .find(|(_, share)| self.rng.f64() < *share)
        };
        self.next
            .pop_front()
            .or_else(|| { by_chance }().map(|&(fault, _)| fault))
    }
}
