"""An operator's edits, which a crash of the proxy must not undo."""

from collections.abc import Iterator
from contextlib import contextmanager

from .guest import expect, until
from .traffic import Server, complete

# A simulated worker's group is named after the path of its weights.
GROUP = "/mnt/models"


@contextmanager
def edits_that_last(proxy: Server, spare: Server) -> Iterator[None]:
    """Drains a spare decode worker and weighs its group, and expects to find both afterwards."""
    worker = f"/workers/{spare.address}"
    until("the worker is healthy", lambda: proxy.call(f"GET {worker}")["is_healthy"])
    proxy.call(f"POST {worker}/drain?until=restart")
    proxy.call("PUT /groups", {"weights": {GROUP: 7}})
    yield
    until(
        "the worker is back, and drained", lambda: proxy.call(f"GET {worker}")["state"] == "drained"
    )
    proxy.until_healthy()
    complete(proxy)
    groups = proxy.call("GET /groups")["groups"]
    expect([(group["name"], group["weight"]) for group in groups], [(GROUP, 7)])
