"""Generates requests in the five APIs, from the members that the engine's own schemas have."""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checks import members
from checks.members import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, SAMPLING
from rig.generated_model import NAME
from rig.servers import Failure, Server

MIXTURES_PER_API = 30
GREEDY = {"temperature": 0, "max_tokens": 10}
BASES: dict[str, dict[str, Any]] = {
    COMPLETIONS: {"prompt": members.TEXT * 2, "seed": 1, **GREEDY},
    CHAT: {"messages": [members.USER], "seed": 1, **GREEDY},
    RESPONSES: {"input": members.TEXT * 2, "seed": 1, "temperature": 0, "max_output_tokens": 10},
    MESSAGES: {"messages": [members.USER], "top_k": 1, **GREEDY},
    GENERATE: {"token_ids": members.IDS},
}

Members = dict[str, Any]


@dataclass(frozen=True)
class Case:
    number: int
    path: str
    chosen: Members  # what sets it apart from its API's plainest request
    body: Members

    def __str__(self) -> str:
        chosen = {name: shorten(json.dumps(value)) for name, value in self.chosen.items()}
        return f"{self.path} " + ", ".join(f"{name}={value}" for name, value in chosen.items())


def shorten(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:70]}…{text[-30:]}"


def sampling_members() -> list[str]:
    """The OpenAPI document leaves `sampling_params` open, so these come from vLLM's source."""
    source = Path(sysconfig.get_path("purelib"), "vllm/sampling_params.py").read_text()
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    [fields] = [node.body for node in classes if node.name == "SamplingParams"]
    names = [ast.unparse(field.target) for field in fields if isinstance(field, ast.AnnAssign)]
    return [name for name in names if not name.startswith("_")]


def schemas(engine: Server) -> dict[str, list[str]]:
    """The names of the members of each API's request, and of `sampling_params`."""
    document = json.loads(engine.request("/openapi.json"))
    names = {SAMPLING: sampling_members()}
    for path in BASES:
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        name = schema["schema"]["$ref"].rpartition("/")[2]
        names[path] = list(document["components"]["schemas"][name]["properties"])
    return names


def choices(path: str, names: Sequence[str]) -> Iterator[Members]:
    """Each value of each member, with the other members that it needs."""
    values = members.COMMON | members.BY_API.get(path, {})
    if unknown := [name for name in names if name not in values]:
        raise Failure(f"checks/members.py has no values for these members of {path}: {unknown}")
    for name in names:
        needed = members.COMPANIONS.get(name, {})
        if name in ("tool_choice", "parallel_tool_calls"):
            needed = {**needed, "tools": values["tools"][0]}
        if path == CHAT and "logprobs" in needed:
            needed = {**needed, "logprobs": True}
        needed = {other: value for other, value in needed.items() if other in names}
        yield from ({**needed, name: value} for value in values[name])


def make_case(path: str, chosen: Members, number: int, names: dict[str, list[str]]) -> Case:
    """Its salt makes its cache hits the same in whatever order the cases are sent."""
    body = {"model": NAME, "cache_salt": f"case-{number}", **BASES[path]}
    if chosen.get("stream") and "stream_options" in names[path]:
        body["stream_options"] = {"include_usage": True}
    body |= chosen
    if "request_id" in body:
        body["request_id"] += f"-{number}"
    if path == GENERATE:
        inner = {name: body.pop(name) for name in chosen if name not in names[path]}
        body[SAMPLING] = {"seed": 1, **GREEDY, **body.get(SAMPLING, {}), **inner}
    return Case(number, path, chosen, body)


def cases(names: dict[str, list[str]], seed: int) -> list[Case]:
    """Every value alone, streamed and not, and then random mixtures of them."""
    rng, picks = random.Random(seed), []
    for path in BASES:
        alone = list(choices(path, names[path] + (names[SAMPLING] if path == GENERATE else [])))
        known = [{}, *alone, *(chosen for api, chosen in members.TOGETHER if api == path)]
        picks += [(path, {"stream": flag, **chosen}) for chosen in known for flag in (False, True)]
        for _ in range(MIXTURES_PER_API):
            parts = [{"stream": rng.random() < 0.5}, *rng.sample(alone, rng.randint(2, 5))]
            picks.append((path, {name: value for part in parts for name, value in part.items()}))
    return [make_case(path, chosen, number, names) for number, (path, chosen) in enumerate(picks)]
