//! Sums what the engines did for a request, for its tenant and for the access log.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
    time::Duration,
};

use crate::{
    error::Error,
    fleet::WorkerView,
    request::{Feature, Input, Request},
    scheduler::{CountedBy, OpenRequest, Tokens},
    stream::{Meter, Stage},
};

/// Stands for a model that no worker lists.
const UNLISTED: &str = "unlisted";

pub(super) struct Metering;

impl Feature for Metering {
    /// Until its true size is known, a request is charged for its estimated prompt.
    fn prepare(&self, request: &mut Request, input: &mut Input) -> Result<(), Error> {
        if !input.how.uses_engine() {
            return Ok(());
        }
        let (mut bill, snapshot) = (Bill::default(), request.context.fleet.snapshot());
        if let Some(name) = input.model() {
            let name = if snapshot.is_listed(&name) {
                &name
            } else {
                UNLISTED
            };
            bill.model = name.to_owned().into();
        }
        if let Some(mut open) = request.open.take() {
            if input.streams
                && let (Some(api), Some(body)) = (input.api(), input.json_mut())
            {
                let refuse = |problem: &str| Error::BadRequest(problem.into());
                bill.hides_usage = body.ask_for_usage(api).map_err(refuse)?;
            }
            open.reserve(input.most_prompt_tokens())?;
            bill.open = Some(open.into());
        }
        request.bill = Some(bill.into());
        Ok(())
    }

    fn stage(&self, request: &Rc<Request>, input: &Rc<Input>) -> Option<Box<dyn Stage>> {
        Some(Box::new(Meter::new(request, request.bill.as_ref()?, input)))
    }
}

/// The meters of a request's prompts add to it. The request counts as open until this is dropped.
#[derive(Default)]
pub(crate) struct Bill {
    /// Present if tokens are counted for a tenant.
    open: Option<RefCell<OpenRequest>>,
    /// A name from the workers' lists, never from the client.
    pub(super) model: OnceCell<String>,
    /// The proxy asked for the stream's `usage`, and the client did not.
    pub hides_usage: bool,
    pub(super) used: Cell<Option<Tokens>>,
    pub(super) is_estimated: Cell<bool>,
    pub(super) longest_gap: Cell<Option<Duration>>,
}

impl Bill {
    pub fn is_for_tenant(&self) -> bool {
        self.open.is_some()
    }

    /// A request that names no model gets its worker's.
    pub fn name_model(&self, decode: &WorkerView) {
        if let Some(model) = &decode.info.model {
            self.model.get_or_init(|| model.clone());
        }
    }

    pub fn note_gap(&self, gap: Option<Duration>) {
        self.longest_gap.update(|longest| longest.max(gap));
    }

    pub fn add(&self, counted_by: CountedBy, tokens: Tokens) {
        let used = self.used.get().unwrap_or_default();
        self.used.set(Some(used.plus(tokens)));
        if counted_by == CountedBy::Estimate {
            self.is_estimated.set(true);
        }
        if let Some(open) = &self.open {
            let model = self.model.get().map_or(UNLISTED, |name| name);
            open.borrow_mut().count(model, counted_by, tokens);
        }
    }
}
