//! vllm-router reads some environment variables that have no counterpart here. The proxy warns
//! about each one that is set. It refuses to start if one asks for clients' keys to be checked,
//! because it would otherwise serve clients that vllm-router turned away.

use std::{
    env,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};

use super::compat::USE_A_CLIENT_KEY;

const VALIDATION_URLS: &str = "API_KEY_VALIDATION_URLS";
const MAX_ENV_FILE: u64 = 1 << 20;

/// Fails if a refused variable is set, and otherwise returns a warning for each that has no effect.
/// `lacks_worker_key` says that the fleet is disaggregated and has no `--api-key`.
pub(super) fn check(lacks_worker_key: bool) -> Result<Vec<String>> {
    // As in vllm-router, a variable that is set overrides the file even if it is empty.
    if let Some(urls) = env::var_os(VALIDATION_URLS) {
        if names_a_url(&urls.to_string_lossy()) {
            bail!("{VALIDATION_URLS} is not supported: {USE_A_CLIENT_KEY}")
        }
    } else if let Some(path) = nearest_env_file().filter(|path| sets_validation_urls(path)) {
        let path = path.display();
        bail!("{VALIDATION_URLS} in {path} is not supported: {USE_A_CLIENT_KEY}")
    }
    let set = env::vars_os().filter(|(_, value)| !value.is_empty());
    let warnings = set.filter_map(|(name, _)| {
        let name = name.to_str()?;
        let reason = why_unused(name, lacks_worker_key)?;
        Some(format!("{name} has no effect: {reason}"))
    });
    Ok(warnings.collect())
}

fn why_unused(name: &str, lacks_worker_key: bool) -> Option<&'static str> {
    const NO_TOKENIZER: &str = "the proxy does not tokenize prompts";
    Some(match name {
        "OPENAI_API_KEY" if lacks_worker_key => "the key for workers is --api-key",
        "RUST_LOG" => "the level is set by --log-level",
        "VLLM_ROUTER_STAGES" => "timings are in the metrics and in --access-log",
        "VLLM_ROUTER_MODEL" | "VLLM_ROUTER_TOKENIZER" => NO_TOKENIZER,
        _ if name.starts_with("VLLM_ROUTER_L0_") || name.starts_with("VLLM_ROUTER_L1_") => {
            NO_TOKENIZER
        }
        _ => return None,
    })
}

fn names_a_url(list: &str) -> bool {
    list.contains(|c: char| !c.is_whitespace() && !",'\"".contains(c))
}

/// vllm-router's Rust binary loads the first `.env` that it finds in or above its working directory.
fn nearest_env_file() -> Option<PathBuf> {
    let folder = env::current_dir().ok()?;
    let mut candidates = folder.ancestors().map(|folder| folder.join(".env"));
    candidates.find(|path| path.is_file())
}

/// A file that cannot be read sets nothing, in vllm-router as well.
fn sets_validation_urls(path: &Path) -> bool {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(MAX_ENV_FILE).read_to_end(&mut bytes));
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.trim_start_matches('\u{feff}').lines();
    lines
        .filter_map(|line| line.split_once('='))
        .any(|(name, value)| {
            name.trim().trim_start_matches("export").trim() == VALIDATION_URLS && names_a_url(value)
        })
}
