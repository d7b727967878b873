"""Checks that a real engine does what the virtual fleet's model of one is tested to do."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rig import fleet
from rig.servers import Failure, Server

NAME = "engine-model"
SCRIPT = json.loads((Path(__file__).parents[2] / "replay/script.json").read_text())
BLOCK_TOKENS, ENGINE_BLOCK_TOKENS = 512, 32


def prompt(session: int, blocks: int) -> list[int]:
    return [100] * BLOCK_TOKENS + [100 + session] * (BLOCK_TOKENS * (blocks - 1))


def cached_blocks(engine: Server, session: int, blocks: int) -> float:
    body = {"prompt": prompt(session, blocks), "max_tokens": 1}
    details = json.loads(engine.request("/v1/completions", body))["usage"]["prompt_tokens_details"]
    return float(details["cached_tokens"] / BLOCK_TOKENS if details else 0)


def events(engine: Server) -> str:
    """The prompts in the order of their first tokens, as digits, and of their last, as letters.

    The server may reorder tokens that come close together, so the script keeps these steps apart.
    """
    prompts = [prompt(*one) for one in SCRIPT["together"]]
    body = {"prompt": prompts, "max_tokens": SCRIPT["output"], "ignore_eos": True, "stream": True}
    order, seen = "", Counter[int]()
    for line in engine.request("/v1/completions", body).splitlines():
        for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else []:
            index = choice["index"]
            order += "" if seen[index] else str(index)
            order += chr(ord("a") + index) if choice["finish_reason"] else ""
            seen[index] += 1
    return order


def check(_proxy_binary: str, _more_flags: Sequence[str]) -> None:
    # vLLM keeps one block for itself.
    blocks = SCRIPT["cache_blocks"] * BLOCK_TOKENS // ENGINE_BLOCK_TOKENS + 1
    flags = (
        f"--num-gpu-blocks-override {blocks} --max-model-len 8000 --enable-prompt-tokens-details"
        f" --max-num-batched-tokens {SCRIPT['budget']} --max-num-seqs {SCRIPT['max_sequences']}"
    )
    with fleet.run_plain(NAME, flags=flags.split()) as engine:
        got = [cached_blocks(engine, *one) for one in SCRIPT["one_by_one"]], events(engine)
    if got != (SCRIPT["cached_blocks"], SCRIPT["events"]):
        raise Failure(f"the engine's hits and events were {got}")
    print(f"{NAME}: the hits of {len(got[0])} prompts and the order of events are the model's")
