"""Finds pdproxy's binary, and turns this process into it.

Run as a script, it first ties its life to its parent's. It imports only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import sys
from collections.abc import Iterable
from typing import NoReturn

# vllm-router gives its process this title, so scripts stop it with `pkill -f vllm::router`.
TITLE = "vllm::router"
_PR_SET_PDEATHSIG = 1


def find() -> str:
    """Prefers the binary that pip installed, whose folder need not be on the PATH."""
    from importlib import metadata  # The script has no use for this slow import.

    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("pdproxy") or []:
            path = str(file.locate())
            if file.name == "pdproxy" and os.path.isfile(path):
                return path
    on_path = shutil.which("pdproxy")
    if on_path is None:
        raise FileNotFoundError("pdproxy is missing: install its wheel")
    return on_path


def hide_key(flags: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """Moves the key from the flags to the environment, as any user can read a command line."""
    others, environment = [], dict(os.environ)
    words = iter(flags)
    for word in words:
        name, equals, key = word.partition("=")
        if name == "--api-key":
            # The proxy refuses an empty key, and so one that is missing.
            following = key if equals else next(words, "")
            is_flag = not equals and following.startswith("--")
            environment["PDPROXY_API_KEY"] = "" if is_flag else following
        else:
            others.append(word)
    return others, environment


def become(binary: str, flags: list[str], environment: dict[str, str]) -> NoReturn:
    # Python ignores these, and a signal that is ignored stays so across exec.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(binary, [TITLE, *flags], environment)


def _die_with(parent: int) -> None:
    """A parent that is killed can stop nothing itself, and the proxy would keep its ports."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        sys.exit(f"error: cannot tie pdproxy to its launcher: {os.strerror(ctypes.get_errno())}")
    if os.getppid() != parent:
        sys.exit(1)


if __name__ == "__main__":
    _die_with(int(sys.argv[1]))
    become(sys.argv[2], sys.argv[3:], dict(os.environ))
