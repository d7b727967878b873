//! Finds this process's cgroup v2 directory, which may be mounted beside v1.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

pub(crate) fn own_directory() -> Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mountinfo")?;
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    locate(&mounts, &memberships).context("this process's cgroup v2 is not mounted")
}

fn locate(mounts: &str, memberships: &str) -> Option<PathBuf> {
    let own = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::"))?;
    mounts.lines().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        filesystem.strip_prefix("cgroup2 ")?;
        let mut fields = mount.split(' ').skip(3);
        let (subtree, mount_point) = (fields.next()?, fields.next()?);
        let below = Path::new(own).strip_prefix(subtree).ok()?;
        Some(Path::new(mount_point).join(below))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_v2_beside_v1_and_under_a_mounted_subtree() {
        let hybrid = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                      46 36 0:42 / /sys/fs/cgroup/unified rw shared:4 - cgroup2 cgroup2 rw";
        let found = locate(hybrid, "1:cpu:/other\n0::/jobs/7\n");
        assert_eq!(found, Some("/sys/fs/cgroup/unified/jobs/7".into()));

        let container = "9 8 0:42 /pods/a /sys/fs/cgroup ro - cgroup2 cgroup2 rw";
        assert_eq!(
            locate(container, "0::/pods/a/c"),
            Some("/sys/fs/cgroup/c".into())
        );
        assert_eq!(locate(container, "0::/pods/b"), None);
        assert_eq!(locate(hybrid, "1:cpu:/"), None);
    }
}
