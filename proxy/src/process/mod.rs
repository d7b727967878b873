//! Starts the process, holds its ports, and reloads and ends it. This runs on the control thread, so
//! that it never delays a token.

pub(crate) mod instance;
mod lifecycle;
mod memory;
mod node;
mod readiness;
mod reconfigure;
mod reload;
mod signals;
pub(crate) mod startup;
mod state;
mod upkeep;
