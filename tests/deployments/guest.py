"""Running programs in the guest, and waiting for what they do."""

import shlex
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

CHECKOUT = Path("/mnt/checkout")
DIST = Path("/mnt/dist")
LOGS = Path("/mnt/logs")
HERE = Path(__file__).parent
# In seconds of the guest's clock.
PATIENCE = 240

T = TypeVar("T")


class Failed(Exception):
    """A command or a request failed, which `until` takes to mean "not yet"."""


def run(line: str, given: str = "") -> str:
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", line],
        input=given,
        text=True,
        capture_output=True,
        timeout=PATIENCE,
    )
    if done.returncode:
        raise Failed(f"`{line}` exited with {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout.strip()


def start(name: str, line: str) -> None:
    """Runs a program in the background, with a log that outlives the guest."""
    script = shlex.quote(f"exec {line} > {LOGS}/{name}.log 2>&1")
    run(f"systemd-run --unit check-{name} --setenv PATH --setenv GOGC bash -c {script}")


def until(what: str, look: Callable[[], T | None], every: float = 0.5) -> T:
    """Returns the first true value that `look` gives."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            if found := look():
                return found
            last = repr(found)
        except (Failed, OSError) as error:
            last = str(error)
        assert time.monotonic() < deadline, f"gave up waiting until {what}: {last}"
        time.sleep(every)


def expect(found: object, wanted: object) -> None:
    assert found == wanted, f"found {found!r} instead of {wanted!r}"


def passed(what: str) -> None:
    print(f"ok: {what}")


def install_tarball() -> None:
    run(
        f"tar --extract --file {DIST}/pdproxy-*-linux-x86_64.tar.gz"
        " --strip-components 1 --directory /usr/local"
    )


def process_status(process: int) -> dict[str, str]:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def capabilities(process: int) -> set[int]:
    """The numbers of a process's effective capabilities."""
    mask = int(process_status(process)["CapEff"], 16)
    return {bit for bit in range(64) if mask >> bit & 1}


NET_ADMIN_AND_BPF = {12, 39}
