"""Reduces an answer in any API to what must be the same from any server."""

import json
import math
from typing import Any

from rig.servers import Reply

Gist = dict[str, Any]  # from a member's path, such as `.choices.0.text`, to its value
Differences = dict[str, tuple[Any, Any]]

# These name the request or the server, or count a stream's events.
OWN = {"id", "call_id", "item_id", "request_id", "previous_response_id", "created", "created_at"}
OWN |= {"completed_at", "system_fingerprint", "sequence_number", "signature"}
# A stream gives these piece by piece, and may divide them anywhere.
PIECEMEAL = {"text", "content", "delta", "arguments", "partial_json", "reasoning", "thinking"}
FAILED_STREAM: Gist = {"status": "200, and then an error"}


def without_own(value: Any) -> Any:
    if isinstance(value, list):
        return [without_own(item) for item in value]
    if isinstance(value, dict):
        return {name: without_own(item) for name, item in value.items() if name not in OWN}
    return value


def merge(gist: Gist, path: str, value: Any) -> None:
    name = path.rpartition(".")[2]
    if isinstance(value, dict):
        for member, item in value.items():
            merge(gist, f"{path}.{member}", item)
    elif isinstance(value, list) and name in ("choices", "tool_calls"):
        for position, item in enumerate(value):
            merge(gist, f"{path}.{item.get('index', position)}", item)
    elif isinstance(value, list) or (isinstance(value, str) and name in PIECEMEAL):
        if value:
            gist[path] = gist[path] + value if path in gist else value
    elif value is not None:
        gist[path] = value


def of(reply: Reply) -> Gist:
    """Of an error, only the status counts. A member that is null counts as absent."""
    gist: Gist = {"status": reply.status}
    if reply.status != 200:
        return gist
    is_stream = reply.headers.get_content_type() == "text/event-stream"
    events = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
    for text in events if is_stream else [reply.text]:
        if text == "[DONE]":
            gist["done"] = True
        elif (event := json.loads(text)).get("error"):
            return FAILED_STREAM
        else:
            merge(gist, event.get("type", "") if is_stream else "", without_own(event))
    return gist


def agree(got: Any, expected: Any) -> bool:
    """Equal, but for the rounding that the make-up of a batch causes in log-probabilities."""
    if isinstance(expected, float) and isinstance(got, float):
        return math.isclose(got, expected, abs_tol=1e-3)
    if isinstance(expected, dict) and isinstance(got, dict):
        return got.keys() == expected.keys() and all(agree(got[k], expected[k]) for k in expected)
    if isinstance(expected, list) and isinstance(got, list):
        return len(got) == len(expected) and all(map(agree, got, expected))
    return bool(got == expected)


def differences(got: Gist, expected: Gist) -> Differences:
    paths = ["status"] if got["status"] != expected["status"] else list(expected | got)
    pairs = {path: (got.get(path), expected.get(path)) for path in paths}
    return {path: pair for path, pair in pairs.items() if not agree(*pair)}
