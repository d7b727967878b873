"""Runs one deployment's checks, and says on the console whether they passed."""

import os
import sys
from pathlib import Path

from . import kubernetes, slurm, systemd
from .guest import LOGS, run, start
from .traffic import start_reference

CHECKS = {"systemd": systemd.check, "slurm": slurm.check, "kubernetes": kubernetes.check}


def main(name: str) -> None:
    if "-m deployments" not in Path("/proc/cmdline").read_text():
        sys.exit("these checks change the machine, so run them by `cargo xtask deployments`")
    os.environ["PATH"] += ":/mnt/kubernetes"
    os.environ["HOME"] = "/root"
    # Under emulation, memory is cheaper than Go's garbage collection.
    os.environ["GOGC"] = "400"
    run("install /mnt/tools/pdproxy-sim /usr/local/bin")
    run("systemctl start dbus")
    start("journal", "journalctl --follow --lines all --output short-monotonic")
    start_reference()
    try:
        CHECKS[name]()
    finally:
        run(f"ps -e --forest -o pid,user,time,args > {LOGS}/processes.log")
    print(f"deployments: {name} passed")


main(sys.argv[1])
