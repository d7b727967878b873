"""Runs pdproxy as a child of the caller, which waits for it.

Replacing the caller's process would end its other threads. It would also close the pipe by which
`multiprocessing` watches a process, and `join` would then ignore its timeout.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from typing import Any

from vllm_router import _binary
from vllm_router._flags import to_flags
from vllm_router.router_args import RouterArgs


class Router:
    """Takes the fields of `RouterArgs` as keywords."""

    def __init__(self, **fields: Any) -> None:
        self._flags = to_flags(RouterArgs(**fields))

    @staticmethod
    def from_args(args: RouterArgs) -> Router:
        router = Router()
        router._flags = to_flags(args)
        return router

    def start(self) -> None:
        """Serves until the proxy is told to stop. Raises `RuntimeError` if it fails."""
        flags, environment = _binary.hide_key(self._flags)
        # A second interpreter prepares the child, as `preexec_fn` is not safe beside threads.
        script = [sys.executable, "-I", "-S", _binary.__file__, str(os.getpid())]
        # Only the main thread can pass signals on. There, Ctrl-C must not also reach the proxy
        # directly, because a second signal cuts its streams.
        is_main = threading.current_thread() is threading.main_thread()
        proxy = subprocess.Popen(
            [*script, _binary.find(), *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=is_main,
        )
        was_stopped = _wait(proxy, [signal.SIGTERM, signal.SIGINT] if is_main else [])
        status = proxy.returncode
        if status < 0 and not was_stopped:
            raise RuntimeError(f"pdproxy was ended by signal {-status}")
        if status > 0:
            raise RuntimeError(f"pdproxy exited with status {status}: see standard error for why")


def _wait(proxy: subprocess.Popen[bytes], passed_on: list[signal.Signals]) -> bool:
    """Returns whether any signal was passed on. However this ends, the proxy has ended too."""
    received = set()

    def pass_on(number: int, _frame: object) -> None:
        received.add(number)
        proxy.send_signal(number)

    handlers = {number: signal.signal(number, pass_on) for number in passed_on}
    try:
        proxy.wait()
    finally:
        proxy.kill()
        proxy.wait()
        for number, handler in handlers.items():
            # A handler that was not set from Python cannot be put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    return bool(received)
