//! A cgroup made for one run, so that a `sock_ops` program sees no other process.

use std::{ffi::OsStr, fs, io, path::PathBuf, process::Command};

pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn new() -> io::Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let mount = mounts
            .lines()
            .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
                [_, path, "cgroup2", ..] => Some(PathBuf::from(path)),
                _ => None,
            });
        let name = format!("pdproxy-test-{:016x}", fastrand::u64(..));
        let path = mount.ok_or(io::ErrorKind::NotFound)?.join(name);
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    /// A command that joins this cgroup and then becomes `program`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ > "$0" && exec "$@""#]);
        command.arg(self.0.join("cgroup.procs")).arg(program);
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
