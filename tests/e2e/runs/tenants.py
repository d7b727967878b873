"""Checks that real engines take a tenant's priority and salt, and that its counts are theirs."""

import dataclasses
import re
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from checks import apis
from rig import engines
from rig.servers import HOME, Failure, Server, run_server, wait_until

NAME, MODE = "tenants", "nixl-pull"
# An engine that runs one request at a time shows its order.
ENGINE_FLAGS = ["--scheduling-policy", "priority", "--max-num-seqs", "1"]
TENANTS = "[tenants.chat]\nkeys = ['chat']\npriority = 10\n[tenants.batch]\nkeys = ['batch']\n"
TOKENS = 4


def counted(proxy: Server) -> Counter[str]:
    """The tokens of each kind, once no request is open."""
    metrics = Server(engines.PROXY_METRICS_PORT, proxy.process, proxy.log)
    is_idle = 'open_requests{tenant="chat"} 0\n'
    wait_until(lambda: is_idle in metrics.request("/metrics"), 10)
    pattern = r'^pdproxy_tenant_tokens_total{tenant="chat",.*kind="(\w+)"} (\d+)'
    found = re.findall(pattern, metrics.request("/metrics"), re.MULTILINE)
    return Counter({kind: int(count) for kind, count in found})


def check_counts(chat: Server, batch: Server, prefill: Server) -> str:
    for number, path in enumerate(apis.PATHS):
        question = apis.Question(path, number, TOKENS)
        usage = question.usage(prefill, stream=False)
        prompt = usage.get("prompt_tokens") or usage["input_tokens"]
        prompt += usage.get("cache_creation_input_tokens") or 0
        question.ask(batch)
        for is_repeated, stream in enumerate((False, True)):
            before = counted(chat)
            answer = chat.request(path, {**question.body(chat), "stream": stream})
            got = counted(chat) - before
            if (got["prompt"], got["output"]) != (prompt, TOKENS):
                raise Failure(f"{path} (stream: {stream}) counted {got}, but has {usage}")
            if bool(got["cached"]) != bool(is_repeated):
                raise Failure(f"{path}: a tenant's request {is_repeated + 1} counted {got}")
            if stream and '"prompt_tokens"' in answer:
                raise Failure(f"{path} sent a usage that was not asked for")
    return "counts equal one server's in five APIs, streamed and not, and no cache is shared"


def check_priority(chat: Server, batch: Server, decode: Server) -> str:
    def finish(client: Server, tokens: int, claimed: int) -> float:
        body = {"prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "priority": claimed}
        client.request("/v1/completions", body)
        return time.monotonic()

    def until(series: str, count: int) -> None:
        if not wait_until(lambda: decode.metric(series) == count, 30):
            raise Failure(f"decode's {series} does not reach {count}")

    with ThreadPoolExecutor(3) as pool:
        pool.submit(finish, batch, 150, 0)
        until("num_requests_running", 1)
        earlier = pool.submit(finish, batch, 10, -100)
        until("num_requests_waiting", 1)
        later = pool.submit(finish, chat, 10, 100)
        until("num_requests_waiting", 2)
        if later.result() > earlier.result():
            raise Failure("decode served the lower priority first")
    return "decode serves the higher tenant first, whatever priority the bodies claim"


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    print(f"{NAME}: starting two engines")
    file = HOME / "tenants.toml"
    file.write_text(TENANTS)
    command = [proxy_binary, *engines.proxy_flags(MODE), *more_flags]
    command += ["--tenants-file", str(file), "--tenant-cache-salt"]
    with (
        engines.run_pair(MODE, proxy_binary, ENGINE_FLAGS) as (prefill, decode),
        run_server(f"{NAME}-proxy", engines.PROXY_PORT, command) as proxy,
    ):
        proxy.wait_healthy(60)
        chat, batch = (dataclasses.replace(proxy, api_key=key) for key in ("chat", "batch"))
        print(f"{NAME}:", check_counts(chat, batch, prefill))
        print(f"{NAME}:", check_priority(chat, batch, decode))
