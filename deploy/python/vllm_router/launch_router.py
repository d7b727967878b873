"""`vllm-router` and `python -m vllm_router.launch_router` turn into pdproxy.

The process is replaced, not wrapped, so its id, its signals and its exit status are the proxy's.
"""

import contextlib
import os
import shutil
import signal
import sys
from importlib import metadata
from typing import NoReturn

# vllm-router gives its process this title, so scripts stop it with `pkill -f vllm::router`.
TITLE = "vllm::router"


def find_binary() -> str:
    """Prefers the binary that pip installed, whose folder need not be on the PATH."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("pdproxy") or []:
            path = str(file.locate())
            if file.name == "pdproxy" and os.path.isfile(path):
                return path
    return shutil.which("pdproxy") or sys.exit("error: pdproxy is missing: install its wheel")


def main() -> NoReturn:
    binary = find_binary()
    # Python ignores these, and a signal that is ignored stays so across exec.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(binary, [TITLE, *sys.argv[1:]])


if __name__ == "__main__":
    main()
