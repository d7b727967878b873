//! Builds the tarball. It is laid out as a prefix, so that it can be unpacked into `/usr/local`.

use std::path::Path;

use anyhow::Result;

use super::{
    archive::{Archive, PLAIN, gzip},
    release::{Arch, NOTICES, emptied, out_dir, work_dir},
};
use crate::shell::{command, output, root, run};

pub const UNIT: &str = "lib/systemd/system/pdproxy.service";
pub const MAN_PAGES: &str = "share/man/man1";
pub const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/pdproxy"),
    ("fish", "share/fish/vendor_completions.d/pdproxy.fish"),
    ("zsh", "share/zsh/site-functions/_pdproxy"),
];

pub fn build(arch: Arch, notices: &str) -> Result<()> {
    let stem = arch.tarball_stem();
    let (top, mut archive) = (Path::new(&stem), Archive::new()?);
    archive.copy(top.join("bin/pdproxy"), &arch.binary())?;
    archive.copy(top.join(UNIT), &root().join("deploy/pdproxy.service"))?;

    let native = Arch::host()?.binary();
    for (shell, path) in COMPLETIONS {
        let script = output(command(&native).args(["completions", shell]))? + "\n";
        archive.file(top.join(path), PLAIN, script.as_bytes())?;
    }
    let pages = emptied(work_dir().join("man"))?;
    run(command(&native).arg("man-pages").arg(&pages))?;
    archive.copy(top.join(MAN_PAGES), &pages)?;

    let docs = top.join("share/doc/pdproxy");
    archive.copy(docs.join("LICENSE"), &root().join("LICENSE"))?;
    archive.file(docs.join(NOTICES), PLAIN, notices.as_bytes())?;

    let path = out_dir().join(format!("{stem}.tar"));
    archive.save(&path)?;
    gzip(&path).map(drop)
}
