"""Requests that end badly, after which no engine may hold a KV block."""

import json
import random
import socket
import time
import urllib.error
from typing import Any

from rig.engines import MODEL
from rig.servers import HOST, Failure, Server


def abort(proxy: Server, count: int) -> None:
    """Leaves at moments from before the legs are sent to after the first tokens."""
    rng = random.Random(1)
    for index in range(count):
        prompt = f"Abort {index} " + "word " * rng.choice([5, 40, 150])
        members = {"prompt": prompt, "max_tokens": 30, "ignore_eos": True}
        body = json.dumps({"model": MODEL, "stream": rng.random() < 0.7, **members})
        headers = {"content-length": len(body), **proxy.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"POST /v1/completions HTTP/1.1\r\n{lines}\r\n"
        with socket.create_connection((HOST, proxy.port)) as client:
            client.sendall((head + body).encode())
            time.sleep(10 ** rng.uniform(-3.5, 0.3))


def be_refused(proxy: Server, count: int, *, schema_errors: bool) -> None:
    """Prefill accepts the first flaw and the last, since its leg has other values there.

    Decode does not tell prefill of a schema error, and only MoRI-IO lets a proxy do that.
    """
    flaws: list[dict[str, Any]] = [{"max_tokens": 99999}, {"model": "none"}, {"temperature": -1}]
    if schema_errors:
        flaws.append({"max_tokens": "many"})
    for index in range(count):
        body = {"model": MODEL, "prompt": f"Refused {index} " + "word " * 40, "max_tokens": 8}
        body |= {"stream": index % 2 == 0, **flaws[index % len(flaws)]}
        try:
            proxy.request("/v1/completions", body)
        except urllib.error.HTTPError as error:
            if error.code not in (400, 404):
                raise
        else:
            raise Failure(f"refusal {index} was served")
