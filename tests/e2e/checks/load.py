"""Keeps requests going through a fleet, and judges every answer as it comes."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from checks import greedy
from checks.greedy import Answer
from rig.fleet import PATIENCE
from rig.servers import Failure, Server, wait_until

CLIENTS = 3
THINK_SECONDS = 0.2  # leaves an engine that is starting some of the CPU
HANG_SECONDS = 120


class Load:
    def __init__(self, proxy: Server, questions: Sequence[tuple[str, list[str]]]) -> None:
        self.proxy, self.questions = proxy, questions
        self.answers: list[Answer] = []
        self.clients: list[Future[None]] = []
        self.is_over = threading.Event()
        self.numbers = itertools.count()

    def be_a_client(self) -> None:
        while not self.is_over.wait(THINK_SECONDS):
            turn, index = divmod(next(self.numbers), len(self.questions))
            text, right = self.questions[index]
            stream = (turn + index) % 2 == 0
            answer = greedy.ask(self.proxy, text, right, stream=stream, seconds=HANG_SECONDS)
            self.answers.append(answer)

    def raise_any_failure(self) -> None:
        for client in filter(Future.done, self.clients):
            client.result()

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        def holds() -> bool:
            self.raise_any_failure()
            return condition()

        return wait_until(holds, seconds)

    def wait_for(self, condition: Callable[[], bool], what: str) -> None:
        if not self.wait_until(condition, PATIENCE):
            raise Failure(f"gave up waiting for {what}")

    def wait_for_more(self, count: int) -> None:
        goal = len(self.answers) + count
        self.wait_for(lambda: len(self.answers) >= goal, f"{count} more answers")


@contextlib.contextmanager
def running(proxy: Server, questions: Sequence[tuple[str, list[str]]]) -> Iterator[Load]:
    """One request that fails, hangs or is wrong fails the whole."""
    load = Load(proxy, questions)
    with ThreadPoolExecutor(CLIENTS) as pool:
        load.clients = [pool.submit(load.be_a_client) for _ in range(CLIENTS)]
        try:
            yield load
        finally:
            load.is_over.set()
    load.raise_any_failure()
