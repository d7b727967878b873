//! Running the proxy from files: its configuration, and the state that outlasts a crash.

mod config_file;
mod reloads;
mod state_file;

use std::{fs, path::PathBuf};

/// A folder with a configuration file.
pub struct ConfigFile(tempfile::TempDir);

impl ConfigFile {
    pub fn new(text: &str) -> Self {
        let file = Self(tempfile::tempdir().unwrap());
        file.write(text);
        file
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, text: &str) {
        fs::write(self.beside("next"), text).unwrap();
        fs::rename(self.beside("next"), self.beside("pdproxy.toml")).unwrap();
    }

    pub fn flag(&self) -> String {
        format!("--config {}", self.beside("pdproxy.toml").display())
    }
}
