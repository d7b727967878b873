"""Hand-offs between real SGLang engines, with Mooncake over TCP."""

import contextlib
import json
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from checks import sglang_answers as answers
from rig import engines, fleet, generated_model, sglang
from rig.fleet import PATIENCE
from rig.servers import DIRECT, HOST, Failure, Server, new_log, run_server, wait_until

NEEDS = ("sglang", "rdma")
LONG = {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True, "max_tokens": 1500}
# It takes far longer than the wait for its KV, so only an abort can free that in time.
ENDLESS = {**LONG, "max_tokens": 15000}


def right_answers() -> tuple[list[answers.Answer], answers.Answer]:
    with sglang.run_engine("plain", 0) as plain:
        plain.wait_healthy(PATIENCE)
        return answers.ask_all(plain), answers.ask(plain, "/v1/completions", LONG, False)


def check_load_tester(proxy: Server, backend: str) -> str:
    prompts, tokens = 24, 16
    with tempfile.TemporaryDirectory() as folder, new_log(f"bench-{backend}").open("ab") as log:
        results, model = Path(folder, "results.jsonl"), generated_model.FOLDER
        flags = f"--backend {backend} --base-url {proxy.url} --model {generated_model.NAME}"
        flags += f" --tokenizer {model} --dataset-name random-ids --num-prompts {prompts}"
        flags += f" --random-input-len 200 --random-output-len {tokens} --random-range-ratio 1"
        flags += f" --max-concurrency 12 --output-file {results}"
        command = ["env", *sglang.ENV, sglang.PYTHON, "-m", "sglang.benchmark.server_traffic"]
        subprocess.run(
            [*command, *flags.split()], stdout=log, stderr=log, check=True, timeout=PATIENCE
        )
        result = json.loads(results.read_text())
    if (got := (result["completed"], result["total_output_tokens"])) != (prompts, prompts * tokens):
        raise Failure(f"the load tester's {backend} got {got} requests and tokens")
    return f"the load tester's {backend} got all {prompts * tokens} tokens"


@contextlib.contextmanager
def open_request(proxy: Server, path: str, body: answers.Body) -> Iterator[socket.socket]:
    """The client leaves on the way out."""
    data = json.dumps(body)
    with socket.create_connection((proxy.host, proxy.port), PATIENCE) as client:
        client.sendall(
            f"POST {path} HTTP/1.1\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode()
        )
        yield client


@contextlib.contextmanager
def stopped(engine: Server) -> Iterator[None]:
    engine.process.send(signal.SIGSTOP)
    try:
        yield
    finally:
        engine.process.send(signal.SIGCONT)


def until_waiting(engine: Server) -> None:
    if not wait_until(lambda: sglang.load(engine)[0] > 0, PATIENCE):
        raise Failure(f"{engine.url} got no leg")


def check_aborts(proxy: Server, prefill: Server, decode: Server) -> str:
    for stream in (True, False):
        body = {**ENDLESS, "stream": stream}
        with open_request(proxy, "/v1/completions", body):
            if not wait_until(lambda: sglang.load(decode)[1] > 20, PATIENCE):
                raise Failure("decode did not begin")
        sglang.check_released(prefill, decode)
        for waiting, partner in ((prefill, decode), (decode, prefill)):
            with stopped(partner), open_request(proxy, "/v1/completions", body):
                until_waiting(waiting)
            sglang.check_released(prefill, decode)
    return "KV usage is 0 after clients left in mid-stream, and while either leg waited"


def check_refusals(proxy: Server, prefill: Server, decode: Server) -> str:
    chat = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
    for path, body in (
        ("/v1/completions", {**LONG, "max_tokens": sglang.CONTEXT}),
        ("/v1/chat/completions", {**chat, "return_token_ids": True}),  # only decode refuses this
        ("/v1/chat/completions", {**chat, "n": 2, "temperature": -1}),
        ("/v1/completions", {**LONG, "echo": True, "logprobs": 1}),
    ):
        if (reply := proxy.send(path, body, sglang.RELEASE_SECONDS)).status != 400:
            raise Failure(f"{body} was answered with {reply.status}: {reply.text}")
        sglang.check_released(prefill, decode)
    return "KV usage is 0 after refusals"


def check_killed(proxy: Server, victim: Server, partner: Server, more_seconds: int = 0) -> str:
    victim.process.send(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(proxy.send, "/v1/completions", ENDLESS)
        until_waiting(partner)
        victim.process.stop(signal.SIGKILL)
        if (status := reply.result(sglang.RELEASE_SECONDS).status) not in (502, 503):
            raise Failure(f"a request whose worker was killed got {status}")
    released = sglang.check_released(partner, seconds=sglang.RELEASE_SECONDS + more_seconds)
    return f"{released} after {victim.log.stem} was killed"


def check_resume(proxy: Server, decode: Sequence[Server], right: answers.Answer) -> Server:
    """Returns the decode engine that is left."""
    body = {**LONG, "stream": True, "stream_options": {"include_usage": True}}
    with DIRECT.open(proxy.url + "/v1/completions", json.dumps(body).encode(), PATIENCE) as reply:
        start = b"".join(reply.readline() for _ in range(40))
        is_used = [reply.headers["x-pdproxy-decode"].startswith(one.address) for one in decode]
        decode[is_used.index(True)].process.stop(signal.SIGKILL)
        parts = answers.parts_of((start + reply.read()).decode())
    if answers.Answer(answers.texts_of(parts), answers.counts_of(parts, answers.COUNTS)) != right:
        raise Failure("the resumed stream differs from one server's answer")
    if "its stream goes on" not in proxy.log.read_text():
        raise Failure("the stream had ended before its engine was killed")
    return decode[is_used.index(False)]


def check_sidecar(binary: str, prefill: Server, decode: Server, right: list[answers.Answer]) -> str:
    prefill.request("/flush_cache")
    port = engines.PROXY_PORT + 5
    flags = f"sidecar --kv-connector sglang --secure-proxy=false --ebpf=off --host {HOST}"
    flags += f" --port {port} --model-server-port {decode.port}"
    with run_server("sglang-sidecar", port, [binary, *flags.split()]) as sidecar:
        sidecar.wait_healthy(PATIENCE)
        named = replace(sidecar, headers={"x-prefiller-host-port": prefill.address})
        return f"through the sidecar, {answers.check_equal(named, right)}"


def check(binary: str, more_flags: Sequence[str]) -> None:
    def say(result: str) -> None:
        print(f"sglang: {result}")

    generated_model.write(0)
    # The checks stop engines for a while, and the proxy must go on sending them legs.
    flags = ["--health-failure-threshold", "1000", "--disable-circuit-breaker", *more_flags]
    with contextlib.ExitStack() as stack:
        prefill, spare = (stack.enter_context(sglang.run_engine("prefill", n)) for n in (1, 2))
        both = [stack.enter_context(sglang.run_engine("decode", n)) for n in (3, 4)]
        right, long_answer = right_answers()
        with sglang.run_proxy(binary, [prefill], both, ["--resume-streams", *more_flags]) as proxy:
            decode = check_resume(proxy, both, long_answer)
            say("a completion whose decode was killed equals one server's")
        with sglang.run_proxy(binary, [prefill], [decode], more_flags) as proxy:
            say(answers.check_equal(proxy, right))
            for backend in ("sglang", "sglang-oai-chat"):
                say(check_load_tester(proxy, backend))
            say(check_refusals(proxy, prefill, decode))
        say(check_sidecar(binary, prefill, decode, right))
        with sglang.run_proxy(binary, [prefill], [decode], flags) as proxy:
            say(check_aborts(proxy, prefill, decode))
            say(check_killed(proxy, prefill, decode, sglang.UNCONFIRMED_SECONDS))
        with sglang.run_proxy(binary, [spare], [decode], flags) as proxy:
            say(check_killed(proxy, decode, spare))


def check_ranks(binary: str, more_flags: Sequence[str]) -> None:
    """With DP 2 on both sides, each API must reach all four pairs of ranks."""
    generated_model.write(0)
    with (
        sglang.run_engine("prefill", 1, ranks=2) as prefill,
        sglang.run_engine("decode", 2, ranks=2) as decode,
    ):
        right, _ = right_answers()
        with sglang.run_proxy(
            binary, [prefill], [decode], ["--policy", "random", *more_flags]
        ) as proxy:
            for (path, body), expected in zip(answers.questions(), right, strict=True):
                pairs: set[tuple[str | None, str | None]] = set()
                while len(pairs) < (4 if len(expected.texts) == 1 and "echo" not in body else 1):
                    reply = proxy.send(path, body)
                    parts = answers.parts_of(reply.text)
                    if answers.texts_of(parts) != expected.texts:
                        raise Failure(f"{path} answered {reply.status}: {reply.text}")
                    ran_on = {
                        f"{decode.address}@{p['meta_info']['dp_rank']}"
                        for p in parts
                        if "meta_info" in p
                    }
                    if len(expected.texts) == 1 and ran_on - {reply.slot("decode")}:
                        raise Failure(f"a leg for {reply.slot('decode')} ran on {ran_on}")
                    pairs.add((reply.slot("prefill"), reply.slot("decode")))
        released = sglang.check_released(prefill, decode)
        print(f"sglang-dp: every pair of ranks gave the right text, and {released}")


def check_mixed(binary: str, more_flags: Sequence[str]) -> None:
    """Moves one model's traffic from a pair of vLLM engines to a pair of SGLang's."""
    model = str(generated_model.write(0))
    with contextlib.ExitStack() as stack:

        def start_vllm(role: str, port: int) -> Server:
            config, env = engines.named_connector("nixl-pull", role, port)
            flags = [*fleet.FLAGS, "--kv-transfer-config", config]
            return stack.enter_context(engines.run_engine(role, port, flags, env, model=model))

        prefill = [start_vllm("kv_producer", engines.PREFILL_PORT)]
        decode = [start_vllm("kv_consumer", engines.DECODE_PORT)]
        prefill.append(stack.enter_context(sglang.run_engine("prefill", 1)))
        decode.append(stack.enter_context(sglang.run_engine("decode", 2)))
        proxy = stack.enter_context(sglang.run_proxy(binary, prefill, decode, more_flags))
        path, body = next(answers.questions())
        texts = set()
        for index, group in enumerate([model, f"sglang:{model}"]):
            proxy.open("/groups", {"weights": {group: 1}}, PATIENCE, "PUT")
            for _ in range(8):
                reply = proxy.send(path, body)
                slots = [reply.slot("prefill"), reply.slot("decode")]
                if slots != [f"{prefill[index].address}@0", f"{decode[index].address}@0"]:
                    raise Failure(f"a request for {group} went to {slots}: {reply.text}")
                texts.add(answers.texts_of(answers.parts_of(reply.text))[0])
        if len(texts) != 1:
            raise Failure(f"the engines' texts differ: {texts}")
        print(
            "sglang-mixed: the traffic followed the weights, with the same text from both engines"
        )
