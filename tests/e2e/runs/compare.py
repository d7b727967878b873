"""Sends generated requests through the proxy and to one plain engine, whose answers must agree."""

import functools
import http.client
import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from checks import generator, gist, transfers
from checks.generator import Case
from rig import engines, fleet
from rig.servers import Failure, Server, new_log
from runs.shapes import DECODE, PREFILL

SEED = int(os.environ.get("REAL_VLLM_SEED", "1"))
CLIENTS, HANG_SECONDS = 4, 120
# When only one leg is refused, the other's blocks may be kept for the hold.
RELEASE_SECONDS = engines.HOLD_SECONDS + transfers.RELEASE_SECONDS
ENGINE_FLAGS = [
    # Without these, vLLM refuses some members outright.
    *["--reasoning-config", '{"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}'],
    "--trust-request-chat-template",
    # Or random weights fill their JSON with white space.
    *["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}'],
]
CACHED = ".usage.prompt_tokens_details.cached_tokens"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome:
    gists: list[gist.Gist]
    was_handed_off: bool


def ask_once(server: Server, case: Case) -> tuple[gist.Gist, bool]:
    try:
        reply = server.send(case.path, case.body, HANG_SECONDS)
    except TimeoutError:
        return {"status": "hung"}, False
    except http.client.IncompleteRead:
        return gist.FAILED_STREAM, False
    return gist.of(reply), reply.slot("prefill") is not None


def ask(server: Server, case: Case) -> Outcome:
    """The plainest cases and a fifth of the rest are sent twice, to find their prompt cached."""
    is_repeated = len(case.chosen) == 1 or case.number % 5 == 0
    answers = [ask_once(server, case) for _ in range(1 + is_repeated)]
    return Outcome([answer for answer, _ in answers], was_handed_off=answers[0][1])


def for_all(
    cases: Sequence[Case], action: Callable[[Case], Result], workers: Sequence[Server]
) -> list[Result]:
    def act(case: Case) -> Result:
        result = action(case)
        if any(worker.process.has_exited() for worker in workers):
            raise Failure(f"an engine died at or shortly before {case}")
        return result

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(act, cases))


@dataclass(frozen=True)
class Reference:
    """A case, and what one server makes of it."""

    case: Case
    gists: list[gist.Gist]
    exception: list[gist.Gist] | None  # what the proxy may answer instead

    def differences(self, outcome: Outcome) -> list[gist.Differences]:
        if gist.agree(outcome.gists, self.exception):
            return []
        return list(filter(None, map(gist.differences, outcome.gists, self.gists)))


def exception(plain: Server, case: Case, gists: list[gist.Gist]) -> list[gist.Gist] | None:
    """The three ways in which the proxy differs from one server on purpose."""

    def vary(**members: object) -> gist.Gist:
        return ask_once(plain, replace(case, body={**case.body, **members}))[0]

    # vLLM finds some flaws only once its stream has begun, and prefill's leg is no stream.
    if gists[0] == gist.FAILED_STREAM and vary(stream=False, stream_options=None)["status"] == 400:
        return [{"status": 400}] * len(gists)
    if gists[0]["status"] == 500:
        return [{"status": 502}] * len(gists)
    # For a list, vLLM reports the cache hits of only one prompt, and the proxy their sum.
    prompts = case.body.get("prompt")
    if isinstance(prompts, list) and not isinstance(prompts[0], int) and gists[-1].get(CACHED):
        total = sum(vary(prompt=prompt)[CACHED] for prompt in prompts)
        return [*gists[:-1], {**gists[-1], CACHED: total}]
    return None


@functools.cache
def references() -> list[Reference]:
    with fleet.run_plain("compare-plain", flags=ENGINE_FLAGS) as plain:

        def reference(case: Case) -> Reference:
            gists = ask(plain, case).gists
            return Reference(case, gists, exception(plain, case, gists))

        cases = generator.cases(generator.schemas(plain), SEED)
        found = for_all(cases, reference, [plain])
    statuses = Counter(one.gists[0]["status"] for one in found)
    print(f"compare: one server answers {len(cases)} cases of seed {SEED} with {dict(statuses)}")
    if statuses[200] < len(cases) / 2:
        raise Failure("too few of the cases are valid requests")
    return found


def check_agreement(name: str, outcomes: Sequence[Outcome]) -> None:
    """Prints the first difference of each kind, and logs them all with their whole requests."""
    log, entries, kinds = new_log(f"{name}-differences"), [], set()
    for reference, outcome in zip(references(), outcomes, strict=True):
        if found := reference.differences(outcome):
            case = reference.case
            entries.append({"case": str(case), "proxy_then_plain": found, "body": case.body})
            if (kind := (case.path, *found[0])) not in kinds:
                print(f"{name}: {case}: (proxy, one server) is {str(found[0])[:300]}")
            kinds.add(kind)
    log.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    if entries:
        raise Failure(f"{len(entries)} of {len(outcomes)} cases differ; see {log.name}")


def check(mode: str, proxy_binary: str, more_flags: Sequence[str]) -> None:
    cases = [reference.case for reference in references()]
    with fleet.Fleet(f"compare-{mode}", mode, proxy_binary) as pair:
        pair.launch([replace(one, flags=ENGINE_FLAGS) for one in (PREFILL, DECODE)], more_flags)
        outcomes = for_all(cases, functools.partial(ask, pair.proxy), pair.servers())
        served = [outcome for outcome in outcomes if outcome.gists[0]["status"] == 200]
        handed_off = sum(outcome.was_handed_off for outcome in served)
        tokens = transfers.transferred(pair)
        report = f"{handed_off} of {len(served)} valid cases were handed off ({tokens} tokens)"
        # A proxy that let decode serve everything would agree too.
        if handed_off < 0.8 * len(served) or tokens < 32 * handed_off:
            raise Failure(f"only {report}")
        print(f"{pair.name}: {report}")
        try:
            print(f"{pair.name}: {transfers.check_released(pair, RELEASE_SECONDS)}")
        except Failure as failure:
            print(f"{pair.name}: {failure}")  # a difference would take its place
            raise
        finally:
            check_agreement(pair.name, outcomes)
    print(f"{pair.name}: all {len(cases)} cases agree")
