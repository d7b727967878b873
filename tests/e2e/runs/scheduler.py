"""Checks that the scheduler finds a real decode's limit, and measures what scheduling changes."""

import dataclasses
import re
import statistics
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rig import engines, generated_model
from rig.fleet import Fleet, Worker
from rig.servers import HOME, Failure, Server, run_server, wait_until
from runs.modes import LOAD_TESTERS

NAME, MODE = "scheduler", "nixl-pull"
SEQUENCES, BATCH_CLIENTS, BATCH_TOKENS = 8, 32, 300
PAIR = Worker("prefill", 0), Worker("decode", 1, flags=["--max-num-seqs", str(SEQUENCES)])
TENANTS = "[tenants.chat]\nkeys = ['chat']\npriority = 10\n[tenants.batch]\nkeys = ['batch']\n"
BENCH_ROUNDS = 3
BENCH_FLAGS = (
    "--dataset-name random --random-input-len 800 --random-output-len 16 --ignore-eos"
    " --prompt-token-ids --num-prompts 96 --max-concurrency 32 --disable-tqdm"
)


def complete(client: Server, tokens: int) -> float:
    """Returns how long the answer took."""
    began = time.monotonic()
    client.request("/v1/completions", {"prompt": "Once", "max_tokens": tokens, "ignore_eos": True})
    return time.monotonic() - began


def proxy_series(proxy: Server, pattern: str) -> float:
    text = Server(engines.PROXY_METRICS_PORT, proxy.process, proxy.log).request("/metrics")
    return sum(map(float, re.findall(rf"^pdproxy_{pattern} (\S+)", text, re.MULTILINE)))


def check_urgent(proxy: Server, decode: Server) -> str:
    chat, batch = (dataclasses.replace(proxy, api_key=key) for key in ("chat", "batch"))
    alone = statistics.median(complete(chat, 1) for _ in range(9))
    is_over = threading.Event()

    def keep_busy() -> None:
        while not is_over.is_set():
            complete(batch, BATCH_TOKENS)

    def has_moved_to_proxy() -> bool:
        held = proxy_series(proxy, 'waiting_requests{.*reason="decode"}')
        return held > BATCH_CLIENTS - SEQUENCES and not decode.metric("num_requests_waiting")

    with ThreadPoolExecutor(BATCH_CLIENTS) as pool:
        clients = [pool.submit(keep_busy) for _ in range(BATCH_CLIENTS)]
        try:
            if not wait_until(has_moved_to_proxy, 240):
                raise Failure("the batch still queues inside decode")
            beside = statistics.median(complete(chat, 1) for _ in range(9))
            signal = proxy_series(proxy, 'role_utilization_ratio{.*role="decode"}')
        finally:
            is_over.set()
    for client in clients:
        client.result()
    if signal < 1:
        raise Failure(f"decode is short of sequences, but its utilization is {signal:.3f}")
    return (
        f"an urgent token takes {beside:.3f} s beside a batch that fills decode, and {alone:.3f} s"
        f" alone; decode's utilization is {signal:.1f}"
    )


def bench(proxy: Server, seed: int) -> tuple[float, float]:
    """Returns requests a second, and the mean first token in milliseconds."""
    flags = f"bench serve --base-url {proxy.url} --model {generated_model.NAME} --seed {seed}"
    flags += f" --tokenizer {generated_model.write(0)} {BENCH_FLAGS}"
    command = [LOAD_TESTERS["vllm-rs"], *flags.split()]
    text = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    figures = dict(re.findall(r"^(\w[^:\n]*): +([\d.]+) *$", text, re.MULTILINE))
    if float(figures["Failed requests"]):
        raise Failure(f"some of the benchmark's requests failed: {text}")
    return float(figures["Request throughput (req/s)"]), float(figures["Mean TTFT (ms)"])


def measure_random_prompts(proxy_binary: str, fleet: Fleet) -> str:
    command = [
        proxy_binary,
        *engines.LISTEN_FLAGS,
        "--vllm-pd-disaggregation",
        "--kv-connector",
        "nixl",
    ]
    command += [flag for worker in PAIR for flag in fleet.flags_that_name(worker)]
    proxies = []
    for port, flags in (
        (engines.PROXY_PORT + 4, ["--place-at-once"]),
        (engines.PROXY_PORT + 5, []),
    ):
        ports = ["--port", str(port), "--prometheus-port", str(port + 2)]
        proxies.append(
            fleet.enter_context(run_server(f"{NAME}-{port}", port, command + ports + flags))
        )
        proxies[-1].wait_healthy(60)
    rounds = [
        [bench(proxy, 2 * number + index) for index, proxy in enumerate(proxies)]
        for number in range(BENCH_ROUNDS)
    ]
    throughput, first_token = (
        ", ".join(f"{scheduled[kind] / at_once[kind]:.2f}" for at_once, scheduled in rounds)
        for kind in (0, 1)
    )
    return f"to --place-at-once, throughput is {throughput} and the mean first token {first_token}"


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    file = HOME / "tenants.toml"
    file.write_text(TENANTS)
    with Fleet(NAME, MODE, proxy_binary) as fleet:
        fleet.launch(PAIR, ["--tenants-file", str(file), *more_flags])
        _, (decode,) = fleet.running[PAIR[1].number]
        print(f"{NAME}:", check_urgent(fleet.proxy, decode))
        print(f"{NAME}:", measure_random_prompts(proxy_binary, fleet))
