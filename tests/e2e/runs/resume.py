"""Checks that streams go on exactly when they are cut or moved, or when their engine is killed."""

import contextlib
import random
import signal
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from checks import streams
from checks.streams import CHAT, COMPLETIONS, GREEDY, Request
from rig import engines
from rig.servers import HOST, Failure, Server, run_server

NAME, MODE = "resume", "nixl-pull"
RELAY_PORT, SPARE_PORT = 22040, 22070
CUTS, TOKENS = 50, 30
# The small model cannot write Chinese or emoji, but it can copy them.
TEXTS = {
    "English": "A quick brown fox met the old fisherman by the sea, and they talked of boats, "
    "of nets and of the weather until the sun went down behind the hills.",
    "Chinese": "今天天气很好，我们一起去公园散步，看见了许多美丽的花。",
    "emoji": "🦊🌊 🎣🚤 🌅🌲 🐟🐠 🍎🍋 🚀🌙 🎈🎁",
}
SECRET = "The password is swordfish."


def requests_for(text: str, tokens: int = TOKENS) -> list[Request]:
    repeated = f"{text}\n{text}\n{text[:2]}"
    messages = [
        {"role": "system", "content": SECRET},
        {"role": "user", "content": "Repeat this."},
        {"role": "assistant", "content": repeated},
    ]
    chat = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    common = {**GREEDY, "max_tokens": tokens}
    return [
        (COMPLETIONS, {**common, "prompt": f"{SECRET}\n{repeated}"}),
        (CHAT, {**common, **chat}),
    ]


def with_stop(prefill: Server, request: Request) -> Request:
    """The stop string spans several tokens near the answer's end."""
    text = streams.listen(prefill, request).text
    length = max(3, len(text) // 12)
    return request[0], {**request[1], "stop": [text[-length - 1 : -1]]}


def cut_and_compare(
    proxy: Server, reference: Server, request: Request, cuts: Sequence[int]
) -> tuple[list[streams.Heard], int]:
    """Returns the streams that were whole, and the number that ended in a counted error."""

    def errors_counted() -> int:
        return sum(count for result, count in streams.results(proxy).items() if result != "ok")

    unbroken, before = streams.listen(reference, request), errors_counted()
    with ThreadPoolExecutor(13) as pool:
        all_heard = list(pool.map(lambda cut: streams.listen(proxy, request, cut), cuts))
    for cut, heard in zip(cuts, all_heard, strict=True):
        if not (heard.is_start_of(unbroken) if heard.has_error else heard == unbroken):
            raise Failure(f"cut at byte {cut}, the client got {heard}, not {unbroken}")
    errors = sum(heard.has_error for heard in all_heard)
    if errors != (counted := errors_counted() - before):
        raise Failure(f"{errors} streams ended in an error, but {counted} were counted")
    return [heard for heard in all_heard if heard.is_whole], errors


def check_cuts(proxy: Server, prefill: Server) -> Iterator[str]:
    """Without params, prefill is an ordinary server, so it says what is right."""
    rng = random.Random(1)
    for language, text in TEXTS.items():
        for has_stop in (False, True):
            errors, before = 0, streams.results(proxy).get("ok", 0)
            for plain in requests_for(text):
                request = with_stop(prefill, plain) if has_stop else plain
                if streams.listen(prefill, request).text.isascii() != text.isascii():
                    raise Failure(f"the model does not answer in {language}")
                length = streams.length_with_ids(prefill, request)
                # A cut in the head or the first events is only retried.
                cuts = rng.sample(range(length // 5, length), CUTS // 2)
                errors += cut_and_compare(proxy, prefill, request, cuts)[1]
            resumed = streams.results(proxy).get("ok", 0) - before
            kind = f"{language} with{'' if has_stop else 'out'} a stop string"
            report = f"{kind}: of {CUTS} cuts, {resumed} resumed and {errors} counted errors"
            if not has_stop and resumed < 0.95 * CUTS:
                raise Failure(report)
            yield report


def check_pause(proxy: Server, prefill: Server) -> str:
    request = requests_for(TEXTS["English"])[1]
    middle = streams.length_with_ids(prefill, request) // 2
    usual, resumed = (
        1000
        * statistics.median(streams.listen(proxy, request, cut).longest_pause for _ in range(5))
        for cut in (None, middle)
    )
    return f"a lone stream's longest pause is {resumed:.0f} ms if cut, and {usual:.0f} ms if not"


def check_move_and_kill(proxy: Server, prefill: Server, decodes: Sequence[Server]) -> Iterator[str]:
    def running() -> Server:
        return next(engine for engine in decodes if engine.metric("num_requests_running"))

    def evacuate() -> None:
        proxy.request(f"/workers/{HOST}:{running().port}/drain?move=true", {})

    request = requests_for(TEXTS["Chinese"], 60)[1]
    unbroken = streams.listen(prefill, request)
    for what, series, act in (
        ("evacuated", "moves", evacuate),
        ("killed", "resumes", lambda: running().process.stop(signal.SIGKILL)),
    ):
        heard = streams.listen(proxy, request, after_fifth_event=act)
        if heard != unbroken or streams.results(proxy, series) != {"ok": 1}:
            raise Failure(f"{what}: {streams.results(proxy, series)}, {heard}, not {unbroken}")
        yield f"a stream whose engine was {what} is right, after {heard.longest_pause:.2f} s"
        for engine in decodes:
            proxy.request(f"/workers/{HOST}:{engine.port}/undrain", {})


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    print(f"{NAME}: starting three engines")

    @contextlib.contextmanager
    def run_proxy(decode_urls: Sequence[str]) -> Iterator[Server]:
        flags = [*engines.proxy_flags(MODE)[:-2], "--resume-streams", "--disable-circuit-breaker"]
        flags += [word for url in decode_urls for word in ("--decode", url)]
        command = [proxy_binary, *flags, *more_flags]
        with run_server(f"{NAME}-proxy", engines.PROXY_PORT, command) as proxy:
            proxy.wait_healthy(60)
            yield proxy

    config, env = engines.connector(MODE, "kv_consumer", SPARE_PORT, proxy_binary, 0)
    flags = ["--kv-transfer-config", config]
    with (
        engines.run_engine(f"{NAME}-spare", SPARE_PORT, flags, env) as spare,
        engines.run_pair(MODE, proxy_binary) as (prefill, decode),
    ):
        spare.wait_healthy(300)
        with streams.cutting_relay(RELAY_PORT, decode) as url, run_proxy([url]) as proxy:
            for report in check_cuts(proxy, prefill):
                print(f"{NAME}:", report)
            print(f"{NAME}:", check_pause(proxy, prefill))
            print(f"{NAME}:", engines.check_released(prefill, decode))
        with run_proxy([decode.url, spare.url]) as proxy:
            for report in check_move_and_kill(proxy, prefill, [decode, spare]):
                print(f"{NAME}:", report)
