//! Which workers there are, and when they leave.

mod drains;
mod membership;
pub(crate) mod table;

pub(crate) use self::{
    membership::EditRefusal,
    table::{Fleet, Table},
};
