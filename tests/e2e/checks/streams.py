"""Reads a stream as a client does, and breaks streams on their way from an engine."""

import contextlib
import http.client
import json
import re
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rig import engines
from rig.servers import HOST, Failure, Server

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {
    "model": engines.MODEL,
    "temperature": 0,
    "stream": True,
    "stream_options": {"include_usage": True},
}
Request = tuple[str, dict[str, Any]]  # path and body


@dataclass
class Heard:
    """What a client can tell of a stream. Two are equal however their text was divided."""

    text: str = ""
    reasoning: str = ""
    tool_calls: str = ""
    roles: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    usage: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    has_one_id: bool = True
    is_whole: bool = False
    has_error: bool = False
    reasoning_tokens: int = field(default=0, compare=False)
    longest_pause: float = field(default=0, compare=False)

    def add(self, chunk: dict[str, Any]) -> None:
        self.token_ids += chunk.get("prompt_token_ids") or []
        if usage := chunk.get("usage"):
            self.usage += [usage["prompt_tokens"], usage["completion_tokens"]]
            details = usage.get("completion_tokens_details") or {}
            self.reasoning_tokens = details.get("reasoning_tokens", 0)
        for choice in chunk["choices"]:
            delta = choice.get("delta", {})
            self.text += choice.get("text") or delta.get("content") or ""
            self.reasoning += delta.get("reasoning") or ""
            for call in delta.get("tool_calls") or []:
                self.tool_calls += "".join(filter(None, call["function"].values()))
            self.roles += bool(delta.get("role"))
            self.finish_reasons += filter(None, [choice.get("finish_reason")])
            self.token_ids += choice.get("prompt_token_ids") or []
            self.token_ids += choice.get("token_ids") or []

    def is_start_of(self, whole: "Heard") -> bool:
        parts = ("text", "reasoning", "tool_calls")
        return all(getattr(whole, part).startswith(getattr(self, part)) for part in parts)


def listen(
    server: Server,
    request: Request,
    cut_at: int | None = None,
    after_fifth_event: Callable[[], object] = lambda: None,
) -> Heard:
    """With cut_at, a cutting relay breaks the first stream after that many bytes."""
    path, body = request
    headers = {"content-type": "application/json"}
    if cut_at is not None:
        headers["x-cut"] = f"{cut_at} {time.monotonic_ns()}"
    heard, ids, times = Heard(), set(), []
    client = http.client.HTTPConnection(HOST, server.port, timeout=300)
    with contextlib.closing(client):
        client.request("POST", path, json.dumps(body), headers)
        response = client.getresponse()
        if response.status != 200:
            raise Failure(f"{path} answers {response.status}: {response.read()!r}")
        for data in (line[6:].strip() for line in response if line.startswith(b"data: ")):
            times.append(time.monotonic())
            if data == b"[DONE]":
                heard.is_whole = not heard.has_error
            elif "error" in (chunk := json.loads(data)):
                heard.has_error = True
            else:
                heard.add(chunk)
                ids.add((chunk["id"], chunk["created"]))
            if len(times) == 5:
                after_fifth_event()
    heard.has_one_id = len(ids) == 1
    heard.longest_pause = max((b - a for a, b in zip(times, times[1:], strict=False)), default=0)
    return heard


def length_with_ids(server: Server, request: Request) -> int:
    """About how many bytes the proxy gets for this request."""
    path, body = request
    return len(server.request(path, {**body, "return_token_ids": True}).encode())


def results(proxy: Server, name: str = "resumes") -> dict[str, int]:
    text = Server(engines.PROXY_METRICS_PORT, proxy.process, proxy.log).request("/metrics")
    found = re.findall(rf'^pdproxy_stream_{name}_total{{result="(\w+)"}} (\d+)', text, re.MULTILINE)
    return {result: int(count) for result, count in found if int(count)}


class CuttingRelay(socketserver.ThreadingTCPServer):
    """Passes connections on to an engine. It cuts the first answer for each value of x-cut."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, port: int, engine_port: int) -> None:
        super().__init__((HOST, port), socketserver.BaseRequestHandler)
        self.engine_port = engine_port
        self.seen: set[bytes] = set()

    def finish_request(self, request: Any, client_address: Any) -> None:
        limits: list[int] = []
        with (
            contextlib.suppress(OSError),
            socket.create_connection((HOST, self.engine_port)) as engine,
        ):
            threading.Thread(target=self.pass_up, args=(request, engine, limits)).start()
            while data := engine.recv(1 << 16):
                if limits and len(data) >= limits[0]:
                    request.sendall(data[: limits[0]])
                    break
                request.sendall(data)
                limits[:] = [limit - len(data) for limit in limits]
            engine.shutdown(socket.SHUT_RDWR)

    def pass_up(self, client: socket.socket, engine: socket.socket, limits: list[int]) -> None:
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 16):
                if data.startswith((b"POST ", b"GET ")):
                    limits.clear()
                if (cut := re.search(rb"x-cut: (\d+) \d+", data)) and cut[0] not in self.seen:
                    self.seen.add(cut[0])
                    limits.append(int(cut[1]))
                engine.sendall(data)
            engine.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def cutting_relay(port: int, engine: Server) -> Iterator[str]:
    with CuttingRelay(port, engine.port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{port}"
        finally:
            relay.shutdown()
