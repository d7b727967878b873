//! The planner's decisions, as tables. Workers are named by role and number, such as `p1` and `d2`.

use std::{sync::Arc, time::Duration};

use super::{History, Need, NextStep, Plan, PlanRequest, PlannedLeg, Planner, TextRequest};
use crate::{
    body::{Api, DecodeOnlyReason, JsonBody},
    config::Config,
    connector::WorkerMark,
    fleet::{AdminState, Fleet, MoriioMode, Slot, WorkerSpec, WorkerView, health::verdicts},
    role::Role,
    routing::PlacementRequest,
};

/// The usual prompt's length.
const TOKENS: u64 = 100;

struct Case {
    fleet: Fleet,
    planner: Planner,
    history: History,
    tokens: usize,
}

impl Case {
    /// Each of `workers` is a name, with any of the suffixes `:write`, `:old`, `:0.20`, `:dp` and
    /// `:starting`.
    fn new(flags: &str, workers: &str) -> Self {
        let flags = format!("--policy round_robin {flags}");
        let config = Arc::new(if workers.starts_with('w') {
            Config::for_plain_workers(&flags)
        } else {
            Config::for_test(&flags)
        });
        let case = Self {
            fleet: Fleet::new(config.clone(), None),
            planner: Planner::new(config),
            history: History::default(),
            tokens: TOKENS as usize,
        };
        workers
            .split_whitespace()
            .for_each(|worker| case.add(worker));
        case
    }

    fn add(&self, description: &str) {
        let name = &description[..2];
        let ranks = 1 + u16::from(description.contains(":dp"));
        let mut spec = WorkerSpec::for_test(&format!("{name}:80"), ranks, 1, 0);
        match &name[..1] {
            "p" => spec.role = Role::Prefill,
            "d" => spec.role = Role::Decode,
            _ => (spec.role, spec.moriio) = (Role::Regular, None),
        }
        if description.contains(":write")
            && let Some(moriio) = &mut spec.moriio
        {
            moriio.mode = MoriioMode::Write;
        }
        self.fleet
            .registry
            .register(spec, Duration::from_secs(60))
            .unwrap();
        let worker = self.view(name).worker.clone();
        let version = if description.contains(":old") {
            "0.26.0"
        } else if description.contains(":0.20") {
            "0.20.0"
        } else {
            "0.35.0"
        };
        self.fleet
            .learn(&worker, |info| info.version = version.parse().ok());
        if !description.contains(":starting") {
            verdicts::probed(&self.fleet, &worker, Ok(()));
        }
    }

    fn view(&self, name: &str) -> Arc<WorkerView> {
        let snapshot = self.fleet.published();
        let mut views = snapshot.views().iter();
        views.find(|view| name_of(view) == name).unwrap().clone()
    }

    fn after_failures_of(mut self, names: &str) -> Self {
        let ids = names
            .split_whitespace()
            .map(|name| self.view(name).worker.id);
        self.history.failed = ids.collect();
        self
    }

    fn drain(&self, name: &str) {
        let registry = &self.fleet.registry;
        registry.set_admin_state(name, AdminState::Drained).unwrap();
    }

    fn id_stored_on(&self, name: &str) -> String {
        WorkerMark::of(&self.view(name).worker).response_id("id", None)
    }

    fn step(&self, need: Need<'_>) -> Result<NextStep, crate::error::Error> {
        let prompt = format!(r#"{{"prompt":{:?}}}"#, vec![7; self.tokens]);
        let body = JsonBody::scan(prompt.into()).unwrap();
        let placement = PlacementRequest::new(None, None, body.prompt(Api::Completions));
        let request = PlanRequest::new(need, placement);
        self.planner
            .plan(&request, &self.fleet.published(), &self.history)
    }

    fn plan(&self, need: Need<'_>) -> String {
        let name = |leg: &PlannedLeg| name_of(&leg.placement.slot.view).to_owned();
        match self.step(need) {
            Ok(NextStep::Attempt(Plan::Transfer(plan))) => {
                let warming = if plan.warms_decode { ", warmed" } else { "" };
                let ids = if plan.passes_ids { ", by ids" } else { "" };
                format!(
                    "{} to {}, {:?}{warming}{ids}",
                    name(&plan.prefill),
                    name(&plan.decode),
                    plan.order
                )
            }
            Ok(NextStep::Attempt(Plan::Redirect { decode, .. })) => {
                format!("{} fetches", name(&decode))
            }
            Ok(NextStep::Attempt(Plan::Single {
                leg,
                pins_rank,
                decode_only,
            })) => {
                let rank = if pins_rank { "" } else { " on any rank" };
                let reason = decode_only.map(|reason| format!(", {}", reason.label()));
                format!("{}{rank}{}", name(&leg), reason.unwrap_or_default())
            }
            Ok(NextStep::FindStored(workers)) => {
                let names: Vec<_> = workers.iter().map(|view| name_of(view)).collect();
                format!("ask {}", names.join(" "))
            }
            Err(error) => format!("{}: {error}", error.status().as_u16()),
        }
    }
}

fn name_of(view: &WorkerView) -> &str {
    &view.worker.name[..2]
}

const TEXT: TextRequest<'_> = TextRequest {
    api: Api::Completions,
    streams: true,
    max_tokens: None,
    truncates: false,
    decode_only: None,
    previous_response: None,
    scores_prompt: false,
    starts_silently: false,
    gains_from_ids: false,
    skips_routed_experts: false,
    can_be_cut: true,
};
const SEVERAL_CHOICES: TextRequest<'_> = TextRequest {
    decode_only: Some(DecodeOnlyReason::SeveralChoices),
    ..TEXT
};
const SILENT: TextRequest<'_> = TextRequest {
    starts_silently: true,
    ..TEXT
};
const WHOLE: TextRequest<'_> = TextRequest {
    streams: false,
    ..TEXT
};
const SHORT: TextRequest<'_> = TextRequest {
    max_tokens: Some(600),
    ..WHOLE
};
const TRUNCATED: TextRequest<'_> = TextRequest {
    truncates: true,
    ..TEXT
};
const RESPONSE: TextRequest<'_> = TextRequest {
    api: Api::Responses,
    ..TEXT
};

#[test]
fn a_first_attempt_gets_two_legs_unless_there_is_a_reason_against_it() {
    #[rustfmt::skip]
    let table = [
        ("", "p1 d1", TEXT, "p1 to d1, Serial"),
        ("", "p1:write d1:write", TEXT, "p1 to d1, Concurrent"),
        ("", "p1:write d1:write:old", TEXT, "p1 to d1, Serial"),
        ("--write-order serial", "p1:write d1:write", TEXT, "p1 to d1, Serial"),
        ("", "p1 d1:write d2", TEXT, "p1 to d2, Serial"),
        ("", "w1", TEXT, "w1"),
        ("", "w1", SEVERAL_CHOICES, "w1"),
        ("", "p1 d1", SEVERAL_CHOICES, "d1, n"),
        ("", "p1 d1:old d2", SEVERAL_CHOICES, "d2, n"),
        ("--min-prefill-tokens 100", "p1 d1", TEXT, "p1 to d1, Serial"),
        ("--min-prefill-tokens 101", "p1 d1", TEXT, "d1, short_prompt"),
        ("--min-prefill-tokens 101", "p1 d1:old", TEXT, "p1 to d1, Serial"),
        ("--decode-fallback", "p1 d1", TEXT, "p1 to d1, Serial"),
        ("--decode-fallback", "p1:starting d1", TEXT, "d1, no_prefill"),
        ("", "p1 d1", SILENT, "d1, hidden_reasoning"),
        ("", "p1 d1:old", SILENT, "p1 to d1, Serial"),
        ("", "p1:write d1:write", SILENT, "p1 to d1, Concurrent"),
        ("", "p1 d1", WHOLE, "p1 to d1, Serial, warmed"),
        ("", "p1 d1", SHORT, "p1 to d1, Serial"),
        ("--kv-hold-secs 59", "p1 d1", SHORT, "p1 to d1, Serial, warmed"),
        ("", "p1 d1:old", WHOLE, "p1 to d1, Serial"),
        ("", "p1:0.20 d1", WHOLE, "p1 to d1, Serial"),
        ("", "p1:write d1:write", WHOLE, "p1 to d1, Concurrent"),
        ("", "p1 d1", TRUNCATED, "p1 to d1, Serial"),
        ("", "p1:old d1", TRUNCATED, "d1, truncation"),
        ("", "p1:old d1:old", TRUNCATED, "p1 to d1, Serial"),
        ("", "p1:dp d1", RESPONSE, "p1 to d1, Serial"),
        ("", "p1:old d1", RESPONSE, "p1 to d1, Serial"),
        ("", "p1:dp:old d1", TEXT, "p1 to d1, Serial"),
        ("", "p1:dp:old d1", RESPONSE, "d1, unpinned_rank"),
        ("", "p1:dp:old p2 d1", RESPONSE, "p2 to d1, Serial"),
    ];
    for (flags, workers, generation, expected) in table {
        let plan = Case::new(flags, workers).plan(Need::Generation(generation));
        assert_eq!(plan, expected, "{flags} {workers}");
    }
}

#[test]
fn a_long_prompt_is_handed_off_for_several_choices_and_tokenized_once() {
    let long_text = TextRequest {
        gains_from_ids: true,
        ..TEXT
    };
    #[rustfmt::skip]
    let table = [
        (255, "p1 d1", SEVERAL_CHOICES, "d1, n"),
        (256, "p1 d1", SEVERAL_CHOICES, "p1 to d1, Serial, warmed"),
        (256, "p1:write d1:write", SEVERAL_CHOICES, "p1 to d1, Serial, warmed"),
        (256, "p1:starting d1", SEVERAL_CHOICES, "d1, n"),
        (256, "p1 d1:old d2", SEVERAL_CHOICES, "d2, n"),
        (4000, "p1 d1", long_text, "p1 to d1, Serial"),
        (4096, "p1 d1", long_text, "p1 to d1, Serial, by ids"),
        (1 << 20, "p1 d1", long_text, "p1 to d1, Serial"),
        (4096, "p1 d1", TEXT, "p1 to d1, Serial"),
        (4096, "p1 d1:old", long_text, "p1 to d1, Serial"),
        (4096, "p1:write d1:write", long_text, "p1 to d1, Concurrent"),
    ];
    for (tokens, workers, generation, expected) in table {
        let case = Case {
            tokens,
            ..Case::new("--pass-prompt-ids-from 4096", workers)
        };
        let plan = case.plan(Need::Generation(generation));
        assert_eq!(plan, expected, "{tokens} {workers}");
    }
}

#[test]
fn a_request_that_nobody_can_serve_is_told_why() {
    let (text, several) = (Need::Generation(TEXT), Need::Generation(SEVERAL_CHOICES));
    #[rustfmt::skip]
    let table = [
        ("p1:starting d1", text, "503: no usable prefill/decode pair: no healthy prefill workers"),
        ("p1 d1:write", text, "503: no usable prefill/decode pair: prefill runs READ but decode runs WRITE"),
        ("p1 d1:old", several, "400: a request with n > 1 must run on a decode worker without"),
        ("p1 d1:old d2:starting", several, "503: no decode worker that can serve a request with n > 1"),
        ("p1 d1:old", Need::OneEngine { tokens: 1 }, "400: this route must run on a decode worker"),
        ("w1:starting", text, "503: no healthy workers"),
        ("p1:starting", Need::AnyWorker, "503: no healthy workers"),
        ("p1", Need::StoredResponse("resp_1"), "503: no healthy workers"),
    ];
    for (workers, need, expected) in table {
        let plan = Case::new("", workers).plan(need);
        assert!(plan.starts_with(expected), "{workers}: {plan}");
    }
}

#[test]
fn a_retry_avoids_the_workers_that_failed_while_there_are_others() {
    let text = Need::Generation(TEXT);
    #[rustfmt::skip]
    let table = [
        ("", "p1 p2 d1 d2", "p1", text, "p2 to d1, Serial"),
        ("", "p1 p2 d1 d2", "p1 d1", text, "p2 to d2, Serial"),
        ("", "p1 d1", "p1 d1", text, "p1 to d1, Serial"),
        ("--decode-fallback", "p1 d1", "p1", text, "d1, no_prefill"),
        ("", "w1 w2", "w1", text, "w2"),
        ("", "p1 d1 d2", "d1", Need::OneEngine { tokens: 1 }, "d2"),
        ("", "p1 d1", "d1", Need::AnyWorker, "p1"),
    ];
    for (flags, workers, failed, need, expected) in table {
        let case = Case::new(flags, workers).after_failures_of(failed);
        assert_eq!(case.plan(need), expected, "{workers} after {failed}");
    }
}

#[test]
fn what_prefill_did_decides_the_next_plan() {
    let text = Need::Generation(TEXT);
    let mut case = Case::new("", "p1 p2:write d1 d2:write d3").after_failures_of("d1");
    case.history.prefilled_on = Some(Slot::new(&case.view("p1"), 0));
    assert_eq!(case.plan(text), "d3 fetches");

    case.drain("d1:80");
    case.drain("d3:80");
    assert_eq!(case.plan(text), "p2 to d2, Concurrent");

    case.history.decode_only = Some(DecodeOnlyReason::PrefillKeptNothing);
    assert_eq!(case.plan(text), "d2, no_params");
}

#[test]
fn a_stored_response_is_served_only_by_the_worker_that_has_it() {
    let mut case = Case::new("", "p1 d1 d2 d3:old d4:starting").after_failures_of("d2");
    case.drain("d2:80");
    let [on_d2, on_d3] = ["d2", "d3"].map(|name| case.id_stored_on(name));
    let follow_up = |id| {
        Need::Generation(TextRequest {
            decode_only: Some(DecodeOnlyReason::StoredState),
            previous_response: Some(id),
            ..TEXT
        })
    };
    for (need, expected) in [
        (Need::StoredResponse(&on_d2), "d2 on any rank"),
        (follow_up(&on_d2), "d2 on any rank, stored_state"),
        (Need::StoredResponse(&on_d3), "d3 on any rank"),
        (Need::StoredResponse("resp_1"), "ask d1 d2 d3"),
        (follow_up("resp_1"), "ask d1 d2 d3"),
    ] {
        assert_eq!(case.plan(need), expected);
    }
    assert!(case.plan(follow_up(&on_d3)).starts_with("400"));
    case.history.stored_on = Some(case.view("d1"));
    assert_eq!(
        case.plan(follow_up("resp_1")),
        "d1 on any rank, stored_state"
    );
}

#[test]
fn each_leg_costs_what_its_slot_has_to_compute_and_hold() {
    let case = Case::new("", "p1 d1");
    let plain = TextRequest {
        streams: false,
        ..SEVERAL_CHOICES
    };
    for (need, expected) in [
        (Need::Generation(TEXT), &[(TOKENS, 0), (0, TOKENS)][..]),
        (Need::Generation(SEVERAL_CHOICES), &[(TOKENS, TOKENS)]),
        (Need::Generation(plain), &[(0, TOKENS)]),
        (Need::OneEngine { tokens: 7 }, &[(0, 7)]),
        (Need::AnyWorker, &[(0, 0)]),
    ] {
        let legs = match case.step(need) {
            Ok(NextStep::Attempt(Plan::Transfer(plan))) => vec![plan.prefill, plan.decode],
            Ok(NextStep::Attempt(Plan::Single { leg, .. })) => vec![leg],
            _ => Vec::new(),
        };
        let costs = legs.iter().map(|leg| (leg.cost.uncached, leg.cost.context));
        assert_eq!(costs.collect::<Vec<_>>(), expected);
    }
}
