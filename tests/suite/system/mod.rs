//! The process, and its use of the kernel.

pub mod kernel;
mod kernel_redirect;
mod process;
mod supervision;
mod system_calls;
mod xdp;
