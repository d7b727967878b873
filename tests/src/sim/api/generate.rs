//! Serves a request for generated text, with whatever fault strikes it.

use std::{cell::Cell, future::pending, io, rc::Rc};

use hyper::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::sglang;
use crate::sim::{
    Fault, Role,
    cache::Chain,
    consumer,
    engine::{Blocks, Engine, take},
    kv::rooms,
    kv_events::EventFields,
    model::Digest,
    output::{CacheCounts, Output},
    paced, peer, producer,
    reply::{self, Reply, Writer, hang_up},
    request::{self, Api, Rejection, Request},
    sequence::Sequence,
    tokenizer,
    transfer::Transfer,
};

/// Faults in mid-stream strike after this many tokens.
const TOKENS_BEFORE_FAULT: u64 = 2;
const FLOOD_BYTES: usize = 40 << 20;

/// A request that has passed the API server's checks.
struct Run {
    engine: Rc<Engine>,
    request: Request,
    rank: u16,
    transfer: Option<Transfer>,
    fault: Option<Fault>,
    /// The header `x-sim-label`, under which its work is noted.
    label: Option<String>,
    generated: Cell<u64>,
}

/// What a run has once its prompt is computed or loaded.
struct Loaded {
    kvs: Vec<Digest>,
    answer_params: Value,
    counts: CacheCounts,
    _blocks: Option<Blocks>,
    _sequence: Option<OwnedSemaphorePermit>,
}

pub(crate) async fn serve(
    engine: Rc<Engine>,
    api: Api,
    headers: &HeaderMap,
    body: Value,
) -> io::Result<Reply> {
    if engine.has(Fault::Hung) {
        return pending().await;
    }
    let fault = match engine.has(Fault::Asleep) {
        true => Some(Fault::Paused),
        false => engine.shared.faults.lock().unwrap().draw(),
    };
    let refuse = |status| Ok(reply::error(status, "a simulated fault"));
    match fault {
        Some(Fault::Reset) => return Err(hang_up()),
        Some(Fault::BadRequest) => {
            let message = "1 validation error:\n  a simulated fault";
            return Ok(reply::error(StatusCode::BAD_REQUEST, message));
        }
        Some(Fault::InternalError) => return refuse(StatusCode::INTERNAL_SERVER_ERROR),
        Some(Fault::QuotingError) => {
            let message = format!(
                "ValueError: cannot render {:.100}",
                body["prompt"].to_string()
            );
            return Ok(reply::error(StatusCode::INTERNAL_SERVER_ERROR, &message));
        }
        Some(Fault::Busy) => return refuse(StatusCode::SERVICE_UNAVAILABLE),
        Some(Fault::Paused) if body["stream"] != true => {
            return refuse(StatusCode::SERVICE_UNAVAILABLE);
        }
        Some(Fault::StallServer) => engine
            .shared
            .faults
            .lock()
            .unwrap()
            .set(Fault::Stalled, 1.0),
        Some(Fault::Restart) => {
            engine.crashed.notify_one();
            return pending().await;
        }
        _ => {}
    }
    let is_background = api == Api::Responses && body["background"] == true;
    let run = match Run::admit(engine, api, headers, body, fault).await {
        Ok(run) => run,
        Err(Rejection { status, message }) => return Ok(reply::error(status, &message)),
    };
    if peer::is_for_earlier_start(&run.engine.config, &run.request) {
        return Err(hang_up());
    }
    match fault {
        Some(Fault::StallBeforeHeaders) => pending().await,
        Some(Fault::ResetAndRun) => {
            tokio::task::spawn_local(run.answer());
            Err(hang_up())
        }
        _ if is_background => Ok(run.in_background()),
        _ if run.request.stream => {
            let cut = run.engine.shared.faults.lock().unwrap().next_cut(headers);
            let stream = reply::written("text/event-stream; charset=utf-8", |out| run.stream(out));
            Ok(reply::cut_after(stream, cut))
        }
        _ => Ok(run.answer().await),
    }
}

impl Run {
    async fn admit(
        engine: Rc<Engine>,
        api: Api,
        headers: &HeaderMap,
        body: Value,
        fault: Option<Fault>,
    ) -> Result<Self, Rejection> {
        if let Some(what) = request::smuggled(&body, true, api == Api::Responses) {
            engine.violation(format!("it was sent {what}"));
        }
        let mut request = Request::parse(api, headers, &body)?;
        request.apply(&engine.config, &body);
        if engine.config.is_sglang() {
            sglang::apply(&engine, &mut request, headers, &body)?;
        }
        // A header that is out of range is refused below.
        let rank = request
            .rank
            .and_then(|header| engine.config.rank_for_header(header))
            .unwrap_or_else(|| engine.config.ranks().start + engine.choose_rank());
        let unpairable = || Rejection {
            status: StatusCode::INTERNAL_SERVER_ERROR,
            message: "the leg cannot pair".into(),
        };
        let transfer = match request.params.take() {
            Some(params) => Some(
                Transfer::read(&engine, &request, rank, params)
                    .await
                    .ok_or_else(unpairable)?,
            ),
            None => None,
        };

        let is_decode = engine.config.role == Role::Decode;
        request.check(&engine, &body).inspect_err(|_| {
            match &transfer {
                // The connector never hears of this leg.
                Some(transfer) if api == Api::Generate || engine.config.is_sglang() => {
                    engine.seen_transfers.remove(&transfer.id)
                }
                Some(transfer) if !transfer.is_prefill => transfer.release(&engine),
                _ => {}
            }
        })?;
        if body["previous_response_id"]
            .as_str()
            .is_some_and(|id| !engine.stored_responses.contains(id))
        {
            return Err(Rejection {
                status: StatusCode::NOT_FOUND,
                message: "no such response".into(),
            });
        }
        if engine.config.is_sglang() && engine.config.role == Role::Prefill {
            request.max_tokens = 1;
        }
        let assumes_remote_kv =
            is_decode && engine.config.mode.is_moriio() && engine.config.is_before_0_35();
        engine.expect(
            transfer.is_some() || !assumes_remote_kv,
            "this release decodes garbage without params",
        );
        if api == Api::Responses && engine.config.role != Role::Prefill {
            engine.stored_responses.insert(&request.id);
        }
        if engine.config.cache_tokens > 0 {
            let (config, tokens) = (&engine.config, tokenizer::render(&body));
            request.chain = Some(Chain::with_tokens(&body, &tokens));
            request.event_fields = config
                .kv_events
                .then(|| EventFields::new(config, headers, &body, tokens));
        }
        engine.shared.observed.running.add(1);
        engine.ranks[usize::from(rank)]
            .running
            .update(|running| running + 1);
        Ok(Self {
            engine,
            request,
            rank,
            transfer,
            fault,
            label: (headers.get("x-sim-label"))
                .and_then(|label| Some(label.to_str().ok()?.to_owned())),
            generated: Cell::new(0),
        })
    }

    /// `None` is a failed load.
    async fn load(&self) -> Option<Loaded> {
        let (engine, request) = (&self.engine, &self.request);
        take(engine.config.intake_time).await;
        let mut loaded = Loaded {
            kvs: request.sequences.clone(),
            answer_params: Value::Null,
            counts: CacheCounts::default(),
            _blocks: None,
            _sequence: None,
        };
        match &self.transfer {
            Some(transfer) if engine.config.is_sglang() => {
                let (kv, cached, blocks) = rooms::meet(engine, request, transfer).await?;
                (loaded.kvs, loaded.counts.cached, loaded._blocks) =
                    (vec![kv], cached, Some(blocks));
            }
            Some(transfer) if !transfer.is_prefill => {
                let (kv, blocks) = consumer::load(engine, request, transfer).await?;
                engine.store_fetched(self.rank, request);
                (loaded.kvs, loaded._blocks) = (vec![kv], Some(blocks));
                let told = transfer.params["remote_prefill_cached_tokens"].as_u64();
                let told = told.filter(|_| !engine.config.is_before_0_35());
                loaded.counts.cached = told.unwrap_or(request.prompt_tokens);
                if engine.config.bidirectional {
                    loaded.answer_params =
                        json!({"remote_host": engine.config.host, "remote_block_ids": [[7]]});
                }
            }
            Some(transfer) if self.fault != Some(Fault::NoParams) => {
                if engine.config.shortens_prompts() {
                    loaded.kvs = vec![request.all_but_last];
                }
                let (params, cached) = producer::prefill(engine, request, transfer).await;
                (loaded.answer_params, loaded.counts) =
                    (params, CacheCounts::computed(request, cached));
                take(engine.config.answer_time).await;
            }
            _ => {
                loaded._blocks = Some(
                    engine
                        .allocate(self.rank, request.prompt_tokens + request.max_tokens)
                        .await,
                );
                let cached = engine.compute(self.rank, request).await;
                if request.chain.is_some() {
                    loaded.counts = CacheCounts::computed(request, cached);
                }
                for kv in &mut loaded.kvs {
                    if engine
                        .spoiled
                        .borrow()
                        .contains(&(self.rank, request.salt.clone(), *kv))
                    {
                        *kv = producer::REUSED;
                    }
                }
            }
        }
        if engine.config.role == Role::Decode {
            let sequences = engine.ranks[usize::from(self.rank)].sequences.clone();
            loaded._sequence = sequences.acquire_owned().await.ok();
        }
        Some(loaded)
    }

    fn count_tokens(&self, tokens: u64) {
        self.engine.shared.observed.tokens_generated.add(tokens);
        self.generated.update(|generated| generated + tokens);
    }

    /// Answers at once, and stores the response when the engine has finished it.
    fn in_background(self) -> Reply {
        let (engine, id) = (self.engine.clone(), self.request.id.clone());
        let queued = json!({"id": id, "status": "queued", "usage": null});
        engine
            .background
            .borrow_mut()
            .insert(id.clone(), queued.clone());
        tokio::task::spawn_local(async move {
            for _ in 0..self.request.max_tokens {
                engine.next_step().await;
            }
            let mut answer = self
                .output(CacheCounts::default())
                .whole(&self.request.sequences, Value::Null);
            answer["status"] = "completed".into();
            engine.background.borrow_mut().insert(id, answer);
        });
        reply::json(&queued)
    }

    fn output(&self, counts: CacheCounts) -> Output<'_> {
        Output::new(&self.request, &self.engine.config, counts)
    }

    async fn answer(self) -> Reply {
        const JSON: &str = "application/json";
        let failure = || reply::error(StatusCode::INTERNAL_SERVER_ERROR, "Internal server error");
        if self.fault == Some(Fault::ErrorBeforeOutput) {
            return failure();
        }
        let Some(loaded) = self.load().await else {
            return failure();
        };
        // As in vLLM, the metrics count each token at its step, although none is sent yet.
        let counted = &self.engine.shared.observed.tokens_generated;
        counted.add(self.request.max_tokens.min(1));
        for _ in 1..self.request.max_tokens {
            self.engine.next_step().await;
            counted.add(1);
        }
        self.generated
            .update(|generated| generated + self.request.max_tokens);
        if self.request.forces_tool && self.request.max_tokens == 1 {
            return reply::error(StatusCode::BAD_REQUEST, "the tool's input is not JSON");
        }
        let mut answer = self
            .output(loaded.counts)
            .whole(&loaded.kvs, loaded.answer_params);
        match self.fault {
            Some(Fault::ErrorMidStream) => failure(),
            Some(Fault::LateBadRequest) => {
                reply::error(StatusCode::BAD_REQUEST, "a simulated fault")
            }
            Some(Fault::StallAfterHeaders | Fault::StallMidStream) => {
                reply::written(JSON, |_| pending())
            }
            Some(Fault::CutMidEvent) => reply::written(JSON, async move |out| {
                out.write(first_half(answer.to_string())).await;
                out.cut().await
            }),
            Some(Fault::Abort) => {
                answer["choices"][0]["finish_reason"] = "abort".into();
                reply::json(&answer)
            }
            Some(Fault::Flood) => {
                answer["padding"] = "x".repeat(FLOOD_BYTES).into();
                reply::json(&answer)
            }
            _ => reply::json(&answer),
        }
    }

    /// The API server's keep-alive comments do not depend on the engine.
    async fn stall(&self, out: &Writer) -> io::Result<()> {
        let Some(period) = self.engine.config.keep_alive else {
            return pending().await;
        };
        loop {
            take(period).await;
            out.write(": keep-alive\n\n").await;
        }
    }

    async fn stream(self, out: Writer) -> io::Result<()> {
        let output = self.output(CacheCounts::default());
        let fail = async |status| match output.failure(status) {
            Some(events) => {
                out.write(events).await;
                Ok(())
            }
            None => out.cut().await,
        };
        out.write(output.accepted()).await;
        let loaded = match self.fault {
            Some(Fault::StallAfterHeaders) => return self.stall(&out).await,
            Some(Fault::Paused) => return fail(503).await,
            Some(Fault::ErrorBeforeOutput) => None,
            _ => self.load().await,
        };
        out.write(output.started()).await;
        let Some(loaded) = loaded else {
            return fail(500).await;
        };
        let output = self.output(loaded.counts);
        take(self.engine.config.reasoning_time).await;
        if let Some(pace) = self.engine.config.pace {
            paced::stream(&out, &output, self.request.max_tokens, pace).await;
            out.write(output.closing(&loaded.kvs, self.request.max_tokens))
                .await;
            return Ok(());
        }
        let sequence = |&kv| Sequence::new(&self.request, kv, self.engine.config.multibyte);
        let mut sequences: Vec<_> = loaded.kvs.iter().map(sequence).collect();
        let mut running: Vec<_> = sequences.iter_mut().enumerate().collect();
        for position in 0..self.request.max_tokens {
            if position > 0 {
                self.engine.next_step().await;
            }
            match self.fault.filter(|_| position == TOKENS_BEFORE_FAULT) {
                Some(Fault::StallMidStream) => return self.stall(&out).await,
                Some(Fault::EndEarly) => return Ok(()),
                Some(Fault::ErrorMidStream) => return fail(500).await,
                Some(Fault::Flood) => {
                    out.write(format!("data: {}", "x".repeat(FLOOD_BYTES)))
                        .await
                }
                Some(Fault::CutMidEvent) => {
                    out.write(first_half(output.token(0, &running[0].1.step(), false)))
                        .await;
                    return out.cut().await;
                }
                _ => {}
            }
            for (index, sequence) in std::mem::take(&mut running) {
                self.count_tokens(1);
                let mut step = sequence.step();
                if self.fault == Some(Fault::Abort) && position == TOKENS_BEFORE_FAULT {
                    step.finish_reason = Some("abort");
                }
                out.write(output.token(index, &step, position == 0)).await;
                running.extend(step.finish_reason.is_none().then_some((index, sequence)));
            }
            if running.is_empty() {
                break;
            }
        }
        let tokens = sequences.iter().map(|sequence| sequence.generated).sum();
        out.write(output.closing(&loaded.kvs, tokens)).await;
        Ok(())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if let Some(label) = self.label.take().filter(|_| {
            self.engine.config.role != Role::Prefill
                && !self
                    .transfer
                    .as_ref()
                    .is_some_and(|transfer| transfer.is_prefill)
        }) {
            let mut work = self.engine.shared.observed.work.lock().unwrap();
            work.entry(label)
                .or_default()
                .push(self.request.prompt_tokens + self.generated.get());
        }
        self.engine.shared.observed.running.subtract(1);
        self.engine.ranks[usize::from(self.rank)]
            .running
            .update(|running| running - 1);
    }
}

fn first_half(text: String) -> Vec<u8> {
    text.as_bytes()[..text.len() / 2].to_vec()
}
