//! Says which worker holds a transfer's blocks, until when, and who may still take them.

use tokio::time::Instant;

use super::{
    Transfer,
    hold::Hold,
    leg_state::{Decode, Prefill},
};
use crate::{
    body::Api,
    connector::{Connector, Delivery},
    generation::Answer,
    stream::event,
};

impl Transfer {
    pub(super) fn connector(&self) -> &'static dyn Connector {
        self.context.connector(&self.pair.prefill)
    }

    /// Call this once prefill may have answered. Some connectors learn only then that a transfer is a READ.
    pub fn note_release_ports(&mut self) {
        let (connector, params) = (self.connector(), self.prefill.params());
        if let Some(ports) = params.and_then(|params| connector.release_ports_in(params)) {
            self.pair.release_ports = Some(ports);
            if self.delivery == Delivery::AfterAnswer {
                self.delivery = Delivery::MoriioRead;
            }
        }
    }

    /// Prefill's hold, if decode must begin within it. See `hold.rs`.
    pub(super) fn timed_hold(&self) -> Option<Hold> {
        self.hold()
            .filter(|_| self.delivery.must_begin_within_hold(&self.pair.prefill))
    }

    /// The planner knows of this too, from a sidecar's second READ on.
    pub fn would_end_decode(&self) -> bool {
        let [prefill, decode] =
            [&self.pair.prefill, &self.pair.decode].map(|slot| &slot.view.format);
        self.delivery == Delivery::MoriioRead && !prefill.suits_read_by(decode)
    }

    pub fn is_too_late_to_read(&self) -> bool {
        (self.timed_hold()).is_some_and(|hold| Instant::now() >= hold.usable_until())
    }

    /// Call this once the decode leg has ended without output.
    pub async fn settle_read(&self) {
        if let Some(read) = &self.read {
            let was_closed_by_us = matches!(self.decode, Decode::Abandoned);
            read.settle(&self.context, self.pair.decode.worker(), was_closed_by_us)
                .await;
        }
    }

    /// Whether no decode worker has seen prefill's blocks, and any partner could still take them.
    pub fn is_fetchable(&self) -> bool {
        let (connector, now) = (self.connector(), Instant::now());
        let params = self.prefill.params();
        self.unclaimed_until().is_some_and(|until| now < until)
            && params.is_some_and(|params| connector.any_partner_can_fetch(&self.pair, params))
    }

    /// Whether prefill passes a health check now, and has not been down since the transfer began.
    pub async fn is_prefill_alive(&self) -> bool {
        let (context, worker) = (&self.context, self.pair.prefill.worker());
        let checks = &context.config.health;
        context.upstream.is_healthy(worker, checks).await && worker.last_outage() < Some(self.began)
    }

    /// If prefill holds blocks and no decode leg was sent, the last moment to send one.
    pub fn unclaimed_until(&self) -> Option<Instant> {
        let hold = self.hold().filter(|_| !self.has_sent_decode())?;
        Some(hold.usable_until())
    }

    fn hold(&self) -> Option<Hold> {
        let Prefill::Holding {
            since, not_before, ..
        } = self.prefill
        else {
            return None;
        };
        let is_read = self.delivery == Delivery::MoriioRead;
        Some(Hold {
            began: if is_read { not_before } else { since },
            length: self.pair.prefill.view.hold,
        })
    }

    pub fn prefilled_at(&self) -> Option<Instant> {
        match self.prefill {
            Prefill::Holding { since, .. } => Some(since),
            _ => None,
        }
    }

    pub fn has_sent_prefill(&self) -> bool {
        !matches!(self.prefill, Prefill::Unsent)
    }

    pub fn may_have_prefilled(&self) -> bool {
        !matches!(self.prefill, Prefill::Unsent | Prefill::Refused)
    }

    pub fn has_sent_decode(&self) -> bool {
        !matches!(self.decode, Decode::Unsent)
    }
}

/// vLLM releases prefill from the handlers of OpenAI's APIs, and its schemas are checked before those.
pub(super) fn leaves_prefill_untold(api: Option<Api>, refusal: &Answer) -> bool {
    let is_of_schema = |message: Box<str>| {
        let rest = message.trim_start_matches(|digit: char| digit.is_ascii_digit());
        // Of the validators with a message of their own, prefill's leg passes only this one.
        let starts = [
            " validation error:",
            " validation errors:",
            "Stream options can only be defined",
        ];
        starts.iter().any(|start| rest.starts_with(start))
    };
    let message = refusal.body().whole().and_then(event::error_message);
    api == Some(Api::Generate) || message.is_some_and(is_of_schema)
}
