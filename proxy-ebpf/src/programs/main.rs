//! pdproxy's kernel programs. After an edit, run `cargo xtask build-ebpf` and commit the object:
//! the proxy embeds it, so that only those who change this code need LLVM.
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has no stable atomics")]
#![expect(
    unsafe_code,
    reason = "map values and contexts are raw kernel pointers"
)]

mod atomic;
mod guard;
mod load;
mod packet;
mod pinning;
mod redirect;
mod traffic;

/// The verifier rejects any program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// No program calls a helper that the kernel reserves for GPL code.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 11] = *b"Apache-2.0\0";
