//! Which workers there are, and when they leave.

pub(crate) mod drains;
pub(crate) mod membership;
mod pod_groups;
mod table;

pub(crate) use self::{
    drains::may_stop,
    pod_groups::{PodGroup, PodNode},
    table::{EditRefusal, Registry, Table},
};
