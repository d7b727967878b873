//! Relaying, resuming and moving streams.

mod early_connections;
mod early_token;
mod evacuation;
mod http2;
mod keep_alive;
mod relay;
mod resume;
mod slow_clients;
mod stream_connections;
