//! Where a request went and when, for its headers, its log line and the metrics.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    body::DecodeOnlyReason, connector::AttemptId, policy::Placement, telemetry::span::Span,
};

pub(crate) struct Trail {
    /// Names the last attempt.
    pub id: Cell<AttemptId>,
    pub arrived: Instant,
    pub steps: RefCell<Steps>,
    /// Present while a traced request lasts. A clean-up's later legs are in no trace.
    pub span: RefCell<Option<Box<Span>>>,
}

/// All but the first two members describe the last attempt.
#[derive(Default)]
pub(crate) struct Steps {
    pub attempts: u32,
    pub(super) first_attempt: Option<Instant>,
    pub prefill: Option<Placement>,
    /// The slot that gave the answer, with or without disaggregation.
    pub decode: Option<Placement>,
    pub alone: Option<DecodeOnlyReason>,
    pub(super) began: Option<Instant>,
    pub(super) prefilled: Option<Instant>,
    /// When a stream's worker sent its head, and its first output.
    pub(super) opened: Option<(Instant, Instant)>,
}

/// One stretch of the time before a request's first output.
#[derive(Clone, Copy)]
pub(crate) struct Phase {
    pub name: &'static str,
    pub length: Duration,
}

impl Trail {
    pub fn new() -> Self {
        Self {
            id: Cell::new(AttemptId::mint()),
            arrived: Instant::now(),
            steps: RefCell::default(),
            span: RefCell::default(),
        }
    }

    /// For a request that a worker has refused.
    pub(super) fn retract_unless_prefilled(&self, router: &crate::policy::Router) {
        let steps = self.steps.borrow();
        let prefill = steps.prefill.iter().filter(|_| steps.prefilled.is_none());
        prefill
            .chain(&steps.decode)
            .for_each(|placement| router.retract(placement));
    }

    /// Those that have ended, in order and with no gap between.
    pub fn phases(&self) -> impl Iterator<Item = Phase> + use<> {
        let steps = self.steps.borrow();
        let (accepted, first_output) = steps.opened.unzip();
        let ends = [
            ("queue", steps.first_attempt),
            ("retry", steps.began.filter(|_| steps.attempts > 1)),
            ("prefill", steps.prefilled),
            ("handoff", accepted.filter(|_| steps.prefilled.is_some())),
            ("decode", first_output),
        ];
        let mut start = self.arrived;
        ends.into_iter().filter_map(move |(name, end)| {
            // A concurrent decode leg is accepted before prefill ends.
            let end = end?.max(start);
            Some(Phase {
                name,
                length: end - std::mem::replace(&mut start, end),
            })
        })
    }
}
