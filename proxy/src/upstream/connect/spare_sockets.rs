//! Keeps a few file descriptors for clean-ups. A proxy that has run out of sockets fails many
//! transfers at once, and needs a socket to free the blocks of each.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Mutex,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use crate::util::lock;

const COUNT: usize = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

static SPARES: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());

pub(crate) fn refill() {
    let mut spares = lock(&SPARES);
    while spares.len() < COUNT
        && let Ok(spare) = io::stderr().as_fd().try_clone_to_owned()
    {
        spares.push(spare);
    }
}

/// Repeats `attempt` until the deadline, for as long as it fails for lack of a socket. A spare
/// descriptor is closed before each repeat, though another thread may be the one that gets it.
pub(crate) async fn persist<T, E>(
    deadline: Instant,
    attempt: impl AsyncFn() -> Result<T, E>,
    lacks_socket: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let (mut result, mut pause) = (attempt().await, FIRST_PAUSE);
    while result.as_ref().is_err_and(&lacks_socket) && Instant::now() + pause < deadline {
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
        drop(lock(&SPARES).pop());
        result = attempt().await;
        refill();
    }
    result
}
