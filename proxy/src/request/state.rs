//! Holds what a request takes, and settles it.

use std::{
    cell::{Cell, OnceCell, RefCell, RefMut},
    net::IpAddr,
    panic::resume_unwind,
    rc::Rc,
    sync::Arc,
};

use hyper::header::HeaderValue;
use tokio::{sync::OwnedSemaphorePermit, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{Bill, ShardContext, report::Report};
use crate::{
    connector::AttemptId,
    generation::Mode,
    observe::Span,
    scheduler::{Charge, OpenRequest, Tenant},
};

const MAX_LOGGED_ID: usize = 128;

/// Who sent a request.
pub(crate) struct Caller {
    pub peer: IpAddr,
    pub request_id: Option<HeaderValue>,
}

/// Its response and its generations share it. It settles once, when the last of them is dropped.
pub(crate) struct Request {
    pub context: Rc<ShardContext>,
    pub mode: Rc<dyn Mode>,
    pub id: AttemptId,
    /// The label of its metrics.
    pub route: &'static str,
    pub caller: Caller,
    pub arrived: Instant,
    /// False for probes and whatever else the proxy answers by itself.
    pub is_forwarded: bool,
    /// A hash of the name of the group that an administrator has asked for.
    pub group: Option<u64>,
    /// One of `--max-concurrent-requests`.
    pub permit: Cell<Option<OwnedSemaphorePermit>>,
    /// It moves here only if a clean-up needs it, which spares most requests an allocation.
    shared_permit: OnceCell<Rc<Option<OwnedSemaphorePermit>>>,
    report: RefCell<Report>,

    // Features fill in the rest.
    pub tenant: Option<Arc<Tenant>>,
    pub open: Option<OpenRequest>,
    pub bill: Option<Rc<Bill>>,
    pub has_taken_rate: bool,
    pub span: Option<Box<Span>>,
}

impl Request {
    pub fn begin(
        context: &Rc<ShardContext>,
        mode: Rc<dyn Mode>,
        route: &'static str,
        caller: Caller,
    ) -> Self {
        Self {
            context: context.clone(),
            mode,
            id: AttemptId::random(),
            route,
            caller,
            arrived: Instant::now(),
            is_forwarded: false,
            group: None,
            permit: Cell::new(None),
            shared_permit: OnceCell::new(),
            report: RefCell::default(),
            tenant: None,
            open: None,
            bill: None,
            has_taken_rate: false,
            span: None,
        }
    }

    /// Do not hold the result across an `await`.
    pub fn report(&self) -> RefMut<'_, Report> {
        self.report.borrow_mut()
    }

    /// The permit is free only once the request and all these are gone.
    pub fn share_permit(&self) -> impl Sized + use<> {
        Rc::clone(self.shared_permit.get_or_init(|| self.permit.take().into()))
    }

    pub fn client_id(&self) -> Option<String> {
        let id = self.caller.request_id.as_ref()?.as_bytes();
        Some(String::from_utf8_lossy(&id[..id.len().min(MAX_LOGGED_ID)]).into_owned())
    }

    /// An empty share of the memory budget, to count against the request's tenant.
    pub fn charge(&self) -> Charge {
        Charge::new(&self.context.scheduler().memory, self.tenant.clone())
    }

    /// Runs work that must go on while the client reads nothing. Dropping the result ends the work.
    pub fn spawn<F: Future + 'static>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let task = AbortOnDropHandle::new(self.context.shared.work.spawn_local(work));
        async {
            task.await
                .unwrap_or_else(|error| resume_unwind(error.into_panic()))
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let (context, report) = (self.context.clone(), self.report.take());
        report.count(self);
        for feature in &context.features {
            feature.settle(self, &report);
        }
    }
}
