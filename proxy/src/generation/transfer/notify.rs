//! Tells a MoRI-IO worker to free a transfer's blocks, through its notify ports.

use std::time::Duration;

use anyhow::ensure;
use futures_util::future::join_all;
use tokio::time::{Instant, error::Elapsed, sleep, sleep_until};
use tracing::{debug, warn};

use crate::{
    connector::{NotifyMessage, Pair},
    error::LegError,
    fleet::health::notify_ports,
    observe::series,
    request::ShardContext,
    upstream::{connect::spare_sockets, zmq},
};

/// A message that is lost can strand blocks for good. So it waits this long for a worker that is slow
/// to take it, or to be admitted again.
const PATIENCE: Duration = Duration::from_secs(10);
const ADMISSION_CHECK: Duration = Duration::from_millis(250);

pub(super) async fn send(context: &ShardContext, pair: &Pair, message: NotifyMessage) {
    let (worker, action) = (message.recipient(pair).worker(), message.name());
    let (id, name) = (pair.id.of_request(), &worker.name);
    let give_up = Instant::now() + PATIENCE;
    while notify_ports::is_being_readmitted(&context.fleet, worker) && Instant::now() < give_up {
        sleep(ADMISSION_CHECK).await;
    }
    // This is checked only now, since the ports may have passed to another worker during a wait.
    let destination = message.destination(pair);
    let Some((host, ports)) =
        destination.filter(|_| notify_ports::can_notify(&context.fleet, worker))
    else {
        debug!("request {id}: {action} cannot be sent to {name}");
        return count_cleanup(action, "skipped", 1);
    };
    let bytes = message.encode(pair);
    let ports = ports.filter_map(|port| u16::try_from(port).ok());
    let deadline = Instant::now() + context.config.deadlines.kv_hold;
    let sends = ports.map(async |port| {
        let send = async || {
            ensure!(
                notify_ports::can_notify(&context.fleet, worker),
                "it may no longer have its ports"
            );
            zmq::send(host, port, &bytes).await
        };
        let lacks_socket =
            |error: &anyhow::Error| error.downcast_ref().is_some_and(LegError::lacks_socket);
        loop {
            match spare_sockets::persist(deadline, &send, lacks_socket).await {
                // It may have arrived after all, but a second one does no harm.
                Err(error) if error.is::<Elapsed>() && Instant::now() < give_up => {}
                result => return result,
            }
        }
    });
    match join_all(sends).await.into_iter().find_map(Result::err) {
        None => count_cleanup(action, "ok", 1),
        Some(error) => {
            warn!("request {id}: cannot send {action} to {name}: {error}");
            count_cleanup(action, "failed", 1);
        }
    }
}

/// In WRITE, decode waits forever if prefill dies between its answer and its write. This waits for
/// such a death, and then fails decode's leg. It does not affect a leg whose KV has arrived.
pub(super) async fn fail_write_if_prefill_dies(
    context: &ShardContext,
    pair: &Pair,
    since: Instant,
) {
    let hold = context.config.deadlines.kv_hold;
    let died = loop {
        sleep(hold).await;
        let outage = pair.prefill.worker().last_outage();
        if let Some(outage) = outage.filter(|&outage| outage > since) {
            break outage;
        }
    };
    sleep_until(died + hold).await;
    Box::pin(send(context, pair, NotifyMessage::WriteFailed)).await;
}

pub(super) fn count_cleanup(action: &'static str, result: &'static str, times: u64) {
    metrics::counter!(series::CLEANUPS, "action" => action, "result" => result).increment(times);
}
