//! A connection's own waker. hyper polls a response's body several times for each token, and with
//! this, only the polls that follow a wake-up drive the worker's connection.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
    task::{Context, Wake, Waker},
};

use futures_util::task::AtomicWaker;

pub(super) struct ConnectionWaker {
    shared: Arc<Shared>,
    waker: Waker,
}

struct Shared {
    has_rung: AtomicBool,
    listener: AtomicWaker,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_rung.store(true, Release);
        self.listener.wake();
    }
}

impl ConnectionWaker {
    /// It has rung already, as a future must be polled once before anything can wake it.
    pub fn new() -> Self {
        let shared = Arc::new(Shared {
            has_rung: true.into(),
            listener: AtomicWaker::new(),
        });
        Self {
            waker: shared.clone().into(),
            shared,
        }
    }

    /// The context to poll with, if it has rung since the last answer.
    pub fn answer(&self) -> Option<Context<'_>> {
        let has_rung = &self.shared.has_rung;
        (has_rung.load(Acquire) && has_rung.swap(false, Acquire))
            .then(|| Context::from_waker(&self.waker))
    }

    /// Wakes this task at the next ring, or now if one is unanswered.
    pub fn listen(&self, cx: &Context<'_>) {
        self.shared.listener.register(cx.waker());
        if self.shared.has_rung.load(Acquire) {
            self.shared.listener.wake();
        }
    }
}
