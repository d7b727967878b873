//! Reads the configuration, the keys, the certificates and the tenants file again, on SIGHUP and when they change.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use metrics::gauge;
use tokio::{signal::unix::Signal, task::spawn_blocking, time::timeout};
use tracing::{info, warn};

use super::reconfigure;
use crate::{config::Config, observe::series, server::Server};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Kubernetes updates a Secret by turning a link to a new folder, so the inode counts too.
type Version = Vec<Option<(u64, u64, i64, i64)>>;

/// Files that are used together, or not at all.
pub(crate) struct FileSet {
    /// For the log, and then for the label.
    names: (&'static str, &'static str),
    paths: fn(&Config) -> Vec<PathBuf>,
    reload: fn(&Server) -> Result<()>,
    read: Version,
    seen: Version,
    /// Why the latest version is not in force.
    problem: Option<String>,
}

impl FileSet {
    /// Call this before the files are first read, so that no change goes unnoticed.
    pub fn all(config: &Config) -> Vec<Self> {
        let credentials = Self::new(
            ("the keys and certificates", "credentials"),
            config,
            |config| config.access.files().map(Into::into).collect(),
            |server| server.credentials.reload(&server.config()),
        );
        let tenants = config.tenancy.tenants_file.is_some().then(|| {
            let paths = |config: &Config| Vec::from_iter(config.tenancy.tenants_file.clone());
            Self::new(("the tenants", "tenants"), config, paths, |server| {
                let tenants = server.shared.scheduler.tenants.as_ref();
                tenants.map_or(Ok(()), |tenants| tenants.reload())
            })
        });
        let own = config.files.config.is_some().then(|| {
            gauge!(series::TAKEOVER_NEEDED).set(0);
            let paths = |config: &Config| Vec::from_iter(config.files.config.clone());
            let mut set = Self::new(
                ("the settings in --config", "config"),
                config,
                paths,
                reconfigure::reload,
            );
            // It was read before this was called.
            if !config.is_current() {
                set.read.clear();
            }
            set
        });
        own.into_iter()
            .chain([credentials])
            .chain(tenants)
            .collect()
    }

    fn new(
        names: (&'static str, &'static str),
        config: &Config,
        paths: fn(&Config) -> Vec<PathBuf>,
        reload: fn(&Server) -> Result<()>,
    ) -> Self {
        gauge!(series::RELOAD_FAILED, "files" => names.1).set(0);
        let version = version_of(&paths(config));
        Self {
            names,
            paths,
            reload,
            read: version.clone(),
            seen: version,
            problem: None,
        }
    }

    /// A change is taken only once two looks agree, so that no file is read half-written.
    fn check(&mut self, server: &Server, is_hangup: bool) {
        let before = std::mem::replace(&mut self.seen, version_of(&(self.paths)(&server.config())));
        // What was refused is tried again, since the file or the group that it lacks may turn up.
        let is_retry = !is_hangup && self.seen == self.read;
        if (!is_hangup && self.seen != before) || (is_retry && self.problem.is_none()) {
            return;
        }
        self.read.clone_from(&self.seen);
        let (what, label) = self.names;
        let cause = if is_hangup {
            "SIGHUP"
        } else {
            "a file changed"
        };
        let problem = (self.reload)(server)
            .err()
            .map(|error| format!("{error:#}"));
        gauge!(series::RELOAD_FAILED, "files" => label).set(u8::from(problem.is_some()));
        match &problem {
            None => info!("{cause}: {what} were read again"),
            Some(_) if is_retry && problem == self.problem => {}
            Some(problem) => warn!("{cause}: {what} stay as they were: {problem}"),
        }
        self.problem = problem;
    }
}

fn version_of(paths: &[PathBuf]) -> Version {
    let version = |path| {
        let file = fs::metadata(path).ok().filter(|file| file.is_file())?;
        Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    };
    paths.iter().map(version).collect()
}

/// A helper thread does the reading, because a network file system may hang.
pub(crate) async fn run(mut sets: Vec<FileSet>, mut hangups: Signal, server: Arc<Server>) {
    loop {
        let is_hangup = timeout(LOOK_EVERY, hangups.recv()).await.is_ok();
        if !is_hangup && sets.iter().all(|set| set.seen.is_empty()) {
            continue;
        }
        let server = server.clone();
        let checked = spawn_blocking(move || {
            for set in &mut sets {
                set.check(&server, is_hangup);
            }
            sets
        });
        let Ok(returned) = checked.await else { return };
        sets = returned;
    }
}
