"""Asks in each of SGLang's APIs, and reduces the answers to their texts and counts."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rig import generated_model
from rig.servers import Failure, Server

TOKENS = 12
COUNTS = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "total_tokens")
CACHE_COUNTS = ("cached_tokens", "cache_read_input_tokens")
Body = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    texts: Mapping[int, str]
    counts: Mapping[str, int]


def questions() -> Iterator[tuple[str, Body]]:
    """Each has a salt of its own, and comes twice, so that the second time is a cache hit."""
    text, other = "The lighthouse keeper counted the ships " * 8, "What did she write, and why?"
    common = {"model": generated_model.NAME, "temperature": 0}
    limited = {**common, "max_tokens": TOKENS}
    chat = {**limited, "messages": [{"role": "user", "content": text}]}
    sampling = {"max_new_tokens": TOKENS, "temperature": 0}
    cases: list[tuple[str, Body]] = [
        ("/v1/completions", {**limited, "prompt": text}),
        ("/v1/completions", {**limited, "prompt": [text, other]}),
        ("/v1/completions", {**limited, "prompt": [text, other], "n": 2}),
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", {**chat, "n": 3}),
        ("/v1/messages", chat),
        ("/v1/responses", {**common, "input": text, "max_output_tokens": TOKENS}),
        ("/generate", {"text": text, "sampling_params": sampling}),
        ("/generate", {"input_ids": [[5, 6, 7], [8, 9]], "sampling_params": sampling}),
        ("/generate", {"text": [text, other], "sampling_params": {**sampling, "n": 2}}),
    ]
    for number, (path, body) in enumerate(cases):
        for stream in (False, True):
            asks = stream and path.endswith("completions")
            options = {"stream_options": {"include_usage": True}} if asks else {}
            yield path, {**body, **options, "stream": stream, "cache_salt": f"case-{number}"}
    yield (
        "/v1/completions",
        {**common, "prompt": other, "max_tokens": 1, "echo": True, "logprobs": 1},
    )


def parts_of(answer: str) -> list[Body]:
    if answer.startswith("["):
        return [{**part, "index": index} for index, part in enumerate(json.loads(answer))]
    if answer.startswith("{"):
        return [json.loads(answer)]
    lines = answer.split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def texts_of(parts: list[Body]) -> dict[int, str]:
    texts: dict[int, str] = defaultdict(str)
    for part in parts:
        if part.get("error"):
            raise Failure(f"an error came: {part['error']}")
        for choice in part.get("choices", []):
            message = choice.get("message") or choice.get("delta") or {}
            texts[choice["index"]] += choice.get("text") or message.get("content") or ""
        if "meta_info" in part:
            texts[part.get("index", 0)] = part["text"]
        elif part.get("type") == "content_block_delta":
            texts[0] += part["delta"]["text"]
        elif part.get("type") == "response.output_text.delta":
            texts[0] += part["delta"]
        elif part.get("type") == "message" or part.get("object") == "response":
            texts[0] = part.get("output", [part])[0]["content"][0]["text"]
    return dict(texts)


def counts_of(parts: list[Body], names: tuple[str, ...]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for part in parts:
        holder = part.get("response") or part.get("message") or part
        usage = holder.get("usage") or holder.get("meta_info") or {}
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        index = part.get("index", 0) if "meta_info" in part else 0
        counts |= {f"{index} {name}": n for name, n in (usage | details).items() if name in names}
    return counts


def ask(server: Server, path: str, body: Body, counts_hits: bool = True) -> Answer:
    reply = server.send(path, body)
    if reply.status != 200:
        raise Failure(f"{path} answered {reply.status}: {reply.text}")
    # Before it samples several choices, one server computes their prompt, and counts that as a hit.
    has_choices = "n" in body or "n" in body.get("sampling_params", {})
    names = COUNTS + (CACHE_COUNTS if counts_hits and not has_choices else ())
    parts = parts_of(reply.text)
    answer = Answer(texts_of(parts), counts_of(parts, names))
    if not any(answer.texts.values()) or not answer.counts:
        raise Failure(f"{path} gave no text or no counts: {reply.text}")
    return answer


def ask_all(server: Server) -> list[Answer]:
    return [ask(server, path, body) for path, body in questions()]


def check_equal(server: Server, expected: list[Answer]) -> str:
    for (path, body), right in zip(questions(), expected, strict=True):
        if (answer := ask(server, path, body)) != right:
            raise Failure(f"{path} gave {answer} and one server {right}, for {body}")
    return f"text and usage of {len(expected)} requests equal one server's"
