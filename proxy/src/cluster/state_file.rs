//! Keeps in `--state-file` what the proxy could not learn again after a crash.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail};
use metrics::gauge;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::{
    sync::Mutex,
    task::spawn_blocking,
    time::{Instant, timeout},
};
use tracing::error;

use super::state::State;
use crate::{fleet::Fleet, observe::series, util::hash};

const VERSION: u32 = 1;

/// Workers' counters change all the time, so they alone cause a write only this often.
const COUNTERS_EVERY: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    state: T,
}

pub(crate) struct StateFile {
    path: PathBuf,
    /// The hash of what was last written, apart from counters, and when that was.
    written: Arc<Mutex<Option<(u64, Instant)>>>,
}

fn parse(bytes: &[u8]) -> Result<State> {
    #[derive(Deserialize)]
    struct Version {
        version: u32,
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    match serde_json::from_slice::<Version>(bytes)?.version {
        VERSION => serde_json::from_slice::<State>(bytes)?.checked(),
        other => bail!("it has version {other}, and this release reads {VERSION}"),
    }
}

/// Why a start would not use the file, if it exists.
pub(crate) fn problem_with(path: &Path) -> Option<String> {
    let problem = match fs::read(path) {
        Ok(bytes) => parse(&bytes).err()?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        Err(error) => error.into(),
    };
    Some(format!(
        "--state-file {} cannot be used: {problem:#}",
        path.display()
    ))
}

fn folder_of(path: &Path) -> &Path {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    folder.unwrap_or(Path::new("."))
}

/// After a crash at any point, the path has either its old contents or the new.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut new = NamedTempFile::new_in(folder_of(path))?;
    new.write_all(bytes)?;
    new.as_file().sync_all()?;
    new.persist(path)?;
    File::open(folder_of(path))?.sync_all()
}

impl StateFile {
    /// Fails if nothing could be saved there.
    pub fn open(path: &Path) -> Result<Self> {
        NamedTempFile::new_in(folder_of(path))
            .with_context(|| format!("--state-file: cannot write beside {}", path.display()))?;
        gauge!(series::STATE_FILE_FAILED, "operation" => "read").set(0);
        Ok(Self {
            path: path.to_owned(),
            written: Arc::default(),
        })
    }

    /// A file that is damaged is renamed, and none of it is used.
    pub fn read(&self) -> Result<State> {
        let path = self.path.display();
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(State::default()),
            read => read.with_context(|| format!("--state-file {path}"))?,
        };
        parse(&bytes).or_else(|problem| {
            let aside = format!("{path}.unusable-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_millis());
            fs::rename(&self.path, &aside).with_context(|| format!("--state-file: cannot set {path} aside"))?;
            gauge!(series::STATE_FILE_FAILED, "operation" => "read").set(1);
            error!("--state-file {path} is now {aside}, and no drain, weight or restart is remembered: {problem:#}");
            Ok(State::default())
        })
    }

    /// Returns once the file is current. A helper thread does the work, because a network file system may hang.
    pub async fn save(&self, state: impl FnOnce() -> State + Send + 'static) -> Result<()> {
        let save = async {
            let (mut written, path) = (self.written.clone().lock_owned().await, self.path.clone());
            let write = move || {
                let state = state();
                let gist = hash::of(&serde_json::to_vec(&state.without_counters())?);
                if written.is_none_or(|(old, at)| old != gist || at.elapsed() > COUNTERS_EVERY) {
                    replace(
                        &path,
                        &serde_json::to_vec(&Versioned {
                            version: VERSION,
                            state,
                        })?,
                    )?;
                    *written = Some((gist, Instant::now()));
                }
                anyhow::Ok(())
            };
            spawn_blocking(write).await?
        };
        let result = timeout(WRITE_TIMEOUT, save)
            .await
            .context("the file system does not answer")
            .flatten();
        gauge!(series::STATE_FILE_FAILED, "operation" => "write").set(u8::from(result.is_err()));
        result.context("--state-file cannot be written")
    }

    pub async fn save_fleet(&self, fleet: &Arc<Fleet>) -> Result<()> {
        let fleet = fleet.clone();
        self.save(move || State::of(&fleet)).await
    }
}
