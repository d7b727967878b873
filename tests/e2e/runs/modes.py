"""Checks that a proxy in front of real vLLM engines answers as one server does."""

import hashlib
import json
import re
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

from checks import abuse, apis, clients, gist, restarts, sequences
from rig import engines
from rig.engines import RELEASE_SECONDS, BlocksHeld, check_released
from rig.servers import HOME, LOGS, Failure, Server, run_server, wait_until
from runs import sidecar

Request = tuple[str, dict[str, Any]]  # path and body

GREEDY = {"model": engines.MODEL, "max_tokens": 24, "temperature": 0}
STORY = "Once upon a time, in a village by the sea, there lived an old fisherman. " * 8 + "One day"
PRICES = " ".join(f"Item {i} costs {i * 7} coins." for i in range(40)) + " The cost of item 3 is"
QUESTION = [{"role": "user", "content": "Name three colours."}]
# From under one KV block to thirteen. No two share a block, so the prefix cache stays out of it.
REQUESTS: list[Request] = [
    ("/v1/completions", {**GREEDY, "prompt": "The capital of France is"}),
    ("/v1/completions", {**GREEDY, "prompt": "def fibonacci(n):", "stream": True}),
    ("/v1/completions", {**GREEDY, "prompt": STORY}),
    ("/v1/completions", {**GREEDY, "prompt": PRICES}),
    ("/v1/chat/completions", {**GREEDY, "messages": QUESTION, "stream": True}),
]
LOAD_TESTERS = {
    "vllm-rs": str(Path(sysconfig.get_path("purelib"), "vllm/vllm-rs")),
    "vllm": str(Path(sys.prefix, "bin/vllm")),
}
BENCH_REQUESTS, BENCH_OUTPUT_TOKENS = 16, 16
ABORTS, REFUSALS = 50, 20
NIXL_LEASE_SECONDS = 30


class Baseline(TypedDict):
    answers: list[str]
    prompt_tokens: float
    clients: dict[str, Any]


def answer(server: Server, request: Request) -> str:
    path, body = request
    response = server.request(path, body)
    if not body.get("stream"):
        return str(json.loads(response)["choices"][0]["text"])
    events = re.findall(r"^data: (.*)$", response, re.MULTILINE)
    if events[-1:] != ["[DONE]"]:
        raise Failure(f"a stream from {path} does not end with [DONE]")
    choices = [choice for event in events[:-1] for choice in json.loads(event)["choices"]]
    return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)


def answers(server: Server) -> list[str]:
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(lambda request: answer(server, request), REQUESTS))


def prompt_tokens(engine: Server, source: str) -> float:
    return engine.metric("prompt_tokens_by_source_total", f'source="{source}"')


def load_baseline() -> Baseline:
    """What one server without a connector answers. Computed once per set of inputs."""
    key = hashlib.sha256(
        json.dumps(
            [engines.RELEASE, engines.MODEL, REQUESTS, engines.SERVE_FLAGS, clients.SOURCE]
        ).encode()
    ).hexdigest()
    path = HOME / "baselines" / f"{key[:16]}.json"
    if not path.exists():
        print("baseline: starting one server")
        with engines.run_engine("baseline", engines.PREFILL_PORT, [], {}) as server:
            server.wait_healthy(300)
            texts = answers(server)
            tokens = server.metric("prompt_tokens_total")
            baseline = Baseline(answers=texts, prompt_tokens=tokens, clients=clients.ask(server))
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(baseline, indent=1))
    stored: Baseline = json.loads(path.read_text())
    return stored


def check_output(proxy: Server, baseline: Baseline) -> str:
    for index, (got, expected) in enumerate(zip(answers(proxy), baseline["answers"], strict=True)):
        if got != expected:
            raise Failure(f"request {index} answered {got!r}, but one server says {expected!r}")
    return f"{len(REQUESTS)} greedy answers equal one server's"


def check_transfer(mode: str, decode: Server, baseline: Baseline) -> str:
    """Equal output proves little alone: a decode engine given no KV prefills for itself."""
    # In READ the decode engine computes each prompt's last token.
    may_compute = len(REQUESTS) if mode == "moriio-read" else 0
    transferred = prompt_tokens(decode, "external_kv_transfer")
    total = baseline["prompt_tokens"]
    report = f"of {total:.0f} prompt tokens, {transferred:.0f} were transferred"
    # What decode computed is no measure, as it includes the proxy's probe of the weights.
    if transferred < total - may_compute:
        raise Failure(report)
    return report


def check_clients(proxy: Server, decode: Server, baseline: Baseline) -> str:
    before = prompt_tokens(decode, "external_kv_transfer")
    got = clients.ask(proxy)
    for name, expected in baseline["clients"].items():
        if not gist.agree(got[name], expected):
            raise Failure(f"{name} gave {got[name]!r}, but one server gives {expected!r}")
    transferred = prompt_tokens(decode, "external_kv_transfer") - before
    if not transferred:
        raise Failure("no client's prompt was transferred")
    return f"{', '.join(got)} equal one server's ({transferred:.0f} tokens transferred)"


def check_usage(proxy: Server, prefill: Server) -> str:
    """Only prefill has seen each prompt before, so decode's own count would differ."""
    cases = [(path, stream) for path in apis.PATHS for stream in (False, True)]
    for number, (path, stream) in enumerate(cases):
        question = apis.Question(path, number, 2)
        question.ask(prefill)
        hits = apis.cached_tokens(question.usage(prefill, stream=False))
        told = apis.cached_tokens(question.usage(proxy, stream=stream))
        if told != hits or not hits:
            raise Failure(f"{path} (stream: {stream}) reports {told} cached tokens, not {hits}")
    return "cached tokens are prefill's in five APIs, streamed and not"


def check_forced_tool(proxy: Server, prefill: Server) -> str:
    """Without params, prefill is an ordinary server, so it says what is right."""
    schema = {"type": "object", "properties": {"warm": {"type": "boolean"}}, "required": ["warm"]}
    tool = {"name": "report", "input_schema": {**schema, "additionalProperties": False}}
    body = {**GREEDY, "max_tokens": 60, "messages": QUESTION, "tools": [tool]}

    def content(server: Server, choice: dict[str, str]) -> list[Any]:
        message = json.loads(server.request("/v1/messages", {**body, "tool_choice": choice}))
        return [{**block, "id": None} for block in message["content"]]

    for choice in ({"type": "tool", "name": "report"}, {"type": "any"}):
        if (got := content(proxy, choice)) != (expected := content(prefill, choice)):
            raise Failure(f"tool_choice {choice} gave {got}, but one server gives {expected}")
    return "messages that must call a tool equal one server's"


def check_clean_up(proxy: Server, prefill: Server, decode: Server, mode: str) -> str:
    """A serial prefill that ends just as its leg is closed keeps its blocks for its own hold.

    That is rare where a leak is not, so a second round decides. It must find those blocks gone too.
    """
    try:
        return clean_up_once(proxy, prefill, decode, mode)
    except BlocksHeld as first:
        if mode not in ("nixl-pull", "moriio-read"):
            raise
        time.sleep(engines.HOLD_SECONDS)
        return f"{clean_up_once(proxy, prefill, decode, mode)} (in a first round, {first})"


def clean_up_once(proxy: Server, prefill: Server, decode: Server, mode: str) -> str:
    abuse.abort(proxy, ABORTS)
    abuse.be_refused(proxy, REFUSALS, schema_errors=mode.startswith("moriio"))

    # Abandoned prompts are still being computed for a while.
    metrics = Server(engines.PROXY_METRICS_PORT, proxy.process, proxy.log)
    if not wait_until(lambda: "cleanups_pending 0\n" in metrics.request("/metrics"), 240):
        raise Failure("the proxy's clean-ups do not end")
    # A concurrent push leg that decode refuses cannot name prefill's request to release it.
    seconds = RELEASE_SECONDS + (NIXL_LEASE_SECONDS if mode == "nixl-push" else 0)
    released = check_released(prefill, decode, seconds)
    return f"after {ABORTS} aborts and {REFUSALS} refusals, {released}"


def check_bench(mode: str, tester: str, proxy: Server) -> str:
    log = LOGS / f"{mode}-bench-{tester}.log"
    flags = (
        f"bench serve --base-url {proxy.url} --model {engines.MODEL} --dataset-name random"
        f" --random-input-len 64 --random-output-len {BENCH_OUTPUT_TOKENS} --ignore-eos"
        f" --num-prompts {BENCH_REQUESTS} --max-concurrency 4 --disable-tqdm"
    )
    with log.open("wb") as output:
        command = [LOAD_TESTERS[tester], *flags.split()]
        subprocess.run(command, stdout=output, stderr=output, timeout=300, check=False)
    figures = dict(re.findall(r"^(\w[^:\n]*): +([\d.]+) *$", log.read_text(), re.MULTILINE))
    requests = int(figures.get("Successful requests", 0))
    tokens = int(figures.get("Total generated tokens", 0))
    report = (
        f"{tester} bench serve: {requests}/{BENCH_REQUESTS} requests, "
        f"{tokens}/{BENCH_REQUESTS * BENCH_OUTPUT_TOKENS} tokens"
    )
    if (requests, tokens) != (BENCH_REQUESTS, BENCH_REQUESTS * BENCH_OUTPUT_TOKENS):
        raise Failure(f"{report}; see {log}")
    return report


def check_mode(mode: str, proxy_binary: str, more_flags: Sequence[str]) -> None:
    baseline = load_baseline()
    print(f"{mode}: starting two engines")
    command = [proxy_binary, *engines.proxy_flags(mode), "--resume-streams", *more_flags]
    with (
        engines.run_pair(mode, proxy_binary) as (prefill, decode),
        run_server(f"{mode}-proxy", engines.PROXY_PORT, command) as proxy,
    ):
        proxy.wait_healthy(60)
        print(f"{mode}:", check_output(proxy, baseline))
        print(f"{mode}:", check_released(prefill, decode))
        print(f"{mode}:", check_transfer(mode, decode, baseline))
        print(f"{mode}:", check_clients(proxy, decode, baseline))
        print(f"{mode}:", check_usage(proxy, prefill))
        print(f"{mode}:", check_forced_tool(proxy, prefill))
        for report in sequences.check(proxy, prefill, decode):
            print(f"{mode}:", report)
        for tester in LOAD_TESTERS:
            print(f"{mode}:", check_bench(mode, tester, proxy))
        print(f"{mode}:", check_released(prefill, decode))
        print(f"{mode}:", check_clean_up(proxy, prefill, decode, mode))
        for report in restarts.check(mode, proxy_binary, proxy, prefill, decode):
            print(f"{mode}:", report)


def check_sidecar(name: str, proxy_binary: str, more_flags: Sequence[str]) -> None:
    baseline = load_baseline()
    mode = sidecar.MODES[name]
    print(f"{name}: starting two engines")
    with engines.run_pair(mode, proxy_binary) as (prefill, decode):
        with sidecar.run(mode, proxy_binary, more_flags) as proxy:
            print(f"{name}:", check_output(proxy, baseline))
            print(f"{name}:", check_transfer(mode, decode, baseline))
            print(f"{name}:", sidecar.check_passed_routes(proxy, decode))
            print(f"{name}:", check_usage(proxy, prefill))
            print(f"{name}:", sequences.check_list(proxy, prefill, decode))
            print(f"{name}:", sequences.check_choices(proxy, prefill, decode))
            print(f"{name}:", check_clean_up(proxy, prefill, decode, mode))
        if mode == "moriio-write":
            with sidecar.run(
                mode, proxy_binary, ["--moriio-parallel-dispatch", *more_flags]
            ) as proxy:
                print(f"{name}, parallel:", check_output(proxy, baseline))
                print(f"{name}, parallel:", check_clean_up(proxy, prefill, decode, mode))
