"""Runs HTTP servers as child processes, and talks to them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from email.message import Message
from pathlib import Path
from typing import Any

HOME = Path(os.environ["REAL_VLLM_HOME"])
LOGS = HOME / "logs"
HOST = "127.0.0.1"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failure(Exception):
    """Something that should hold does not. The message is one line."""


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


def status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the name."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


class Process:
    """The leader of a process group. It is not reaped while in use, so its id stays its own."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def running(self) -> list[int]:
        """The processes of its group that have not exited."""
        members = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                state, _, group, *rest = status(int(pid))
                has_other_threads = rest[14] != "1"
                if int(group) == self.pid and (state != "Z" or has_other_threads):
                    members.append(int(pid))
        return members

    def has_exited(self) -> bool:
        return status(self.pid)[0] == "Z"

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def stop(self, number: signal.Signals) -> None:
        """Waits for the whole group, as an engine's children hold its ports too."""
        self.send(number)
        wait_until(lambda: not self.running(), 120 if number == signal.SIGKILL else 5)

    def end(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.stop(number)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Message
    text: str

    def slot(self, role: str) -> str | None:
        """HOST:PORT@RANK of the leg for this role, if the proxy says that it sent one."""
        slot = self.headers.get(f"x-pdproxy-{role}", "none").partition(";")[0]
        return None if slot == "none" else slot


@dataclass(frozen=True)
class Server:
    """An engine or the proxy."""

    port: int
    process: Process
    log: Path
    host: str = HOST
    api_key: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def open(
        self, path: str, body: Mapping[str, Any] | None, seconds: float, method: str | None = None
    ) -> Reply:
        data = None if body is None else json.dumps(body).encode()
        headers = {} if body is None else {"content-type": "application/json"}
        if self.api_key:
            headers["x-api-key"] = self.api_key
        request = urllib.request.Request(
            self.url + path, data, {**self.headers, **headers}, method=method
        )
        with DIRECT.open(request, timeout=seconds) as response:
            return Reply(response.status, response.headers, str(response.read(), "utf-8"))

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> str:
        """Returns the body of a successful answer, and raises HTTPError for any other."""
        return self.open(path, body, 300).text

    def send(self, path: str, body: Mapping[str, Any] | None, seconds: float = 300) -> Reply:
        """Returns the answer whatever its status."""
        try:
            return self.open(path, body, seconds)
        except urllib.error.HTTPError as error:
            return Reply(error.code, error.headers, error.read().decode())

    def is_healthy(self) -> bool:
        if self.process.has_exited():
            raise Failure(f"{self.url} has exited; see {self.log}")
        try:
            self.request("/health")
        except OSError:
            return False
        return True

    def wait_healthy(self, seconds: float) -> None:
        if not wait_until(self.is_healthy, seconds):
            raise Failure(f"/health is not 200 after {seconds} s; see {self.log}")

    def metric(self, name: str, label: str = "") -> float:
        """Sums the series of vllm:NAME whose labels contain the given text."""
        pattern = rf"^vllm:{name}\{{[^}}]*{re.escape(label)}[^}}]*\}} (\S+)$"
        values = re.findall(pattern, self.request("/metrics"), re.MULTILINE)
        if not values:
            raise Failure(f"{self.url}/metrics has no vllm:{name} {label}")
        return sum(map(float, values))


def new_log(name: str) -> Path:
    LOGS.mkdir(exist_ok=True)
    log = LOGS / f"{name}.log"
    log.write_bytes(b"")
    return log


@contextlib.contextmanager
def run_server(name: str, port: int, command: Sequence[str]) -> Iterator[Server]:
    """Runs a server in its own process group, all of which is stopped on the way out."""
    log = new_log(name)
    with (
        log.open("ab") as output,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        ) as child,
    ):
        process = Process(child.pid)
        try:
            yield Server(port, process, log)
        finally:
            process.end()
