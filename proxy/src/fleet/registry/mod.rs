//! Which workers there are, and when they leave.

pub(crate) mod drains;
pub(crate) mod membership;
mod table;

pub(crate) use self::{
    drains::may_stop,
    table::{EditRefusal, Registry, Table},
};
