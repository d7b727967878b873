//! The KV cache: transfers between workers, and its events.

pub mod cache;
pub mod consumer;
pub mod kv_events;
pub mod kv_format;
pub mod kv_publisher;
pub mod peer;
pub mod post;
pub mod producer;
pub mod rooms;
pub mod transfer;
