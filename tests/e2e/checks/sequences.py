"""Checks requests whose legs differ most from the client's: several sequences, and resumed ones."""

import json
import subprocess
from collections.abc import Iterator
from typing import Any

from checks import streams
from rig import engines
from rig.servers import Failure, Server
from runs import resume

LONG = "Notes for the day. " + " ".join(f"Shelf {i} holds {i * 3} jars." for i in range(130))


def complete(server: Server, body: dict[str, Any]) -> tuple[list[str], list[int]]:
    """The text of each choice, and the usage."""
    text = server.request(streams.COMPLETIONS, {"model": engines.MODEL, "max_tokens": 6, **body})
    events = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    chunks = [json.loads(event) for event in events or [text]]
    texts: dict[int, str] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    usage = [chunks[-1]["usage"][name] for name in ("prompt_tokens", "completion_tokens")]
    return [texts[index] for index in range(len(texts))], usage


def computed(engine: Server) -> float:
    return engine.metric("prompt_tokens_by_source_total", 'source="local_compute"')


def check_choices(proxy: Server, prefill: Server, decode: Server) -> str:
    body, before = {"prompt": LONG, "n": 4, "top_k": 1}, computed(decode)
    if (got := complete(proxy, body)) != (expected := complete(prefill, body)):
        raise Failure(f"n=4 gave {got}, but one server gives {expected}")
    spent, tokens = computed(decode) - before, got[1][0]
    report = f"with n=4, decode computed {spent:.0f} tokens for a prompt of {tokens}"
    if spent >= tokens / 10:
        raise Failure(report)
    return report


def check_list(proxy: Server, prefill: Server, decode: Server) -> str:
    prompts = ["Red, orange, yellow,", "Monday, Tuesday,", "One, two, three, four, five,"]
    before = computed(decode)
    for how in ({"temperature": 0}, streams.GREEDY):
        body = {**how, "prompt": prompts}
        if (got := complete(proxy, body)) != (expected := complete(prefill, body)):
            raise Failure(f"a list gave {got}, but one server gives {expected}")
    # In READ the decode engine computes each prompt's last token.
    if (spent := computed(decode) - before) > 2 * len(prompts):
        raise Failure(f"decode computed {spent:.0f} tokens of a list")
    return "a list of prompts equals one server's, streamed and not, and was transferred"


def check_resume(proxy: Server, prefill: Server, decode: Server) -> str:
    """The namespace is the check's own, so every connection to decode's port is too."""

    def reset() -> None:
        command = ["ss", "--kill", "--tcp", "dport", "=", f":{decode.port}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    for request in resume.requests_for(resume.TEXTS["emoji"]):
        heard = streams.listen(proxy, request, after_fifth_event=reset)
        if heard != (unbroken := streams.listen(prefill, request)):
            raise Failure(f"a reset stream gave {heard}, not {unbroken}")
    if (results := streams.results(proxy)) != {"ok": 2}:
        raise Failure(f"two reset streams were counted as {results}")
    return "a completion and a chat whose connections were reset equal one server's"


def check(proxy: Server, prefill: Server, decode: Server) -> Iterator[str]:
    for one in (check_choices, check_list, check_resume):
        yield one(proxy, prefill, decode)
