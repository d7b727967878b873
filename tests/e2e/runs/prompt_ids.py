"""Measures what decode gains from a prompt's ids, and checks the proxy's use of them."""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from checks import streams
from rig import engines
from rig.servers import Failure, Server, run_server

NAME, MODE = "prompt-ids", "nixl-pull"
ENGINE_FLAGS = ["--max-model-len", "8192", "--kv-cache-memory-bytes", "1000000000"]
SIZES, ROUNDS = (500, 2000, 8000), 15


def prose(tokens: int) -> str:
    """The project's manual, repeated as need be and cut to about this many tokens."""
    pages = sorted((Path(__file__).parents[3] / "docs").rglob("*.md"))
    tokenizer = AutoTokenizer.from_pretrained(engines.MODEL)
    ids = tokenizer.encode("".join(page.read_text() for page in pages) * 3)
    return str(tokenizer.decode(ids[:tokens]))


def chat(text: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"model": engines.MODEL, "messages": messages, "temperature": 0, "max_tokens": 1}


def hand_off(prefill: Server, decode: Server, body: dict[str, Any], passes_ids: bool) -> None:
    first = {**body, "return_token_ids": passes_ids}
    first["kv_transfer_params"] = {"do_remote_decode": True}
    answer = json.loads(prefill.request(streams.CHAT, first))
    params = answer["kv_transfer_params"]
    if passes_ids:
        params["prompt_token_ids"] = answer["prompt_token_ids"]
    decode.request(streams.CHAT, {**body, "kv_transfer_params": params})


def milliseconds(jobs: Sequence[Callable[[], object]]) -> list[float]:
    """The median time of each job. They take turns in a random order."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(ROUNDS):
        for index in random.sample(range(len(jobs)), len(jobs)):
            began = time.perf_counter()
            jobs[index]()
            times[index].append(1000 * (time.perf_counter() - began))
    return [statistics.median(own) for own in times]


def measure(prefill: Server, decode: Server) -> Iterator[str]:
    """Both engines have the prompt cached, or the CPU's prefill would drown the difference."""
    for size in SIZES:
        body = chat(prose(size))
        hand_off(prefill, decode, body, False)
        ways = [partial(hand_off, prefill, decode, body, ids) for ids in (False, True)]
        text, ids = milliseconds(ways)
        yield f"{size} tokens: the first token takes {text:.1f} ms by text and {ids:.1f} by ids"

    tokenizer = AutoTokenizer.from_pretrained(engines.MODEL)
    for size in (*SIZES, 100_000):
        words = prose(size)
        numbers = tokenizer.encode(words)
        tokenizing, passing = milliseconds(
            [partial(tokenizer.encode, words), partial(through_json, numbers)]
        )
        yield f"{size} tokens: the tokenizer takes {tokenizing:.1f} ms, ids as JSON {passing:.1f}"


def through_json(ids: list[int]) -> None:
    json.loads(json.dumps(ids))


def check_answers(proxy: Server, prefill: Server) -> str:
    text = prose(SIZES[-1] - 100)
    completion = {"prompt": f"<|im_start|>user\n{text}"}
    for path, prompt in ((streams.CHAT, chat(text)), (streams.COMPLETIONS, completion)):
        request = path, {**prompt, **streams.GREEDY, "max_tokens": 8}
        if (got := streams.listen(proxy, request)) != (right := streams.listen(prefill, request)):
            raise Failure(f"a long prompt gave {got}, but one server gives {right}")
    return "a long chat and a long completion equal one server's"


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    print(f"{NAME}: starting two engines")
    command = [proxy_binary, *engines.proxy_flags(MODE), *more_flags]
    command += ["--pass-prompt-ids-from", str(SIZES[1])]
    with engines.run_pair(MODE, proxy_binary, ENGINE_FLAGS) as (prefill, decode):
        for report in measure(prefill, decode):
            print(f"{NAME}:", report)
        with run_server(f"{NAME}-proxy", engines.PROXY_PORT, command) as proxy:
            proxy.wait_healthy(60)
            print(f"{NAME}:", check_answers(proxy, prefill))
