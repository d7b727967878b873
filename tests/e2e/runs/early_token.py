"""Checks that streams which begin with prefill's token equal those of one server."""

import contextlib
import http.client
import json
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

from checks import streams
from checks.streams import CHAT, COMPLETIONS, GREEDY, Request
from rig import engines
from rig.servers import HOST, Failure, Server, run_server
from runs import parsers, resume

NAME, FLAG = "early-token", "--early-first-token"
MODES = ("nixl-pull", "moriio-read", "moriio-write")
BLOCK_TOKENS, SEEDS, TIMED = 32, 20, 15


def results(proxy: Server) -> dict[str, int]:
    text = Server(engines.PROXY_METRICS_PORT, proxy.process, proxy.log).request("/metrics")
    found = re.findall(r'^pdproxy_early_first_tokens_total{result="(\w+)"} ([1-9]\d*)', text, re.M)
    return {result: int(count) for result, count in found}


def compare(
    proxy: Server, reference: Server, what: str, requests: Sequence[Request]
) -> dict[str, int]:
    """Returns the proxy's results for these requests."""
    before = results(proxy)
    for request in requests:
        heard, right = streams.listen(proxy, request), streams.listen(reference, request)
        if heard != right:
            raise Failure(f"{what}: the client got {heard}, not {right}")
    counts = {result: count - before.get(result, 0) for result, count in results(proxy).items()}
    return {result: count for result, count in counts.items() if count}


def in_language(reference: Server, text: str) -> list[Request]:
    """The answers begin at several places, and some stop strings in their first token."""
    requests = []
    for start in range(0, 8, 2):
        for path, body in resume.requests_for(text[start:], 8):
            answer = streams.listen(reference, (path, body)).text
            stops = [[], [answer[1:4] or "x"], [answer[-3:]]]
            requests += [(path, {**body, "stop": stop}) for stop in stops]
    return requests


def around_blocks() -> list[Request]:
    """The added token may begin a block. Decode has each prompt's start from the one before."""
    lengths = [blocks * BLOCK_TOKENS + more for blocks in (1, 2, 3) for more in (-2, -1, 0, 1)]
    body = {**GREEDY, "max_tokens": 6, "return_token_ids": True}
    ids = [1000 + 7 * (index % 11) for index in range(max(lengths))]
    return [(COMPLETIONS, {**body, "prompt": ids[:length]}) for length in lengths]


def check_seeds(prefill: Server, decode: Server) -> str:
    def token(engine: Server, seed: int) -> str:
        body = {"prompt": "Once", "max_tokens": 1, "temperature": 1.5, "seed": seed}
        return str(json.loads(engine.request(COMPLETIONS, body))["choices"][0]["text"])

    draws = [[token(engine, seed) for seed in range(SEEDS)] for engine in (prefill, decode)]
    if draws[0] != draws[1] or len(set(draws[0])) < SEEDS / 4:
        raise Failure(f"prefill and decode draw {draws} from the same seeds")
    return f"prefill and decode draw the same token from each of {SEEDS} seeds"


def time_tokens(proxy: Server, number: int) -> list[float]:
    """The milliseconds to each token."""
    body = {**GREEDY, "prompt": f"{number} " + "One two three. " * 40, "max_tokens": 8}
    with contextlib.closing(http.client.HTTPConnection(HOST, proxy.port, timeout=300)) as client:
        began = time.monotonic()
        client.request("POST", COMPLETIONS, json.dumps(body), {"content-type": "application/json"})
        lines = (line for line in client.getresponse() if b'"text"' in line)
        return [1000 * (time.monotonic() - began) for _ in lines]


def measure(proxy: Server, first_number: int) -> str:
    runs = [time_tokens(proxy, first_number + number) for number in range(TIMED)]
    medians = (statistics.median(run[index] for run in runs) for index in (0, 1, -1))
    return "{:.0f}, {:.0f} and {:.0f} ms".format(*medians)


@contextlib.contextmanager
def run_proxy(mode: str, proxy_binary: str, flags: Sequence[str]) -> Iterator[Server]:
    command = [proxy_binary, *engines.proxy_flags(mode), "--write-order", "serial", *flags]
    with run_server(f"{NAME}-proxy", engines.PROXY_PORT, command) as proxy:
        proxy.wait_healthy(120)
        yield proxy


def check_mode(mode: str, proxy_binary: str, more_flags: Sequence[str]) -> Iterator[str]:
    with engines.run_pair(mode, proxy_binary) as (prefill, decode):
        with run_proxy(mode, proxy_binary, [FLAG, *more_flags]) as proxy:
            cases = {name: in_language(prefill, text) for name, text in resume.TEXTS.items()}
            for what, requests in {"around blocks": around_blocks(), **cases}.items():
                counts = compare(proxy, prefill, what, requests)
                if "ok" not in counts and what != "emoji":
                    raise Failure(f"{what}: no token was sent early: {counts}")
                yield f"{what}: {len(requests)} streams are equal; {counts}"
            early = measure(proxy, 1000)
        with run_proxy(mode, proxy_binary, more_flags) as proxy:
            usual = measure(proxy, 2000)
        yield f"the first, second and last token take {early}, and {usual} without the flag"
        yield check_seeds(prefill, decode)
        yield engines.check_released(prefill, decode)


def with_parsers() -> dict[str, list[Request]]:
    """The model copies each answer. The template's end tells the parser whether it reasons."""

    def chat(answer: str, opening: str, **more: Any) -> Request:
        turns = [
            {"role": "user", "content": "Is it sunny?"},
            {"role": "assistant", "content": opening + answer},
        ]
        template = parsers.TEMPLATE.removesuffix("<think>") + opening
        body = {"messages": turns * 3 + turns[:1], "chat_template": template, "max_tokens": 30}
        return CHAT, {**GREEDY, **body, **more}

    thought, call = (
        "I must look.</think>Yes, it is sunny.",
        f"<tool_call>{parsers.CASES[0][2]}</tool_call>",
    )
    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    return {
        "reasoning": [chat(thought, "<think>"), chat(f"<think>{thought}", "")],
        "no reasoning": [
            chat("Yes it is sunny.", "<think></think>", **no_thinking),
            chat("Yes it is sunny.", ""),
        ],
        "tools": [chat(call, "<think></think>", tools=parsers.TOOLS, **no_thinking)],
    }


def check_parsers(proxy_binary: str, more_flags: Sequence[str]) -> None:
    flags = ["--tokenizer", str(parsers.write_tokenizer()), "--trust-request-chat-template"]
    for reasoning, *_ in parsers.CASES:
        chosen = [*flags, "--reasoning-parser", reasoning, "--tool-call-parser", "hermes"]
        with (
            engines.run_pair(MODES[0], proxy_binary, chosen) as (prefill, _),
            run_proxy(MODES[0], proxy_binary, [FLAG, *more_flags]) as proxy,
        ):
            for what, requests in with_parsers().items():
                counts = compare(proxy, prefill, what, requests)
                print(f"{NAME}: {reasoning}, {what}: equal; {counts}")


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    for mode in MODES:
        for report in check_mode(mode, proxy_binary, more_flags):
            print(f"{NAME}: {mode}: {report}")
