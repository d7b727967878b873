"""Checks that MoRI-IO READ gives the right text when decode is full for longer than the hold."""

import contextlib
import http.client
import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from checks.apis import PATHS, Question
from rig import engines
from rig.servers import HOST, Failure, Server, run_server, wait_until

NAME = "full-decode"
MODE = "moriio-read"
HOLD_SECONDS = 8
SHORT, LONG = 12, 81  # the proxy expects ten tokens for each second of the hold
SEQUENCES = 5
BLOCK_TOKENS, BLOCKS = 32, 64
ENGINE_FLAGS = f"--max-num-seqs {SEQUENCES} --num-gpu-blocks-override {BLOCKS} --max-model-len 1024"


def outputs(server: Server, questions: Sequence[Question]) -> list[str]:
    with ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(lambda question: question.output(server), questions))


def compare(questions: Sequence[Question], got: Sequence[str], expected: Sequence[str]) -> None:
    rows = zip(questions, got, expected, strict=True)
    if wrong := [row for row in rows if row[1] != row[2]]:
        question, text, right = wrong[0]
        raise Failure(f"{len(wrong)} answers are wrong: {question} gave {text!r}, not {right!r}")


def holds_ended(proxy: Server) -> float:
    text = Server(engines.PROXY_METRICS_PORT, proxy.process, proxy.log).request("/metrics")
    return float(re.findall(r'decode_only_total\{reason="hold_ended"\} (\S+)', text)[0])


@contextlib.contextmanager
def filled(decode: Server) -> Iterator[None]:
    """Keeps all of decode's sequences busy, and more waiting in case those finish."""
    body = {"prompt": "Count:", "max_tokens": 300, "ignore_eos": True, "n": SEQUENCES}
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            client = http.client.HTTPConnection(HOST, decode.port)
            stack.callback(client.close)
            headers = {"content-type": "application/json"}
            client.request("POST", "/v1/completions", json.dumps(body), headers)
        if not wait_until(lambda: decode.metric("num_requests_waiting") > SEQUENCES, 60):
            raise Failure("decode did not fill up")
        yield


def overwrite_blocks(prefill: Server) -> None:
    """Runs other prompts until prefill has given up its holds, and then through all its blocks."""
    prompts = ([token] * (8 * BLOCK_TOKENS) for token in range(1000, 2000))

    def run_one() -> bool:
        prefill.request("/v1/completions", {"prompt": next(prompts), "max_tokens": 1})
        return not prefill.metric("kv_cache_usage_perc")

    if not wait_until(run_one, 120):
        raise Failure("prefill never gave up its holds")
    for _ in range(BLOCKS // 8):
        run_one()


def check_long_answers(proxy: Server, prefill: Server, decode: Server) -> str:
    """Without params, prefill is an ordinary server, so it says what is right."""
    questions = [Question(path, number, LONG) for number, path in enumerate(PATHS)]
    expected = outputs(prefill, questions)
    compare(questions, outputs(proxy, questions), expected)
    transferred, computed = (
        decode.metric("prompt_tokens_by_source_total", f'source="{source}"')
        for source in ("external_kv_transfer", "local_compute")
    )
    report = f"{transferred:.0f} prompt tokens transferred, {computed:.0f} computed"
    # Each leg computes the last token, and the second also the rest of the last block.
    if computed > len(questions) * (BLOCK_TOKENS + 1):
        raise Failure(report)
    return f"with room on decode, {len(questions)} long answers are right ({report})"


def check_late_answers(proxy: Server, prefill: Server, decode: Server) -> str:
    cases = [(path, tokens) for path in PATHS for tokens in (SHORT, LONG)]
    questions = [Question(path, 10 + index, tokens) for index, (path, tokens) in enumerate(cases)]
    expected = outputs(prefill, questions)
    with ThreadPoolExecutor(1) as pool:
        with filled(decode):
            waiting = decode.metric("num_requests_waiting")
            got = pool.submit(outputs, proxy, questions)
            wait_until(lambda: decode.metric("num_requests_waiting") > waiting, 60)
            overwrite_blocks(prefill)
        compare(questions, got.result(), expected)
    if (ended := holds_ended(proxy)) < len(questions):
        raise Failure(f"only {ended:.0f} of {len(questions)} requests waited past the hold")
    # A late read would also have left the wrong KV in decode's prefix cache.
    compare(questions, outputs(decode, questions), expected)
    return f"with decode full past the hold, {len(questions)} answers in five APIs are right"


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    print(f"{NAME}: starting two engines")
    hold = ["--kv-hold-secs", str(HOLD_SECONDS)]
    command = [proxy_binary, *engines.proxy_flags(MODE), *hold, *more_flags]
    with (
        engines.run_pair(MODE, proxy_binary, ENGINE_FLAGS.split(), HOLD_SECONDS) as pair,
        run_server(f"{NAME}-proxy", engines.PROXY_PORT, command) as proxy,
    ):
        proxy.wait_healthy(60)
        print(f"{NAME}:", check_long_answers(proxy, *pair))
        print(f"{NAME}:", check_late_answers(proxy, *pair))
