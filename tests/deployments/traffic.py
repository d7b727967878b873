"""Clients. They compare each answer with that of a worker that needs no proxy and no transfer."""

import itertools
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from .guest import PATIENCE, Failed, expect, start, until

STEP_MS = 250
ENDLESS = 100_000
prompts = (f"This is prompt {number}." for number in itertools.count())
prompts_lock = threading.Lock()


@dataclass(frozen=True)
class Server:
    address: str
    headers: dict[str, str] = field(default_factory=dict)

    def send(self, line: str, body: object = None) -> HTTPResponse:
        """Each request has a new connection, which is what a takeover or a Service could lose."""
        method, path = line.split()
        headers = {"content-type": "application/json", "connection": "close"} | self.headers
        connection = HTTPConnection(self.address, timeout=PATIENCE)
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        return connection.getresponse()

    def accepted(self, line: str, body: object = None) -> HTTPResponse:
        answer = self.send(line, body)
        if answer.status != 200:
            raise Failed(f"{line} at {self.address}: {answer.status} {answer.read()!r}")
        return answer

    def call(self, line: str, body: object = None) -> Any:
        return json.load(self.accepted(line, body))

    def status(self, line: str, body: object = None) -> int:
        with self.send(line, body) as answer:
            return answer.status

    def until_healthy(self) -> None:
        until(f"{self.address} is healthy", lambda: self.status("GET /health") == 200)

    def metric(self, name: str) -> float:
        """The sum of a metric's series, of which there must be one."""
        lines = self.accepted("GET /metrics").read().decode().splitlines()
        series = [line for line in lines if line.startswith((f"{name} ", f"{name}{{"))]
        if not series:
            raise Failed(f"{self.address} has no {name}")
        return sum(float(line.rpartition(" ")[2]) for line in series)


REFERENCE = Server("127.0.0.1:7000")


def start_reference() -> None:
    start("reference", "pdproxy-sim --role regular --port 7000")
    REFERENCE.until_healthy()


def expect_transfers(prefill: Server, decode: Server) -> None:
    """Decode alone would give the right text too."""
    assert decode.metric("sim_transfers_total") > 0, "no KV was transferred"
    expect([worker.metric("sim_violations_total") for worker in (prefill, decode)], [0, 0])


class Stream:
    def __init__(self, server: Server, tokens: int) -> None:
        with prompts_lock:
            self.request = {"model": "sim", "prompt": next(prompts), "max_tokens": tokens}
        self.answer = server.accepted("POST /v1/completions", self.request | {"stream": True})
        self.pieces: list[str] = []

    def read(self) -> bool:
        """Reads one event, and returns whether more are due."""
        while not (line := self.answer.readline()).startswith(b"data: "):
            assert line, f"a stream was cut after {len(self.pieces)} tokens"
        if line.strip() == b"data: [DONE]":
            return False
        event = json.loads(line.removeprefix(b"data: "))
        assert "choices" in event, f"a stream failed with {event}"
        if text := event["choices"][0]["text"]:
            self.pieces.append(text)
        return True

    def compare(self, tokens: int) -> None:
        wanted = REFERENCE.call("POST /v1/completions", self.request | {"max_tokens": tokens})
        expect("".join(self.pieces), wanted["choices"][0]["text"])


def complete(server: Server, tokens: int = 4) -> None:
    stream = Stream(server, tokens)
    with closing(stream.answer):
        while stream.read():
            pass
    stream.compare(tokens)


@contextmanager
def open_stream(server: Server) -> Iterator[None]:
    """Keeps one stream open throughout the block, however long that takes."""
    stream, leave = Stream(server, ENDLESS), threading.Event()

    def follow() -> None:
        while not leave.is_set():
            assert stream.read(), "a stream ended early"
        # These tokens were made after the block, so they cannot have been lying in a buffer.
        for _ in range(8):
            assert stream.read(), "a stream ended early"

    with closing(stream.answer), ThreadPoolExecutor() as pool:
        stream.read()
        reader = pool.submit(follow)
        try:
            yield
        finally:
            leave.set()
        reader.result()
    stream.compare(len(stream.pieces))


@dataclass
class Load:
    served: int = 0
    failures: list[str] = field(default_factory=list)

    def until_more_served(self) -> None:
        wanted = self.served + 5
        until("more requests are served", lambda: self.served >= wanted or self.failures)
        expect(self.failures, [])


@contextmanager
def load(server: Server, clients: int = 3) -> Iterator[Load]:
    """Sends short streams before, throughout and after the block. None may fail."""
    tally, leave = Load(), threading.Event()

    def send() -> None:
        while not leave.is_set():
            try:
                complete(server)
                tally.served += 1
            except Exception as error:
                tally.failures.append(repr(error))
                print(f"a request failed: {error!r}")
                leave.wait(1)

    with ThreadPoolExecutor(clients) as pool:
        for _ in range(clients):
            pool.submit(send)
        try:
            tally.until_more_served()
            yield tally
            tally.until_more_served()
        finally:
            leave.set()
    expect(tally.failures, [])
