"""Right text proves little alone: a decode engine that gets no KV computes the prompt itself."""

from collections.abc import Sequence

from checks.greedy import Answer
from rig.fleet import Fleet
from rig.servers import Failure, wait_until

RELEASE_SECONDS = 25  # under the 30 s and 60 s after which engines free blocks unasked


def prompt_tokens(fleet: Fleet, source: str) -> int:
    series = "prompt_tokens_by_source_total", f'source="{source}"'
    return int(sum(engine.metric(*series) for engine in fleet.servers("decode")))


def transferred(fleet: Fleet) -> int:
    return prompt_tokens(fleet, "external_kv_transfer")


def check_transferred(fleet: Fleet, answers: Sequence[Answer], before: int = 0) -> str:
    """`before` is what had been transferred before the first of these requests."""
    total = sum(answer.prompt_tokens for answer in answers)
    # In READ the decode engine computes each prompt's last token.
    least = total - (len(answers) if fleet.mode == "moriio-read" else 0)
    wait_until(lambda: transferred(fleet) - before >= least, RELEASE_SECONDS)
    got = transferred(fleet) - before
    report = f"{got} of {total} prompt tokens were transferred"
    if got < least:
        raise Failure(f"only {report}")
    return report


def check_released(fleet: Fleet, seconds: int = RELEASE_SECONDS) -> str:
    def holders() -> list[str]:
        return [one.address for one in fleet.servers() if one.metric("kv_cache_usage_perc")]

    if not wait_until(lambda: not holders(), seconds):
        raise Failure(f"KV blocks are still held after {seconds} s by {holders()}")
    return "KV usage is back to 0"
