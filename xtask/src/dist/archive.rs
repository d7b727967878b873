//! Writes tar archives that do not depend on who builds them, or when. Every entry belongs to root
//! and has the last commit's time, so no privilege is needed.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tar::{Builder, EntryType, Header};

use crate::shell::{command, output, run};

pub const PLAIN: u32 = 0o644;
pub const EXECUTABLE: u32 = 0o755;

pub struct Archive {
    builder: Builder<Vec<u8>>,
    folders: BTreeSet<PathBuf>,
    time: u64,
}

impl Archive {
    pub fn new() -> Result<Self> {
        Ok(Self::dated(last_commit("%ct")?.parse()?))
    }

    fn dated(time: u64) -> Self {
        Self {
            builder: Builder::new(Vec::new()),
            folders: BTreeSet::new(),
            time,
        }
    }

    pub fn file(&mut self, path: impl AsRef<Path>, mode: u32, bytes: &[u8]) -> Result<()> {
        let mut header = self.header(path.as_ref(), EntryType::Regular, mode)?;
        header.set_size(bytes.len() as u64);
        Ok(self.builder.append_data(&mut header, path, bytes)?)
    }

    /// Adds a program that has file capabilities, given as the kernel stores them.
    pub fn capable_program(&mut self, path: &str, capabilities: &[u8], bytes: &[u8]) -> Result<()> {
        // An attribute belongs to the next entry, which must not be one of the file's folders.
        self.parents(Path::new(path))?;
        let attribute = ("SCHILY.xattr.security.capability", capabilities);
        self.builder.append_pax_extensions([attribute])?;
        self.file(path, EXECUTABLE, bytes)
    }

    pub fn link(&mut self, path: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let mut header = self.header(path.as_ref(), EntryType::Symlink, 0o777)?;
        Ok(self.builder.append_link(&mut header, path, to)?)
    }

    /// Does nothing if the folder has been added.
    pub fn folder(&mut self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        let path = path.as_ref();
        if path != Path::new("") && self.folders.insert(path.to_owned()) {
            let mut header = self.header(path, EntryType::Directory, mode)?;
            self.builder.append_data(&mut header, path, &[][..])?;
        }
        Ok(())
    }

    /// Adds a file or a link, or a folder with all that is in it, as `path`.
    pub fn copy(&mut self, path: impl AsRef<Path>, source: &Path) -> Result<()> {
        let path = path.as_ref();
        let about = fs::symlink_metadata(source);
        let about = about.with_context(|| format!("cannot read {}", source.display()))?;
        if about.is_symlink() {
            return self.link(path, fs::read_link(source)?);
        }
        if about.is_file() {
            let is_program = about.permissions().mode() & 0o100 != 0;
            let mode = if is_program { EXECUTABLE } else { PLAIN };
            return self.file(path, mode, &fs::read(source)?);
        }
        self.folder(path, EXECUTABLE)?;
        for child in sorted_files(source)? {
            self.copy(path.join(child.strip_prefix(source)?), &child)?;
        }
        Ok(())
    }

    pub fn save(self, path: &Path) -> Result<()> {
        Ok(fs::write(path, self.builder.into_inner()?)?)
    }

    fn parents(&mut self, path: &Path) -> Result<()> {
        path.parent()
            .map_or(Ok(()), |parent| self.folder(parent, EXECUTABLE))
    }

    fn header(&mut self, path: &Path, kind: EntryType, mode: u32) -> Result<Header> {
        self.parents(path)?;
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(self.time);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        Ok(header)
    }
}

/// Replaces the file with a compressed one, and returns that.
pub fn gzip(path: &Path) -> Result<PathBuf> {
    run(command("gzip").args(["--no-name", "--force"]).arg(path))?;
    Ok(path.with_added_extension("gz"))
}

pub fn last_commit(format: &str) -> Result<String> {
    output(command("git").args(["log", "-1", &format!("--format={format}")]))
}

pub fn sorted_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let files = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()));
    let mut files = (files?.map(|file| Ok(file?.path()))).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_come_first_and_once_and_capabilities_stay_with_their_file() {
        let mut archive = Archive::dated(7);
        archive.capable_program("a/b/run", b"\x01", b"x").unwrap();
        archive.file("a/text", PLAIN, b"y").unwrap();
        archive.link("c/link", "/a/text").unwrap();
        let bytes = archive.builder.into_inner().unwrap();

        let mut reader = tar::Archive::new(&bytes[..]);
        let entries = reader.entries().unwrap().map(|entry| {
            let mut entry = entry.unwrap();
            let attributes = entry.pax_extensions().unwrap().map_or(0, Iterator::count);
            let header = entry.header();
            assert_eq!((header.uid().unwrap(), header.mtime().unwrap()), (0, 7));
            let (path, mode) = (entry.path().unwrap(), header.mode().unwrap());
            format!("{} {mode:o} {attributes}", path.display())
        });
        assert_eq!(
            entries.collect::<Vec<_>>().join(", "),
            "a 755 0, a/b 755 0, a/b/run 755 1, a/text 644 0, c 755 0, c/link 777 0"
        );
    }
}
