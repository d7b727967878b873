"""Checks that prefixes, and streams that move, are fetched from the worker that has them."""

import json
import random
import signal
import string
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from checks import greedy, streams
from checks.transfers import check_released
from rig import generated_model
from rig.fleet import Fleet, Worker, run_plain
from rig.servers import Failure, Server
from runs.scheduler import proxy_series

NAME, MODE = "fetch", "nixl-pull"
BLOCK_TOKENS, TURNS, CLIENTS, CONVERSATIONS = 32, 500, 3, 12
LONG = ["--max-model-len", "8192"]
ROOMY = [*LONG, "--kv-cache-memory-bytes", "300000000"]
# Prefill has room for two conversations.
PREFILL = Worker("prefill", 0, kv_role="kv_both", flags=[*LONG, "--num-gpu-blocks-override", "300"])
DECODE = Worker("decode", 1, flags=ROOMY)
FIRST_WORDS, TURN_WORDS, MOST_MESSAGES = 1200, 12, 21
# NIXL's lease, after which a worker frees the blocks that a killed one was to take.
LEASE_SECONDS = 30


def words(rng: random.Random, count: int) -> str:
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=4)) for _ in range(count))


@dataclass
class Conversation:
    rng: random.Random
    messages: list[dict[str, str]] = field(default_factory=list)

    def edit(self) -> None:
        message = self.rng.choice(self.messages)
        middle = self.rng.randrange(len(message["content"]) + 1)
        message["content"] = f"{message['content'][:middle]} edited {message['content'][middle:]}"

    def take_turn(self, proxy: Server, plain: Server) -> int:
        """Fails unless the answer is the plain server's. Returns the prompt's length."""
        if len(self.messages) > MOST_MESSAGES:
            self.messages.clear()
        length = TURN_WORDS if self.messages else FIRST_WORDS
        self.messages.append({"role": "user", "content": words(self.rng, length)})
        body = {"messages": self.messages, "max_tokens": 6, "temperature": 0}
        answer = json.loads(proxy.request(streams.CHAT, body))
        got = answer["choices"][0]["message"]["content"]
        scored = json.loads(
            plain.request(streams.CHAT, {**body, "logprobs": True, "top_logprobs": 2})
        )
        [choice] = scored["choices"]
        steps = [step["top_logprobs"] for step in choice["logprobs"]["content"]]
        is_clear = all(
            best["logprob"] - next["logprob"] > greedy.LEAST_LEAD for best, next in steps
        )
        if got != choice["message"]["content"]:
            if is_clear:
                raise Failure(f"a turn gave {got!r}, but one server gives {choice['message']}")
            print(f"{NAME}: a turn differs where two tokens are too close to call")
        self.messages.append({"role": "assistant", "content": got})
        return int(answer["usage"]["prompt_tokens"])


def computed(fleet: Fleet) -> float:
    source = 'source="local_compute"'
    return sum(server.metric("prompt_tokens_by_source_total", source) for server in fleet.servers())


def fetches(fleet: Fleet, result: str, source: str = r"\w+") -> int:
    labels = f'source="{source}",result="{result}"'
    return int(proxy_series(fleet.proxy, f"prefix_fetches_total{{{labels}}}"))


def check_from_decode(fleet: Fleet, plain: Server, conversations: int) -> str:
    """They take turns, so prefill has evicted each one by the time that it comes back."""
    talks = [
        Conversation(random.Random(f"{fleet.name}{number}")) for number in range(conversations)
    ]
    shares = []
    for talk in talks * (2 + 18 // conversations):
        before = computed(fleet), fetches(fleet, "ok", "decode")
        tokens = talk.take_turn(fleet.proxy, plain)
        if fetches(fleet, "ok", "decode") > before[1]:
            shares.append((computed(fleet) - before[0]) / tokens)
    others = {
        result: fetches(fleet, result) for result in ("source_computed", "timed_out", "failed")
    }
    report = (
        f"{len(shares)} turns fetched from decode, and at most {max(shares, default=1):.1%} of each"
        f" was computed; other results were {others}"
    )
    if len(shares) < conversations / 2 or max(shares) >= 0.1 or others["failed"]:
        raise Failure(report)
    return report


def check_move(fleet: Fleet, plain: Server) -> str:
    body = {**streams.GREEDY, "model": generated_model.NAME, "max_tokens": 300, "ignore_eos": True}
    request = streams.COMPLETIONS, {**body, "prompt": words(random.Random(1), 2 * FIRST_WORDS)}
    unbroken, before, drained = streams.listen(plain, request), computed(fleet), []

    def evacuate() -> None:
        [old] = (one for one in fleet.servers("decode") if one.metric("num_requests_running"))
        fleet.proxy.request(f"/workers/{old.address}/drain?move=true", {})
        drained.append(old)

    heard = streams.listen(fleet.proxy, request, after_fifth_event=evacuate)
    again = computed(fleet) - before - unbroken.usage[0]
    if heard != unbroken or streams.results(fleet.proxy, "moves") != {"ok": 1}:
        raise Failure(f"{streams.results(fleet.proxy, 'moves')}: {heard}, not {unbroken}")
    fleet.proxy.request(f"/workers/{drained[0].address}/undrain", {})
    report = (
        f"a stream after {unbroken.usage[0]} tokens moved in {heard.longest_pause:.2f} s,"
        f" with {again:.0f} tokens computed"
    )
    if again >= 2 * BLOCK_TOKENS:
        raise Failure(report)
    return report


def check_turns(fleet: Fleet, plain: Server, victims: Sequence[Worker]) -> Iterator[str]:
    """Each victim is killed at its share of the turns, while others fetch from it."""
    numbers, lock = iter(range(TURNS)), threading.Lock()
    kills = {TURNS * (2 + index) // 5: worker for index, worker in enumerate(victims)}

    def converse(client: int) -> None:
        rng = random.Random(client)
        talks = [Conversation(rng) for _ in range(CONVERSATIONS // CLIENTS)]
        while True:
            with lock:
                number = next(numbers, None)
            if number is None:
                return
            if number in kills:
                for server in fleet.running.pop(kills[number].number)[1]:
                    server.process.stop(signal.SIGKILL)
            talk = rng.choice(talks)
            if talk.messages and rng.random() < 0.15:
                talk.edit()
            talk.take_turn(fleet.proxy, plain)

    before = fetches(fleet, "ok")
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(converse, range(CLIENTS)))
    results = ("ok", "source_computed", "timed_out", "failed")
    counts = {
        source: [fetches(fleet, one, source) for one in results] for source in ("prefill", "decode")
    }
    report = f"{TURNS} turns equal one server's; fetches by source, as {results}, were {counts}"
    if fetches(fleet, "ok") - before < TURNS / 10:
        raise Failure(report)
    yield report
    yield check_released(fleet, 2 * LEASE_SECONDS)


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    spares = replace(DECODE, number=3), replace(PREFILL, number=2)
    with run_plain(f"{NAME}-plain", flags=ROOMY) as plain, Fleet(NAME, MODE, proxy_binary) as fleet:
        fleet.launch([PREFILL, spares[1], DECODE, spares[0]], ["--resume-streams", *more_flags])
        print(f"{NAME}:", check_from_decode(fleet, plain, CONVERSATIONS))
        print(f"{NAME}:", check_move(fleet, plain))
        print(f"{NAME}:", check_released(fleet))
        for report in check_turns(fleet, plain, spares):
            print(f"{NAME}:", report)


def check_shapes(proxy_binary: str, more_flags: Sequence[str]) -> None:
    shapes = {
        "tp2-from-tp1": (replace(PREFILL, tp=2), DECODE),
        "tp1-from-tp2": (PREFILL, replace(DECODE, tp=2)),
        "dp2": (replace(PREFILL, dp=2), replace(DECODE, dp=2)),
    }
    with run_plain(f"{NAME}-plain", flags=ROOMY) as plain:
        for name, workers in shapes.items():
            with Fleet(f"{NAME}-{name}", MODE, proxy_binary) as fleet:
                fleet.launch(workers, more_flags)
                report = check_from_decode(fleet, plain, 6 * workers[0].dp)
                print(f"{fleet.name}: {report}; {check_released(fleet)}")
