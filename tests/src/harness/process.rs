//! A child process whose output is kept, and which dies with its handle.

use std::{
    fs,
    io::{BufRead, BufReader, pipe},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_getcpu, sched_setaffinity},
};

use super::eventually;

/// When the output grows past this, its older half is dropped.
const MAX_LINES: usize = 20_000;

pub struct Process {
    child: Child,
    lines: Arc<Mutex<Vec<String>>>,
    reader: JoinHandle<()>,
}

impl Process {
    pub fn start(mut command: Command) -> Self {
        let (output, writer) = pipe().expect("a pipe");
        command
            .stdin(Stdio::null())
            .stdout(writer.try_clone().expect("a descriptor"))
            .stderr(writer);
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let lines = Arc::new(Mutex::new(Vec::new()));
        let kept = lines.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                let mut kept = kept.lock().unwrap();
                if kept.len() == MAX_LINES {
                    kept.drain(..MAX_LINES / 2);
                }
                kept.push(line);
            }
        });
        Self {
            child,
            lines,
            reader,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        self.lines.lock().unwrap().join("\n")
    }

    pub async fn logs(&self, text: &str) {
        eventually(&format!("the log says {text:?}"), async || {
            self.log().contains(text)
        })
        .await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the child has not been reaped");
    }

    /// Returns once every thread has stopped, which is some time after the signal.
    pub async fn pause(&self) {
        self.signal(Signal::STOP);
        eventually("the process has stopped", async || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.id())).expect("it is there");
            let mut states = threads
                .flatten()
                .flat_map(|thread| fs::read_to_string(thread.path().join("status")));
            states.all(|status| status.contains("State:\tT"))
        })
        .await;
    }

    /// Threads that start later inherit this.
    pub fn confine_to_one_core(&self) {
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).expect("the process lives");
        for thread in threads.flatten() {
            let id = thread
                .file_name()
                .to_string_lossy()
                .parse()
                .expect("a number");
            // A helper may have ended since it was listed.
            let _ = sched_setaffinity(Pid::from_raw(id), &core);
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.child
            .try_wait()
            .expect("the child can be waited for")
            .is_none()
    }

    /// Waits for the process to end, and for the last of its output.
    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process exits", async || {
            !self.is_running() && self.reader.is_finished()
        })
        .await;
        self.child.wait().expect("it has exited")
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id()))
            .expect("the process lives")
            .count()
    }

    /// Time on a CPU, of all threads, in user space and in the kernel.
    pub fn cpu_time(&self) -> Duration {
        self.cpu_time_of("")
    }

    /// The same, of the threads whose name starts with `prefix`.
    pub fn cpu_time_of(&self, prefix: &str) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).expect("the process lives");
        let nanos = threads.filter_map(|thread| {
            let path = thread.ok()?.path();
            fs::read_to_string(path.join("comm"))
                .ok()
                .filter(|name| name.starts_with(prefix))?;
            let stat = fs::read_to_string(path.join("schedstat")).ok()?;
            stat.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(nanos.sum())
    }

    /// A size from `/proc/PID/status`, such as `VmRSS`, in bytes.
    pub fn memory(&self, field: &str) -> u64 {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.id())).expect("the process lives");
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix(field))
            .expect("a known field");
        line.trim_matches(|c: char| !c.is_ascii_digit())
            .parse::<u64>()
            .expect("a number")
            * 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let lines = self.lines.lock().unwrap();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("the output of process {} ends:\n{tail}", self.id());
        }
    }
}
