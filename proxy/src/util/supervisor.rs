//! Ends the process when a task that it depends on panics or stops.
//!
//! Tokio catches a task's panic and runs on. A proxy that had lost its prober or a shard would then
//! pass liveness checks while it served badly, so nothing would restart it. Any thread can use this
//! module. A task that serves a single connection is not supervised, so that no client can end the
//! process.

use std::{
    fmt::Display,
    panic::AssertUnwindSafe,
    sync::{LazyLock, mpsc},
    thread,
};

use anyhow::Context;
use futures_util::FutureExt;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;
use tracing::error;

use super::runtime;

static FAILED: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

/// Starts a task on this thread that may finish, but must not panic.
pub(crate) fn spawn(name: impl Display + 'static, task: impl Future + 'static) {
    spawn_local(async move { run(&name, task).await });
}

/// Starts a task on this thread that must run for as long as the process does.
pub(crate) fn spawn_forever(name: impl Display + 'static, task: impl Future + 'static) {
    spawn_local(run_forever(name, task));
}

/// Like [`spawn_forever`], on a new thread with a runtime of its own. Returns once that runs.
pub(crate) fn spawn_thread(
    thread_name: &str,
    name: String,
    task: impl AsyncFnOnce() + Send + 'static,
) -> anyhow::Result<()> {
    let (report, started) = mpsc::sync_channel(1);
    let failure = format!("cannot start {name}");
    let main = move || match runtime::build() {
        Ok(runtime) => {
            let _ = report.send(Ok(()));
            runtime.block_on(run_forever(name, task()));
        }
        Err(error) => drop(report.send(Err(error))),
    };
    thread::Builder::new()
        .name(thread_name.into())
        .spawn(main)?;
    started.recv()?.context(failure)
}

/// Returns only after a failure.
async fn run_forever(name: impl Display, task: impl Future) {
    if run(&name, task).await {
        fail(name, "stopped");
    }
}

/// Returns whether the task finished without a panic.
async fn run(name: &impl Display, task: impl Future) -> bool {
    let Err(panic) = AssertUnwindSafe(task).catch_unwind().await else {
        return true;
    };
    let message = match panic.downcast_ref::<String>() {
        Some(message) => message,
        None => panic.downcast_ref::<&str>().copied().unwrap_or_default(),
    };
    fail(name, format_args!("panicked: {message}"));
    false
}

/// Reports that a task cannot do its job, which ends the process.
pub(crate) fn fail(name: impl Display, problem: impl Display) {
    error!("exiting because {name} {problem}");
    FAILED.cancel();
}

/// Waits for the first failure. The main thread then exits in the usual way, which flushes the log.
pub(crate) async fn failure() {
    FAILED.cancelled().await;
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test(flavor = "local")]
    async fn only_a_task_that_must_run_forever_fails_by_finishing() {
        let (finish, finished) = oneshot::channel();
        spawn("a short task", async { finish.send(()) });
        finished.await.unwrap();
        assert!(failure().now_or_never().is_none());

        run_forever("an endless task", async {}).await;
        assert!(failure().now_or_never().is_some());
    }
}
