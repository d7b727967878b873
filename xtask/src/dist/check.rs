//! Installs each part of a release as its users would, in a folder outside the checkout, and has
//! `pdproxy-smoke` stream a completion through it. Root runs them as another user.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    archive::sorted_files,
    image::IMAGES,
    layer::{CAPABLE_PROXY, CERTIFICATES, PROXY, USER},
    release::{Arch, CHECKSUMS, MANYLINUX, Part, VERSION, out_dir},
    tarball::{COMPLETIONS, MAN_PAGES, UNIT},
};
use crate::shell::{self, cargo, command, output, root, target_dir};

const TRAINER: &str = "\
import sys
from vllm_router.launch_router import launch_router, parse_router_args
launch_router(parse_router_args(sys.argv[1:]))
";

pub fn run(arches: &[Arch], wants: impl Fn(Part) -> bool) -> Result<()> {
    shell::run(&mut cargo(
        "build --locked --package pdproxy-testkit --bin pdproxy-smoke",
    ))?;
    let folder = tempfile::tempdir()?;
    let home = Home::new(folder.path())?;
    if [Part::Wheels, Part::Tarball, Part::Images, Part::Chart].map(&wants) != [false; 4] {
        home.download()?;
    }
    for &arch in arches {
        if wants(Part::Wheels) {
            home.check_wheels(arch)?;
        }
        if wants(Part::Tarball) {
            home.check_tarball(arch)?;
        }
        if wants(Part::Images) {
            home.check_images(arch)?;
        }
    }
    if wants(Part::Chart) {
        home.check_chart()?;
    }
    if wants(Part::Git) {
        home.check_cargo_install()?;
    }
    Ok(())
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The home folder of a user who has the system's programs and no Rust. Commands are given as one
/// line, whose paths are relative to this folder and so have no spaces.
struct Home(PathBuf);

impl Home {
    fn new(folder: &Path) -> Result<Self> {
        fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
        if is_root() {
            chown(folder, Some(USER), Some(USER))?;
        }
        Ok(Self(folder.to_owned()))
    }

    /// A command that keeps the caller's privileges.
    fn command(&self, line: &str) -> Command {
        let home = self.0.display();
        let mut command = command("env");
        command
            .args(["--ignore-environment", &format!("HOME={home}")])
            .arg(format!(
                "PATH={home}/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            ))
            .args(line.split_whitespace())
            .current_dir(&self.0);
        command
    }

    fn as_user(&self, line: &str) -> Command {
        if !is_root() {
            return self.command(line);
        }
        self.command(&format!(
            "setpriv --reuid={USER} --regid={USER} --clear-groups {line}"
        ))
    }

    fn run(&self, line: &str) -> Result<String> {
        output(&mut self.as_user(line)).with_context(|| format!("`{line}` failed"))
    }

    fn serves(&self, what: &str, proxy: &Command) -> Result<()> {
        let mut smoke = command(target_dir().join("debug/pdproxy-smoke"));
        let is_sidecar = proxy
            .get_args()
            .any(|word| Path::new(word).ends_with("pd-sidecar"));
        smoke.args(is_sidecar.then_some("--sidecar"));
        smoke.arg(proxy.get_program()).args(proxy.get_args());
        let report = output(smoke.current_dir(&self.0));
        let report = report.with_context(|| format!("{what} does not serve"))?;
        println!("ok: {what} {report}");
        Ok(())
    }

    fn download(&self) -> Result<()> {
        for file in sorted_files(&out_dir()).context("run `cargo xtask dist` first")? {
            let copy = self.0.join(file.strip_prefix(out_dir())?);
            fs::copy(&file, &copy)?;
            fs::set_permissions(copy, fs::Permissions::from_mode(0o644))?;
        }
        self.run(&format!("sha256sum --check --strict {CHECKSUMS}"))?;
        println!("ok: {CHECKSUMS}");
        Ok(())
    }

    fn check_wheels(&self, arch: Arch) -> Result<()> {
        let install = "pip install --no-index --find-links .";
        self.run("python3 -m venv --clear venv")?;
        if !arch.is_host() {
            let platform = format!("--platform {MANYLINUX}_{}", arch.name);
            self.run(&format!(
                "{install} {platform} --only-binary :all: --target foreign pdproxy"
            ))?;
            let line = emulated(arch, None, "foreign/bin/pdproxy");
            return self.serves(&arch.wheel(), &self.as_user(&line));
        }
        self.run(&format!("{install} pdproxy"))?;
        self.serves(&arch.wheel(), &self.as_user("pdproxy"))?;

        self.run(&format!("{install} pdproxy-vllm-router"))?;
        for launcher in ["vllm-router", "python -m vllm_router.launch_router"] {
            // Launchers also name an environment's programs without activating it.
            let inactive = format!("env PATH=/usr/bin:/bin venv/bin/{launcher}");
            self.serves(&format!("`{launcher}`"), &self.as_user(&inactive))?;
            let refused = self.as_user(launcher).arg("--no-such-flag").output()?;
            ensure!(refused.status.code() == Some(2), "{launcher}: {refused:?}");
        }
        let trainer = self.0.join("trainer.py");
        fs::write(&trainer, TRAINER)?;
        fs::set_permissions(trainer, fs::Permissions::from_mode(0o644))?;
        let inactive = self.as_user("env PATH=/usr/bin:/bin venv/bin/python trainer.py");
        self.serves("`launch_router`", &inactive)
    }

    fn check_tarball(&self, arch: Arch) -> Result<()> {
        let top = arch.tarball_stem();
        self.run(&format!("tar --extract --file {top}.tar.gz"))?;
        let completions = COMPLETIONS.map(|(_, path)| (path.to_owned(), "worker-config"));
        let others = [
            (UNIT.to_owned(), "ExecStart=/usr/local/bin/pdproxy"),
            (format!("{MAN_PAGES}/pdproxy.1"), "connector"),
            (format!("{MAN_PAGES}/pdproxy-drain.1"), "wait"),
        ];
        for (path, text) in completions.into_iter().chain(others) {
            self.run(&format!("grep --fixed-strings {text} {top}/{path}"))?;
        }
        let line = emulated(arch, None, &format!("{top}/bin/pdproxy"));
        self.serves(&format!("{top}.tar.gz"), &self.as_user(&line))
    }

    fn check_images(&self, arch: Arch) -> Result<()> {
        for (name, entry_point) in IMAGES {
            let (file, bundle) = (arch.image(name), format!("{name}-{}", arch.name));
            let process = self.unpack_image(&file, &bundle)?;
            ensure!(
                process["args"] == serde_json::json!([entry_point])
                    && process["user"]["uid"] == USER,
                "{file} would start {process}"
            );
            let rootfs = format!("{bundle}/rootfs");
            self.run(&format!("grep BEGIN.CERTIFICATE {rootfs}/{CERTIFICATES}"))?;
            // Only root can give an unpacked file its capabilities.
            if is_root() {
                let found =
                    self.run(&format!("getcap {rootfs}/{CAPABLE_PROXY} {rootfs}/{PROXY}"))?;
                let wanted = format!("{rootfs}/{CAPABLE_PROXY} cap_net_admin,cap_bpf=ep");
                ensure!(found == wanted, "{file} has the capabilities {found:?}");
            }
            if !arch.is_host() {
                let inside =
                    |program| emulated(arch, Some(&rootfs), &format!("{rootfs}/{program}"));
                self.run(&inside("bin/sleep 0"))?;
                self.serves(&file, &self.as_user(&inside(PROXY)))?;
                continue;
            }
            let inside = |program| self.in_image(&rootfs, &process, program);
            shell::run(&mut inside("sleep 0")).context("the chart's preStop hook would fail")?;
            // A runtime mounts this file, and a sidecar finds its worker by it.
            fs::write(
                self.0.join(&rootfs).join("etc/hosts"),
                "127.0.0.1 localhost\n",
            )?;
            self.serves(&file, &inside(entry_point))?;
        }
        Ok(())
    }

    /// umoci shares no code with what wrote the image, and checks every digest. Returns the process
    /// that a runtime would start.
    fn unpack_image(&self, file: &str, bundle: &str) -> Result<Value> {
        let layout = format!("{bundle}-layout");
        self.run(&format!(
            "tar --extract --one-top-level={layout} --file {file}"
        ))?;
        let rootless = if is_root() { "" } else { "--rootless" };
        let unpack = format!("umoci unpack {rootless} --image {layout}:{VERSION} {bundle}");
        shell::run(&mut self.command(&unpack)).context("umoci is missing, or refuses the image")?;
        let bundle = self.0.join(bundle);
        fs::set_permissions(&bundle, fs::Permissions::from_mode(0o755))?;
        let mut config: Value = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
        Ok(config["process"].take())
    }

    /// Runs a program with only the image's files, variables and user.
    fn in_image(&self, rootfs: &str, process: &Value, program: &str) -> Command {
        let user = if is_root() {
            format!("--setuid={USER} --setgid={USER}")
        } else {
            format!("--map-user={USER} --map-group={USER}")
        };
        let variables = process["env"].as_array().into_iter().flatten();
        let mut command = self.command("env --ignore-environment");
        command
            .args(variables.filter_map(Value::as_str))
            .args(format!("unshare {user} --root={rootfs} {program}").split(' '));
        command
    }

    fn check_chart(&self) -> Result<()> {
        let chart = format!("pdproxy-{VERSION}.tgz");
        let rendered = output(command("helm").arg("template").arg(self.0.join(&chart)))?;
        let image = format!("image: \"pdproxy:{VERSION}\"");
        ensure!(rendered.contains(&image), "{chart} lacks {image}");
        println!("ok: {chart} renders, with this release's image");
        Ok(())
    }

    /// The caller compiles it, because the other user may be unable to read the toolchain.
    fn check_cargo_install(&self) -> Result<()> {
        let mut install = cargo("install --locked pdproxy --root cargo --git");
        install
            .arg(format!("file://{}", root().display()))
            .arg("--target-dir")
            .arg(target_dir().join("dist-install"));
        shell::run(install.current_dir(&self.0))?;
        self.serves("`cargo install --git`", &self.as_user("cargo/bin/pdproxy"))
    }
}

/// Puts qemu before a foreign program. Its libraries are Debian's for cross-building by default.
fn emulated(arch: Arch, libraries: Option<&str>, line: &str) -> String {
    if arch.is_host() {
        return line.to_owned();
    }
    let debians = format!("/usr/{}-linux-gnu", arch.name);
    let libraries = libraries.unwrap_or(&debians);
    format!("qemu-{} -L {libraries} {line}", arch.name)
}
