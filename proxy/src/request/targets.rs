//! Works out what counts as on time for a request, from the flags, its tenant and its gateway.

use std::time::Duration;

use hyper::header::HeaderName;
use tokio::time::Instant;

use super::{Input, Request};
use crate::{
    net::networks,
    scheduler::{Targets, Ticket},
};

/// llm-d's gateways send this.
const FIRST_TOKEN_TARGET: HeaderName = HeaderName::from_static("x-llm-d-slo-ttft-ms");

impl Request {
    pub fn ticket(&self, input: &Input) -> Ticket<'_> {
        let (config, tenant) = (&self.context.config, self.tenant.as_deref());
        let mut targets = Targets::of(&config.routing, tenant);
        let asked = input.headers.get(FIRST_TOKEN_TARGET);
        let asked = asked.and_then(|value| value.to_str().ok()?.trim().parse::<f64>().ok());
        if let Some(Ok(asked)) = asked.map(|millis| Duration::try_from_secs_f64(millis / 1e3)) {
            let asked = asked.min(config.deadlines.request);
            if networks::contain(&config.tenancy.trusted_gateways, self.caller.peer) {
                targets.first_token = Some(asked);
            } else {
                targets.first_token_at_least = asked;
            }
        }
        let is_of_list = self.report().is_list;
        Ticket {
            request: std::ptr::from_ref(self).addr(),
            is_of_list,
            tenant,
            // A list's later prompts would otherwise enter overdue, and go before every other client's.
            arrived: if is_of_list {
                Instant::now()
            } else {
                self.arrived
            },
            targets,
        }
    }
}
