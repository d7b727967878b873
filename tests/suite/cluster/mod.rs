//! Several daemons, and takeovers.

mod fleet_takeover;
pub mod kubernetes;
pub mod peers;
mod released;
pub mod takeover;
mod unready_takeover;
