"""Checks that daemons which follow prefill's KV events predict its cache hits, with evictions."""

import contextlib
import http.client
import json
import random
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rig import engines
from rig.servers import HOST, Failure, Server, run_server, wait_until

NAME = "kv-events"
MODE = "nixl-pull"
CONVERSATIONS, TURNS = 12, 5
# The conversations grow to about twice the size of this cache.
BLOCK_TOKENS, BLOCKS = 32, 88
PREFILL_FLAGS = f"--num-gpu-blocks-override {BLOCKS} --max-model-len 1024"
FIRST_PORT, SECOND_PORT = engines.PROXY_PORT, engines.PROXY_PORT + 4
METRICS_OFFSET = engines.PROXY_METRICS_PORT - engines.PROXY_PORT
EXACT_SHARE, MAX_ERROR_BLOCKS = 0.9, 2
VOCABULARY = (
    "river stone house green water light table music paper cloud horse bread night field small "
    "window garden winter market letter silver forest people number morning village teacher"
)

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Turn:
    conversation: int
    messages: Messages
    by_second_daemon: bool


@dataclass(frozen=True)
class Result:
    predicted: int
    actual: int
    prompt_tokens: int
    earlier_tokens: int  # of the conversation's previous prompt, or 0 if it has none

    @property
    def was_evicted(self) -> bool:
        return self.actual < self.earlier_tokens - 2 * BLOCK_TOKENS

    @property
    def was_kept(self) -> bool:
        return self.earlier_tokens > 0 and not self.was_evicted


def script() -> list[Turn]:
    """Each round has one turn of every conversation, in a new order.

    The second daemon gets one late turn of each conversation. So its own placements tell it nothing
    beyond the system prompt, and it must have learnt the rest from events.
    """
    rng = random.Random(1)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(VOCABULARY.split(), k=words))}

    system = message("system", 120)
    histories = [[system] for _ in range(CONVERSATIONS)]
    turns = []
    for number in range(TURNS):
        for conversation in rng.sample(range(CONVERSATIONS), CONVERSATIONS):
            messages = [*histories[conversation], message("user", rng.randint(35, 75))]
            histories[conversation] = [*messages, message("assistant", 20)]
            turns.append(Turn(conversation, messages, number == TURNS - 1 - conversation % 2))
    return turns


def events_config(proxy_binary: str) -> str:
    """What `worker-config` prints for prefill, unchanged."""
    flags = f"worker-config --kv-events --prefill {HOST}:{engines.PREFILL_PORT}"
    return subprocess.check_output([proxy_binary, *flags.split()], text=True).strip()


@contextlib.contextmanager
def run_daemon(name: str, port: int, command: Sequence[str]) -> Iterator[Server]:
    """Yields a proxy that follows prefill's events."""
    ports = ["--port", str(port), "--prometheus-port", str(port + METRICS_OFFSET)]
    with run_server(f"{NAME}-{name}", port, [*command, *ports]) as proxy:
        proxy.wait_healthy(60)
        metrics = Server(port + METRICS_OFFSET, proxy.process, proxy.log)
        connected = re.compile(r"^pdproxy_kv_event_sources_connected\S* [1-9]", re.MULTILINE)
        if not wait_until(lambda: bool(connected.search(metrics.request("/metrics"))), 60):
            raise Failure(f"the {name} daemon does not follow prefill's events; see {proxy.log}")
        yield proxy


def ask(proxy: Server, messages: Messages, earlier_tokens: int) -> Result:
    body = {"model": engines.MODEL, "messages": messages, "max_tokens": 2, "temperature": 0}
    client = http.client.HTTPConnection(HOST, proxy.port, timeout=300)
    with contextlib.closing(client):
        headers = {"content-type": "application/json"}
        client.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        response = client.getresponse()
        text = response.read()
    if response.status != http.HTTPStatus.OK:
        raise Failure(f"a chat request got {response.status}: {text[:200]!r}")
    usage = json.loads(text)["usage"]
    return Result(
        predicted=int(response.getheader("x-pdproxy-predicted-cached-tokens", "")),
        actual=usage["prompt_tokens_details"]["cached_tokens"],
        prompt_tokens=usage["prompt_tokens"],
        earlier_tokens=earlier_tokens,
    )


def judge(name: str, results: Sequence[Result]) -> str:
    wrong = [(one.predicted, one.actual) for one in results if one.predicted != one.actual]
    exact = len(results) - len(wrong)
    evicted = sum(one.was_evicted for one in results)
    kept = sum(one.was_kept for one in results)
    report = (
        f"the {name} daemon predicted {exact} of {len(results)} counts exactly; "
        f"{kept} found their conversation cached and {evicted} found it evicted"
    )
    if wrong:
        report += f"; the others, as (predicted, actual), were {wrong}"
    if not (evicted and kept):
        raise Failure(f"the cache's size makes this no test: {report}")
    worst = max((abs(predicted - actual) for predicted, actual in wrong), default=0)
    if exact < EXACT_SHARE * len(results) or worst > MAX_ERROR_BLOCKS * BLOCK_TOKENS:
        raise Failure(report)
    return report


def converse(command: Sequence[str]) -> tuple[list[Result], list[Result]]:
    """Runs the script, and returns the first daemon's results and the second's."""
    turns, lengths = script(), [0] * CONVERSATIONS
    results: tuple[list[Result], list[Result]] = ([], [])
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(run_daemon("first", FIRST_PORT, command))]
        for index, turn in enumerate(turns):
            if index == len(turns) // 2:
                daemons.append(stack.enter_context(run_daemon("second", SECOND_PORT, command)))
            result = ask(daemons[turn.by_second_daemon], turn.messages, lengths[turn.conversation])
            lengths[turn.conversation] = result.prompt_tokens
            results[turn.by_second_daemon].append(result)
    return results


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    print(f"{NAME}: starting two engines")
    prefill_flags = [*PREFILL_FLAGS.split(), "--kv-events-config", events_config(proxy_binary)]
    command = [proxy_binary, *engines.proxy_flags(MODE), "--routing-headers", *more_flags]
    with engines.run_pair(MODE, proxy_binary, prefill_flags=prefill_flags):
        first, second = converse(command)
    print(f"{NAME}:", judge("first", first))
    print(f"{NAME}:", judge("second", second))
