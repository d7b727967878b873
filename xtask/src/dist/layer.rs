//! The one layer of both images: the proxy, and what the chart expects to find beside it.

use std::{fs, path::Path};

use anyhow::{Context, Result};

use super::{
    archive::{Archive, EXECUTABLE, PLAIN, sorted_files},
    debian,
    release::{Arch, NOTICES},
};
use crate::shell::root;

pub const USER: u32 = 65532;
pub const PROXY: &str = "usr/local/bin/pdproxy";
pub const CAPABLE_PROXY: &str = "usr/local/bin/pdproxy-ebpf";
pub const SIDECAR: &str = "app/pd-sidecar";
pub const CERTIFICATES: &str = "etc/ssl/certs/ca-certificates.crt";

/// The chart's `preStop` hook runs `sleep`. The others are for `kubectl exec`.
const BUSYBOX_PROGRAMS: [&str; 9] = [
    "cat", "env", "grep", "ls", "nslookup", "ps", "sh", "sleep", "wget",
];

pub fn build(arch: Arch, notices: &str) -> Result<Archive> {
    let mut layer = Archive::new()?;
    layer.folder("tmp", 0o1777)?;
    add_system(&mut layer, arch)?;

    let binary = fs::read(arch.binary())?;
    layer.file(PROXY, EXECUTABLE, &binary)?;
    // A process that is not root gets capabilities only if they are set on its binary, and such a binary
    // cannot run in a container that lacks them. So they are set on a copy, which a hard link would not be.
    layer.capable_program(CAPABLE_PROXY, &ebpf_capabilities(), &binary)?;
    layer.link(SIDECAR, format!("/{PROXY}"))?;

    let docs = Path::new("usr/share/doc/pdproxy");
    layer.copy(docs.join("LICENSE"), &root().join("LICENSE"))?;
    layer.file(docs.join(NOTICES), PLAIN, notices.as_bytes())?;
    Ok(layer)
}

/// Adds Debian's files, and those that its packages' scripts would have made.
fn add_system(layer: &mut Archive, arch: Arch) -> Result<()> {
    let files = debian::unpack(arch)?;
    let mut bundle = Vec::new();
    for certificate in sorted_files(&files.join("usr/share/ca-certificates/mozilla"))? {
        bundle.extend(fs::read(certificate)?.trim_ascii_end());
        bundle.push(b'\n');
    }
    // The tables of character sets alone are larger than the rest of glibc.
    let character_sets = format!("usr/lib/{}-linux-gnu/gconv", arch.name);
    for unused in [
        &character_sets,
        "usr/share/ca-certificates",
        "usr/share/man",
    ] {
        fs::remove_dir_all(files.join(unused)).with_context(|| format!("no {unused}"))?;
    }
    layer.copy("", &files)?;

    layer.file(CERTIFICATES, PLAIN, &bundle)?;
    let users = format!("root:x:0:0::/root:/bin/sh\npdproxy:x:{USER}:{USER}::/:/bin/sh\n");
    layer.file("etc/passwd", PLAIN, users.as_bytes())?;
    let groups = format!("root:x:0:\npdproxy:x:{USER}:\n");
    layer.file("etc/group", PLAIN, groups.as_bytes())?;
    layer.file("etc/nsswitch.conf", PLAIN, b"hosts: files dns\n")?;
    for program in BUSYBOX_PROGRAMS {
        layer.link(format!("bin/{program}"), "busybox")?;
    }
    Ok(())
}

/// `cap_bpf,cap_net_admin+ep` as a `struct vfs_cap_data`, which has the permitted and the
/// inheritable set for each half of the 64 capabilities.
fn ebpf_capabilities() -> Vec<u8> {
    const REVISION_2_EFFECTIVE: u32 = 0x0200_0001;
    const NET_ADMIN: u32 = 12;
    const BPF: u32 = 39;
    let words = [REVISION_2_EFFECTIVE, 1 << NET_ADMIN, 0, 1 << (BPF - 32), 0];
    words.map(u32::to_le_bytes).concat()
}
