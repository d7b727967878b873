//! How a worker says that it was started, if its engine tells.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::role::Role;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub role: Role,
    /// Takes the place of the root in its list of models.
    pub root: Arc<str>,
    /// The library that moves its KV.
    pub transport: Option<Arc<str>>,
    pub bootstrap_port: Option<u16>,
    /// `None` if it does not schedule by priority.
    pub priority_order: Option<PriorityOrder>,
    pub lacks_prefix_cache: bool,
    /// Each of them gives its own time as the worker's start.
    pub has_several_api_servers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PriorityOrder {
    LowestFirst,
    HighestFirst,
}
