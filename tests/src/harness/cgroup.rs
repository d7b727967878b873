//! A cgroup made for one run, so that a `sock_ops` program sees no other process.

use std::{
    env,
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

/// Names the cgroup in which this program was run again.
const ENCLOSING: &str = "TEST_CGROUP";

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
        let path = Self::enclosing()
            .or(mount)
            .ok_or(io::ErrorKind::NotFound)?
            .join(name);
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Runs this program again in the cgroup. Simulated workers are its threads, so only that puts them there.
    pub fn run_again(
        &self,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> io::Result<Command> {
        let mut command = self.command(env::current_exe()?);
        command.args(arguments).env(ENCLOSING, &self.0);
        Ok(command)
    }

    /// Present in a program that was [run again](Self::run_again). New cgroups are then made within it.
    pub fn enclosing() -> Option<PathBuf> {
        env::var_os(ENCLOSING).map(PathBuf::from)
    }

    /// The proxy's flags for redirecting within that cgroup.
    pub fn redirect_flags() -> Option<String> {
        Some(format!(
            "--ebpf require --ebpf-redirect-cgroup {}",
            Self::enclosing()?.display()
        ))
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
