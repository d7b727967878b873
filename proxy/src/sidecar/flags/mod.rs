//! The command line of `pdproxy sidecar`, which is that of llm-d's routing sidecar.
//!
//! `arguments.rs` gathers the flags from their three sources, and `translate.rs` turns them into the
//! proxy's own `Config`. What the proxy has no flag for goes into `SidecarSettings`.

mod arguments;
mod declared;
mod proxy_flags;
#[cfg(test)]
mod tests;
mod translate;

pub(crate) use self::{arguments::definition, translate::load};
