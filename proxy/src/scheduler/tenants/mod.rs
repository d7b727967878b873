//! The teams that share a fleet: who they are, what they may use, and what they have used.

mod account;
mod directory;
mod file;
mod siblings;
mod tenant;
mod token_counts;

pub(crate) use self::{
    account::{Account, PeerRequests, SpentTotals, TenantReport},
    directory::{Directory, Tenants},
    tenant::{OpenRequest, Tenant},
    token_counts::{CountedBy, Tokens},
};
