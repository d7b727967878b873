//! Serves a request as llm-d's sidecar would: on the workers that its gateway chose, with llm-d's retries
//! and statuses.

use std::{cell::OnceCell, time::Duration};

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::json;

use super::plan::GatewayChoice;
use crate::{
    config::{Config, ConnectorName, SidecarSettings},
    connector::AttemptId,
    error::{Error, Fault},
    generation::{FailedAttempt, Mode, Retries, RouterMode, retry},
    request::{Input, ShardContext},
    respond,
    role::Role,
    routing::planner::{self, History, NextStep, PlanRequest},
};

/// Each request has its own.
pub(super) struct SidecarMode {
    pub choice: OnceCell<GatewayChoice>,
    uses_mooncake: bool,
    prefill_retries: u32,
    retry_pause: Duration,
}

impl SidecarMode {
    pub fn new(config: &Config, flags: &SidecarSettings) -> Self {
        Self {
            choice: OnceCell::new(),
            uses_mooncake: config.workers.kv_connector == ConnectorName::Mooncake,
            prefill_retries: flags.prefill_retries,
            retry_pause: flags.prefill_retry_pause,
        }
    }

    fn names_prefill(&self) -> bool {
        self.choice
            .get()
            .is_some_and(|choice| choice.prefill.is_some())
    }
}

impl Mode for SidecarMode {
    /// Without its params, another sidecar's prefill leg is served as an ordinary request. Mooncake's
    /// answer does not show that, so the other pod's decode would wait for KV that never comes.
    fn check(&self, input: &Input) -> Result<(), Error> {
        if self.uses_mooncake && !self.names_prefill() && input.has_transfer_params() {
            let rule =
                "kv_transfer_params are taken only from the pool's pods and --trusted-sidecars";
            return Err(Error::BadRequest(rule.into()));
        }
        Ok(())
    }

    fn chooses_workers(&self) -> bool {
        false
    }

    fn has_prefill(&self, _: &ShardContext, _: &Input) -> bool {
        self.names_prefill()
    }

    fn splits_choices(&self, _: &ShardContext, _: &Input) -> bool {
        let prefill = self.choice.get().and_then(|choice| choice.prefill.as_ref());
        prefill.is_some_and(|view| view.capabilities.needs_transfer)
    }

    fn plan(
        &self,
        context: &ShardContext,
        wanted: &PlanRequest<'_>,
        history: &History,
    ) -> Result<NextStep, Error> {
        let choice = self.choice.get().ok_or_else(planner::no_workers)?;
        context
            .shared
            .planner
            .plan_for_gateway(choice, wanted, &context.fleet.snapshot(), history)
    }

    /// There is no other worker to turn to, so most retries are left to the gateway.
    fn next_pause(
        &self,
        context: &ShardContext,
        retries: &mut Retries,
        failed: &FailedAttempt,
    ) -> Option<Duration> {
        let &FailedAttempt { role, fault, .. } = failed;
        if fault == Fault::Stale {
            return RouterMode.next_pause(context, retries, failed);
        }
        let status = status_of(&Error::Leg {
            role,
            fault,
            answer: None,
        });
        let is_allowed = role == Role::Prefill
            && fault.allows_retry()
            && (502..=504).contains(&status.as_u16())
            && retries.counted < self.prefill_retries
            && failed.now + self.retry_pause < failed.deadline;
        is_allowed.then(|| {
            retry::count_retry(fault);
            retries.counted += 1;
            self.retry_pause
        })
    }

    /// OpenAI's clients look for the nested form, so both that and llm-d's are there.
    fn explain(&self, error: &Error, id: AttemptId) -> Response<Bytes> {
        let status = status_of(error);
        let kind = match error {
            Error::Leg {
                answer: Some(answer),
                ..
            } => return Response::clone(answer),
            Error::PrefillNotAllowed(_) => {
                return respond::text(status, format!("Forbidden: {error}\n"));
            }
            _ if status == StatusCode::BAD_REQUEST => "BadRequestError".to_owned(),
            _ => status
                .canonical_reason()
                .unwrap_or_default()
                .replace(' ', ""),
        };
        let mut nested = error.to_json(id)["error"].take();
        nested["code"] = status.as_u16().into();
        let flat = json!({
            "object": "error", "message": nested["message"], "type": kind, "param": "", "code": nested["code"],
            "error": nested,
        });
        respond::json(status, &flat)
    }
}

fn status_of(error: &Error) -> StatusCode {
    match *error {
        Error::Leg {
            fault: Fault::Status(status),
            ..
        } => status,
        Error::Leg {
            role: Role::Decode,
            fault,
            ..
        } if fault.is_refusal() => StatusCode::SERVICE_UNAVAILABLE,
        _ => error.status(),
    }
}
