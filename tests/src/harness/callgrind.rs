//! Counts the proxy's instructions. Unlike its times, they do not depend on what else the machine does.

use std::{ffi::OsStr, fs, process::Command};

use rustix::process::Signal;
use tempfile::TempDir;

use super::Proxy;

pub struct Callgrind(TempDir);

#[derive(Debug, Default)]
pub struct Instructions {
    pub shard: f64,
    /// Those of all other threads, except the control thread.
    pub helpers: f64,
}

impl Callgrind {
    /// Also returns the command that runs this binary under it, with one shard.
    pub fn of(binary: impl AsRef<OsStr>) -> (Self, Command) {
        let folder = tempfile::tempdir().expect("a folder");
        let output = format!("--callgrind-out-file={}/counts", folder.path().display());
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["--tool=callgrind", "--quiet", &output]);
        valgrind.args(["--separate-threads=yes", "--compress-strings=no"]);
        valgrind
            .arg(binary)
            .args(["--ebpf", "off", "--shards", "1"]);
        (Self(folder), valgrind)
    }

    /// Stops the proxy, since the counts are written only then.
    pub async fn count(self, proxy: &mut Proxy) -> Instructions {
        proxy.process.signal(Signal::TERM);
        assert!(proxy.process.exit().await.success());
        let mut counts = Instructions::default();
        for file in fs::read_dir(self.0.path()).expect("the folder") {
            let file = file.expect("a file").path();
            let text = fs::read_to_string(&file).expect("text");
            let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
            let total = total.map_or(0.0, |total| total.parse().expect("a number"));
            match (file.ends_with("counts-01"), text.contains("hyper::proto")) {
                (true, _) => {}
                (false, true) => counts.shard += total,
                (false, false) => counts.helpers += total,
            }
        }
        assert!(counts.shard > 0.0, "callgrind counted nothing");
        counts
    }
}
