//! Runs the two legs of one attempt, up to decode's first output. All connectors share this flow.
//!
//! A [`Transfer`] records how far each leg has come. If the attempt fails or its client leaves,
//! `cleanup.rs` reads from that which worker may still hold KV blocks.

use std::{future::pending, rc::Rc, sync::atomic::Ordering::Relaxed};

use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    blocks::leaves_prefill_untold,
    hold::UnconfirmedRead,
    leg_state::{Decode, Prefill, PrefillEnd},
    notify,
    prefill_leg::{Expected, PrefillLeg},
};
use crate::{
    body::{Api, Changes, Output},
    connector::{AttemptId, Delivery, Order, Pair, WorkerMark},
    error::{Blame, Deadline, Fault, LegError},
    fleet::{
        Reservation, Slot,
        health::{restarts, trial_results},
    },
    generation::{Answer, LegSender, TimeLimit, failure::LegFailure},
    observe::Awaiting,
    request::{Input, ShardContext},
    routing::{
        Reason,
        estimates::PromptSize,
        planner::{PlannedLeg, TransferPlan, decode_cost},
    },
    stream::{Correction, HiddenAddresses, PromptCounts},
    upstream::{Connection, EarlyConnection, Reuse},
};

pub(crate) struct Transfer {
    pub context: Rc<ShardContext>,
    pub pair: Pair,
    pub delivery: Delivery,
    pub order: Order,
    pub began: Instant,
    /// The request's deadline for its first output.
    pub limit: TimeLimit,
    pub prefill: Prefill,
    pub decode: Decode,
    /// We gave up on decode while it was still waiting. It was not the client that left.
    pub timed_out: bool,
    /// Prefill's counts, for the answer's `usage`. It is set when the prefill leg is sent.
    correction: Option<Correction>,
    /// Set when a READ that must begin within the hold is sent.
    pub(super) read: Option<UnconfirmedRead>,
    /// The cache hits that prefill was expected to have when it was chosen.
    predicted_hits: u64,
    /// The prompt as it was estimated then.
    size: PromptSize,
    /// See [`TransferPlan::warms_decode`].
    warms_decode: bool,
    passes_ids: bool,
    /// Its first leg only hands over what a slot has, so it says nothing about prefill's speed.
    is_fetch: bool,
    /// Prefill's answer is kept, because its token may go to the client.
    pub keeps_answer: bool,
    /// Goes into the id of a response, on both legs.
    mark: WorkerMark,
}

/// Decode's answer, or either worker's refusal. `None` means that prefill kept nothing to transfer.
pub(crate) type Attempt = Result<Option<Answer>, LegFailure>;

impl Transfer {
    pub fn new(
        context: Rc<ShardContext>,
        plan: &TransferPlan,
        id: AttemptId,
        limit: TimeLimit,
    ) -> Self {
        let [prefill, decode] = [&plan.prefill, &plan.decode].map(|leg| leg.placement.slot.clone());
        Self {
            context,
            delivery: plan.delivery,
            order: plan.order,
            began: Instant::now(),
            limit,
            prefill: Prefill::Unsent,
            decode: Decode::Unsent,
            timed_out: false,
            correction: None,
            read: None,
            predicted_hits: plan.prefill.placement.predicted_hits,
            size: PromptSize {
                tokens: plan.decode.cost.context,
                cached: plan.prefill.placement.cached,
            },
            warms_decode: plan.warms_decode,
            passes_ids: plan.passes_ids,
            keeps_answer: false,
            is_fetch: plan.prefill.placement.reason == Reason::Source,
            mark: WorkerMark::of(decode.worker()),
            pair: Pair {
                prefill,
                decode,
                id,
                release_ports: None,
            },
        }
    }

    /// Runs both legs, within the request's deadline. If they are serial, `between_legs` is called once prefill holds the blocks,
    /// and may give another decode slot.
    pub async fn run(
        &mut self,
        sender: LegSender<'_>,
        loads: [Reservation; 2],
        reuse: Reuse,
        between_legs: &mut dyn FnMut(&mut Self) -> Option<PlannedLeg>,
    ) -> Attempt {
        let result = timeout_at(
            self.limit.at,
            self.run_legs(sender, loads, reuse, between_legs),
        )
        .await;
        result.unwrap_or_else(|_| Err(self.time_out()))
    }

    /// Sends [fetchable](Self::is_fetchable) blocks to another decode slot.
    pub async fn redirect_to(
        &mut self,
        sender: LegSender<'_>,
        decode: &PlannedLeg,
        warms_decode: bool,
        reuse: Reuse,
    ) -> Attempt {
        self.warms_decode = warms_decode;
        self.turn_to(decode);
        let (deadline, early) = (self.limit.at, EarlyConnection::Absent);
        let result = timeout_at(deadline, self.fetch(sender, early, decode.reserve(), reuse)).await;
        result.unwrap_or_else(|_| Err(self.time_out()))
    }

    /// Whether decode has filled up while prefill ran, and another could take its place.
    pub fn wants_other_decode(&self) -> bool {
        self.pair.decode.load.is_overfull()
            && !self.warms_decode
            && !self.is_fetch
            && self.is_fetchable()
    }

    /// Offers prefill's token to the client, if its answer was kept. Returns whether it was sent.
    pub fn offer_token(&mut self, input: &Input, decode: &Slot) -> bool {
        let (Some(early), Prefill::Holding { params, .. }) = (input.early.get(), &mut self.prefill)
        else {
            return false;
        };
        let is_sent = (params.answer.take())
            .is_some_and(|answer| early.offer(input, &answer, params, decode));
        if let Some(correction) = &mut self.correction {
            correction.added_tokens = is_sent.into();
        }
        is_sent
    }

    fn turn_to(&mut self, decode: &PlannedLeg) {
        self.pair.decode = decode.placement.slot.clone();
        self.mark = WorkerMark::of(self.pair.decode.worker());
    }

    async fn run_legs(
        &mut self,
        sender: LegSender<'_>,
        [prefill_load, mut decode_load]: [Reservation; 2],
        reuse: Reuse,
        between_legs: &mut dyn FnMut(&mut Self) -> Option<PlannedLeg>,
    ) -> Attempt {
        let context = self.context.clone();
        let (waiting, prefill) = (&context.metrics.waiting, self.pair.prefill.worker());
        let waiting = waiting.enter_leg(prefill.id.number(), Awaiting::FirstToken);
        // A decode leg whose prefill never runs would strand blocks, so prefill is connected first.
        let to_prefill = self.connect(&self.pair.prefill, reuse).await?;
        match self.order {
            Order::Serial => {
                let decode = &self.pair.decode;
                let mut early = match reuse {
                    Reuse::Allowed => self.context.upstream.connect_early(decode.worker()),
                    // On a retry this may be the last prefill allowed, so decode must be reachable.
                    Reuse::Never => EarlyConnection::opened(self.connect(decode, reuse).await?),
                };
                self.send_prefill(sender, to_prefill, prefill_load);
                let answer = tokio::select! {
                    biased;
                    answer = self.prefill.end() => answer,
                    never = early.advance() => match never {},
                };
                if let Some(ended) = self.check_prefill(answer) {
                    return ended;
                }
                drop(waiting);
                if let Some(other) = between_legs(self) {
                    (early, decode_load) = (EarlyConnection::Absent, other.reserve());
                    self.turn_to(&other);
                }
                self.fetch(sender, early, decode_load, reuse).await
            }
            Order::Concurrent => {
                let to_decode = self.connect(&self.pair.decode, reuse).await?;
                self.send_prefill(sender, to_prefill, prefill_load);
                self.send_decode(sender, to_decode, decode_load, Output::AsAsked);
                let wait = context.config.deadlines.prefill;
                let too_late = OptionFuture::from(wait.map(|wait| Box::pin(sleep(wait))));
                let answer = tokio::select! {
                    biased;
                    answer = self.prefill.end() => answer,
                    answer = self.decode.end() => return self.check_decode(answer, sender.input.api()),
                    Some(()) = too_late => Err(Fault::Late(Deadline::Prefill).into()),
                };
                if let Some(ended) = self.check_prefill(answer) {
                    return ended;
                }
                drop(waiting);
                self.wait_for_decode(sender).await
            }
        }
    }

    /// Sends the decode leg once prefill holds the blocks.
    async fn fetch(
        &mut self,
        sender: LegSender<'_>,
        early: EarlyConnection,
        load: Reservation,
        reuse: Reuse,
    ) -> Attempt {
        let decode = &self.pair.decode;
        let to_decode = match early.finish().await {
            Some(result) => result.map_err(|error| LegFailure::new(decode.worker(), error))?,
            None => self.connect(decode, reuse).await?,
        };
        if self.is_too_late_to_read() {
            let fault = Fault::Late(Deadline::KvHoldUnconfirmed);
            return Err(LegFailure::new(decode.worker(), fault));
        }
        if !self.warms_decode {
            self.send_decode(sender, to_decode, load, Output::AsAsked);
            return self.wait_for_decode(sender).await;
        }
        self.send_decode(sender, to_decode, load, Output::OneToken);
        match self.wait_for_decode(sender).await? {
            Some(token) if token.status().is_success() => drop(token),
            refusal => return Ok(refusal),
        }
        let Pair { decode, id, .. } = &self.pair;
        let request = sender.send_single(
            decode,
            decode.reserve(decode_cost(self.size.tokens)),
            true,
            *id,
            reuse,
            self.limit,
        );
        Box::pin(request).await.map(Some)
    }

    async fn connect(&self, slot: &Slot, reuse: Reuse) -> Result<Connection, LegFailure> {
        let connection = self.context.upstream.connect(slot.worker(), reuse).await;
        connection.map_err(|error| LegFailure::new(slot.worker(), error))
    }

    /// Asks prefill for one token, which makes it compute the prompt's KV and keep it.
    pub fn send_prefill(&mut self, sender: LegSender<'_>, to: Connection, load: Reservation) {
        let (pair, connector) = (self.pair.clone(), self.connector());
        let (id, params) = (connector.request_id(&pair), connector.prefill_params(&pair));
        let returns_ids = self.passes_ids;
        let changes = Changes {
            returns_ids,
            ..self.changes(sender, &pair.prefill, Some(&params))
        };
        let input = sender.input;
        let body = input.leg_body(
            &pair.prefill,
            Output::Prefill,
            self.id_for_body(&id),
            self.mark,
            changes,
        );
        let (report_counts, correction) = Correction::channel();
        self.correction = Some(correction);
        let leg = PrefillLeg {
            connector,
            api: input.api().unwrap_or(Api::Completions),
            returns_ids,
            keeps_answer: self.keeps_answer,
            expected: (!self.is_fetch)
                .then(|| Expected::of(&load, &pair.prefill, self.size, self.predicted_hits)),
            report_counts,
            reading: sender.reading(load, None, HiddenAddresses::in_id(&id)),
            pair,
        };
        let response = sender.send(to, &leg.pair.prefill, true, id, body);
        self.prefill = Prefill::Running(Box::pin(leg.read(response)));
    }

    /// A client gets this id back in Responses, and may ask for the stored response by it.
    fn id_for_body<'a>(&self, id: &'a str) -> &'a str {
        let takes_plain_id = |slot: &Slot| {
            slot.view.capabilities.takes_plain_ids && slot.worker().spec.moriio.is_some()
        };
        if takes_plain_id(&self.pair.prefill) && takes_plain_id(&self.pair.decode) {
            AttemptId::split(id).1
        } else {
            id
        }
    }

    /// What the leg to this slot needs in its body, given the releases of both workers.
    fn changes<'a>(
        &self,
        sender: LegSender<'_>,
        to: &Slot,
        params: Option<&'a str>,
    ) -> Changes<'a> {
        let both = [&self.pair.prefill, &self.pair.decode].map(|slot| slot.view.capabilities);
        Changes {
            params,
            nests_params: !to.view.capabilities.generate_takes_params,
            refuses_truncation: both.iter().any(|worker| !worker.truncates_legs_alike),
            ..sender.changes_for(to)
        }
    }

    /// Returns how the attempt ends, or `None` if prefill holds the blocks and decode can go on.
    fn check_prefill(&mut self, end: Result<PrefillEnd, LegError>) -> Option<Attempt> {
        self.note_release_ports();
        let failed = |error| Some(Err(LegFailure::new(self.pair.prefill.worker(), error)));
        match end {
            Ok(PrefillEnd::Holding) => match (self.confirm_engine(), self.order) {
                _ if self.would_end_decode() => Some(Ok(None)),
                // The decode leg that is already out names an engine that no longer exists.
                (false, Order::Concurrent) => failed(Fault::Restarted.into()),
                _ => None,
            },
            Ok(PrefillEnd::KeptNothing) => Some(Ok(None)),
            Ok(PrefillEnd::Refused(answer)) => Some(Ok(Some(*answer))),
            Err(error) => failed(error),
        }
    }

    /// Whether prefill's answer came from the engine that we knew. If not, the fleet learns the new one.
    fn confirm_engine(&self) -> bool {
        let (prefill, connector) = (&self.pair.prefill, self.connector());
        let params = self.prefill.params();
        let engine = params.and_then(|params| connector.engine_in(&self.pair, params));
        if self.delivery == Delivery::Mooncake || engine.as_deref() == prefill.engine() {
            return true;
        }
        self.context.fleet.learn(prefill.worker(), |info| {
            let ranks = prefill.worker().spec.dp_size;
            info.engines.resize(ranks.into(), None);
            info.engines[usize::from(prefill.rank)] = engine.map(Into::into);
        });
        false
    }

    pub fn send_decode(
        &mut self,
        sender: LegSender<'_>,
        to: Connection,
        load: Reservation,
        output: Output,
    ) {
        let (context, pair, input) = (self.context.clone(), &self.pair, sender.input);
        restarts::note_transfer(&context.fleet, pair.prefill.worker());
        restarts::note_transfer(&context.fleet, pair.decode.worker());
        let connector = self.connector();
        let id = connector.request_id(pair);
        let answered = self.prefill.params();
        let params = connector.decode_params(pair, answered);
        let prompt_ids = answered.and_then(|params| params.prompt_ids.as_ref());
        let changes = Changes {
            // A retry may have turned to an older worker.
            prompt_ids: prompt_ids.filter(|_| pair.decode.view.capabilities.takes_prompt_ids),
            ..self.changes(sender, &pair.decode, params.as_deref())
        };
        let body = input.leg_body(
            &pair.decode,
            output,
            self.id_for_body(&id),
            self.mark,
            changes,
        );
        let reading = sender.reading(load, input.event_format(), HiddenAddresses::in_id(&id));
        let response = sender.send(to, &pair.decode, true, id, body);
        let streams = input.streams && output == Output::AsAsked;
        // Such a stream shows at once that the engine has begun, so silence means that decode is stuck.
        let silence = if streams && input.api() != Some(Api::Responses) {
            Deadline::KvHold
        } else {
            Deadline::KvHoldUnconfirmed
        };
        self.read = self.timed_hold().map(UnconfirmedRead::new);
        let read = self.read.clone();
        let leg = async move {
            let open = async { reading.open(response.await?).await };
            let mut answer = match read {
                Some(read) => read.confirm(open, silence).await?,
                None => open.await?,
            };
            answer.body_mut().wait_for_output().await?;
            Ok(answer)
        };
        self.decode = Decode::Running {
            leg: Box::pin(leg),
            sent: Instant::now(),
        };
    }

    /// Call this when the attempt has an answer. Returns what is needed to correct that.
    pub fn finish(&mut self, api: Option<Api>) -> Option<Correction> {
        let (context, decode) = (&self.context, self.pair.decode.worker());
        if matches!(self.decode, Decode::Loaded) {
            trial_results::note_good_transfer(&context.fleet, self.pair.prefill.worker());
            trial_results::note_good_transfer(&context.fleet, decode);
            self.note_pull();
        }
        // Such a decode has prefill's counts already, and only a completion that is resumed needs them from us.
        if self.delivery == Delivery::Rendezvous && api != Some(Api::Completions) {
            return None;
        }
        Some(self.correction.take()?.checking(context, decode))
    }

    fn note_pull(&self) {
        let slots = [&self.pair.prefill, &self.pair.decode];
        let is_unknown =
            |slot: &&Slot| slot.view.fetches && !slot.worker().uses_pulls.load(Relaxed);
        let is_pull =
            || (self.prefill.params()).is_some_and(|params| params.is_pull_from(slots[0]));
        for slot in slots
            .into_iter()
            .filter(|slot| is_unknown(slot) && is_pull())
        {
            slot.worker().uses_pulls.store(true, Relaxed);
        }
    }

    async fn wait_for_decode(&mut self, sender: LegSender<'_>) -> Attempt {
        let (context, pair, began) = (&self.context.clone(), &self.pair, self.began);
        let (waiting, decode) = (&context.metrics.waiting, pair.decode.worker());
        let _waiting = waiting.enter_leg(decode.id.number(), sender.input.awaiting());
        let is_write = self.delivery == Delivery::MoriioWrite;
        let fail_decode_if_prefill_dies = async {
            if is_write {
                notify::fail_write_if_prefill_dies(context, pair, began).await;
            }
            pending().await
        };
        let answer = tokio::select! {
            biased;
            answer = self.decode.end() => answer,
            never = fail_decode_if_prefill_dies => never,
        };
        // The next attempt must not find what a late READ has left in decode's cache.
        if answer.is_err() && self.is_too_late_to_read() {
            Box::pin(self.settle_read()).await;
        }
        self.check_decode(answer, sender.input.api())
    }

    fn check_decode(&mut self, answer: Result<Answer, LegError>, api: Option<Api>) -> Attempt {
        // Mooncake would keep the blocks for eight minutes, so the clean-up must fetch them.
        if self.delivery == Delivery::Mooncake
            && matches!(self.decode, Decode::Refused)
            && (answer.as_ref()).is_ok_and(|refusal| leaves_prefill_untold(api, refusal))
        {
            self.decode = Decode::Unsent;
        }
        answer.map(Some).map_err(|error| self.decode_failure(error))
    }

    fn decode_failure(&self, error: LegError) -> LegFailure {
        let could_be_prefills = self.has_sent_decode() && error.fault.may_be_transfers();
        let mut failure = LegFailure::new(self.pair.decode.worker(), error);
        failure.partner = could_be_prefills.then(|| self.pair.prefill.worker().clone());
        failure
    }

    /// They are 0 until prefill has answered.
    pub fn prompt_counts(&mut self) -> PromptCounts {
        let correction = self.correction.as_mut();
        correction.map(Correction::known).unwrap_or_default()
    }

    /// Gives up at the request's deadline, and names the worker that was being waited for.
    fn time_out(&mut self) -> LegFailure {
        self.timed_out = true;
        let mut failure = match self.prefill {
            Prefill::Unsent | Prefill::Running(_) => {
                LegFailure::new(self.pair.prefill.worker(), self.limit.fault())
            }
            _ => self.decode_failure(self.limit.fault().into()),
        };
        // Earlier attempts may have used up the time while this one was still connecting. And in a
        // rendezvous, either worker may be waiting for the other.
        let is_joint = self.delivery == Delivery::Rendezvous && self.prefilled_at().is_none();
        if !self.has_sent_prefill() || is_joint {
            failure.blame = Blame::Nobody;
        }
        failure
    }
}
