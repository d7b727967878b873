"""Restarts each engine behind a running proxy, which must then serve again or say why not."""

import contextlib
import json
import signal
import urllib.error
from collections.abc import Iterator

from checks.apis import Question
from rig import engines
from rig.servers import Failure, Server, wait_until

ROLES = {
    "prefill": ("kv_producer", engines.PREFILL_PORT),
    "decode": ("kv_consumer", engines.DECODE_PORT),
}
# The engine whose restart at its old handshake port leaves the other with stale memory keys.
CACHED_BY_PEER = {"moriio-read": "prefill", "moriio-write": "decode"}


class Fleet:
    def __init__(self, mode: str, binary: str, proxy: Server, pair: dict[str, Server]) -> None:
        self.mode, self.binary, self.proxy, self.pair = mode, binary, proxy, pair
        self.stack = contextlib.ExitStack()
        self.restarts = 0

    def restart(self, name: str, start: int) -> None:
        """Kills an engine, and returns once the proxy has admitted the one that replaces it."""
        (role, port), self.restarts = ROLES[name], self.restarts + 1
        self.pair[name].process.stop(signal.SIGKILL)
        config, env = engines.connector(
            self.mode, role, port, self.binary, engines.HOLD_SECONDS, start
        )
        log = f"{self.mode}-{name}-restart-{self.restarts}"
        engine = engines.run_engine(log, port, ["--kv-transfer-config", config], env)
        self.pair[name] = self.stack.enter_context(engine)
        self.pair[name].wait_healthy(300)

        def both_serve() -> bool:
            workers = json.loads(self.proxy.request("/workers"))["workers"]
            return [worker["is_healthy"] for worker in workers] == [True, True]

        if not wait_until(both_serve, 60):
            raise Failure(f"the proxy does not admit the restarted {name} engine")

    def check_serves(self) -> None:
        """Without params, prefill is an ordinary server, so it says what is right."""
        question = Question("/v1/completions", 100 + self.restarts, 12)
        series = ("prompt_tokens_by_source_total", 'source="external_kv_transfer"')
        before = self.pair["decode"].metric(*series)
        got, expected = question.output(self.proxy), question.output(self.pair["prefill"])
        if got != expected:
            raise Failure(f"after a restart the answer is {got!r}, not {expected!r}")
        if self.pair["decode"].metric(*series) == before:
            raise Failure("after a restart nothing is transferred")

    def check_names_the_cure(self) -> None:
        try:
            self.proxy.request("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
        except urllib.error.HTTPError as error:
            message = error.read().decode()
            if error.code != 503 or "pdproxy worker-config" not in message:
                raise Failure(f"a stale pair gets {error.code}: {message}") from error
        else:
            raise Failure("a stale pair was used")


def check(mode: str, binary: str, proxy: Server, prefill: Server, decode: Server) -> Iterator[str]:
    fleet = Fleet(mode, binary, proxy, {"prefill": prefill, "decode": decode})
    with fleet.stack:
        for name in ROLES:
            fleet.restart(name, start=0)
            if CACHED_BY_PEER.get(mode) == name:
                fleet.check_names_the_cure()
                yield f"after {name} restarted at its old port, a 503 names the cure"
                fleet.restart(name, start=1)
            fleet.check_serves()
            yield f"after {name} restarted, the answer is right and was transferred"
