//! A waker that belongs to one connection, and remembers whether it was woken.
//!
//! hyper polls a response's body several times for each token. With this waker, only the first poll
//! after a wake-up has to drive the connection to the worker.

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
    state: Arc<State>,
    waker: Waker,
}

struct State {
    was_woken: AtomicBool,
    task: AtomicWaker,
}

impl Wake for State {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.was_woken.store(true, Release);
        self.task.wake();
    }
}

impl ConnectionWaker {
    /// Starts out woken, because a future must be polled once before anything can wake it.
    pub fn new() -> Self {
        let state = Arc::new(State {
            was_woken: true.into(),
            task: AtomicWaker::new(),
        });
        Self {
            waker: state.clone().into(),
            state,
        }
    }

    /// Returns the context to poll the connection with, if it was woken since the last call.
    pub fn take_wake_up(&self) -> Option<Context<'_>> {
        let was_woken = &self.state.was_woken;
        (was_woken.load(Acquire) && was_woken.swap(false, Acquire))
            .then(|| Context::from_waker(&self.waker))
    }

    /// Passes the next wake-up on to this task, or one that has not been taken yet.
    pub fn register(&self, cx: &Context<'_>) {
        self.state.task.register(cx.waker());
        if self.state.was_woken.load(Acquire) {
            self.state.task.wake();
        }
    }
}
