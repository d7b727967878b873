"""Greedy completions of the generated model, and what one plain server answers to them."""

import functools
import json
import random
import string
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rig import fleet, generated_model
from rig.servers import Failure, Server

PATH, PROMPTS, TOKENS = "/v1/completions", 16, 8
# Ranks and batches round differently, so a prompt whose best two tokens are closer is not used.
LEAST_LEAD = 0.01


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    prefill: str | None
    decode: str | None


def prompt(number: int) -> str:
    """From under one KV block to about eight."""
    rng, words = random.Random(number), 5 + 6 * (number % PROMPTS)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=4)) for _ in range(words))


def body(text: str) -> dict[str, Any]:
    """The salt keeps the prefix cache out of it, so that every request needs a whole transfer."""
    sampling = {"max_tokens": TOKENS, "temperature": 0, "cache_salt": uuid.uuid4().hex}
    return {"model": generated_model.NAME, "prompt": text, **sampling}


@functools.cache
def plain_answers(weights: int) -> dict[str, str]:
    """The answer of a server without a connector to each prompt that has a clear one."""
    answers = {}
    with fleet.run_plain("plain", weights) as plain:
        for text in map(prompt, range(2 * PROMPTS)):
            [choice] = json.loads(plain.request(PATH, {**body(text), "logprobs": 2}))["choices"]
            steps = [sorted(top.values()) for top in choice["logprobs"]["top_logprobs"]]
            if all(step[-1] - step[-2] > LEAST_LEAD for step in steps):
                answers[text] = choice["text"]
    if len(set(answers.values())) < PROMPTS:
        raise Failure(f"the generated model has too few clear and distinct answers: {answers}")
    return answers


def right_answers(*weights: int) -> list[tuple[str, list[str]]]:
    """Prompts, each with its answer under each of these weights."""
    tables = [plain_answers(seed) for seed in weights]
    common = [text for text in tables[0] if all(text in table for table in tables)]
    return [(text, [table[text] for table in tables]) for text in common]


def ask(proxy: Server, text: str, right: Sequence[str], *, stream: bool, seconds: float) -> Answer:
    """Fails unless the answer comes in time, is whole, and is one of the right ones."""
    members = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    try:
        reply = proxy.send(PATH, {**body(text), **members}, seconds)
    except TimeoutError as error:
        raise Failure(f"a request hung for {seconds} s") from error
    prefill, decode = reply.slot("prefill"), reply.slot("decode")
    route = f"a request through {prefill} and {decode}"
    events = [line[6:] for line in reply.text.splitlines() if line.startswith("data: ")]
    if reply.status != 200 or (stream and events[-1:] != ["[DONE]"]):
        raise Failure(f"{route} got {reply.status}: {reply.text[-300:]!r}")
    chunks = [json.loads(event) for event in (events[:-1] if stream else [reply.text])]
    if errors := [chunk for chunk in chunks if "error" in chunk]:
        raise Failure(f"{route} ended with {errors[0]}")
    got = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    if got not in right:
        raise Failure(f"{route} gave {got!r}, but one server gives {' or '.join(map(repr, right))}")
    return Answer(got, chunks[-1]["usage"]["prompt_tokens"], prefill, decode)
