"""A registry in the guest, with the release's images and one for simulated workers."""

import hashlib
import json
import re
import shutil
from pathlib import Path

from ..guest import DIST, HERE, passed, run, start, until
from ..network import HEAD
from ..traffic import Server

REGISTRY = f"{HEAD}:5000"
WORKER_IMAGE = f"{REGISTRY}/worker:1"


def version() -> str:
    return next(DIST.glob("pdproxy-sidecar-*-image-x86_64.tar")).name.split("-")[2]


def push(source: str, name: str) -> None:
    run(f"skopeo copy --dest-tls-verify=false {source} docker://{name}")


def build_worker_image() -> Path:
    """It has what the chart's examples need. By default it only waits, as a sandbox must."""
    home = Path("/tmp/worker")
    programs = ["/usr/local/bin/pdproxy-sim", "/bin/bash", "/bin/curl", "/bin/grep", "/bin/sleep"]
    libraries = set(re.findall(r"(/\S+) \(0x", run(f"ldd {' '.join(programs)}")))
    run(f"mkdir -p {home}/files; cp --parents {' '.join([*programs, *libraries])} {home}/files")
    shutil.copy(HERE / "vllm", home / "files/bin")
    run(f"tar --create --file {home}/layer.tar --directory {home}/files .")
    digest = hashlib.sha256((home / "layer.tar").read_bytes()).hexdigest()
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin:/bin"], "Cmd": ["sleep", "infinity"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    (home / "config.json").write_text(json.dumps(config))
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"]}]
    (home / "manifest.json").write_text(json.dumps(manifest))
    run(f"cd {home}; tar --create --file image.tar manifest.json config.json layer.tar")
    return home / "image.tar"


def push_all() -> None:
    settings = {
        "version": "0.1",
        "http": {"addr": REGISTRY},
        "storage": {"filesystem": {"rootdirectory": "/var/lib/docker-registry"}},
    }
    Path("/etc/registry.json").write_text(json.dumps(settings))
    start("registry", "docker-registry serve /etc/registry.json")
    until("the registry answers", lambda: Server(REGISTRY).status("GET /v2/") == 200)
    for name in ("pdproxy", "pdproxy-sidecar"):
        image = f"{REGISTRY}/{name}:{version()}"
        push(f"oci-archive:{DIST}/{name}-{version()}-image-x86_64.tar", image)
        # An upgrade goes from one of these tags to the other.
        push(f"--src-tls-verify=false docker://{image}", f"{REGISTRY}/{name}:next")
    push(f"docker-archive:{build_worker_image()}", WORKER_IMAGE)
    passed("skopeo pushes both images to a registry")
