//! What happens when workers, networks or the proxy itself fail.

mod abandonment;
mod bad_days;
mod chaos;
mod cleanup;
mod ejection;
mod hold;
mod network;
mod pair_failures;
mod restarts;
mod retries;
mod sockets;
mod stalls;
mod worker_http;
