"""Asks the same question in each API that generates text, and reads the answer back."""

import json
from dataclasses import dataclass
from typing import Any

from rig.engines import MODEL
from rig.servers import Server

PATHS = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/inference/v1/generate",
)
NOUNS = ("river", "castle", "dragon", "garden", "robot", "island", "forest", "violin")


@dataclass(frozen=True)
class Question:
    """A greedy request. Its prompt fills two KV blocks or more, and `number` sets it apart."""

    path: str
    number: int
    max_tokens: int

    def body(self, server: Server) -> dict[str, Any]:
        noun = NOUNS[self.number % len(NOUNS)]
        prompt = f"Tale {self.number}. " + f"There was a {noun} that everybody knew. " * 8
        prompt += "Tell its long story."
        messages = [{"role": "user", "content": prompt}]
        sampling = {"max_tokens": self.max_tokens, "temperature": 0}
        members: dict[str, Any]
        match self.path:
            case "/v1/completions":
                members = {"prompt": prompt, **sampling}
            case "/v1/responses":
                members = {"input": prompt, "max_output_tokens": self.max_tokens, "temperature": 0}
            case "/inference/v1/generate":
                ids = json.loads(server.request("/tokenize", {"prompt": prompt}))["tokens"]
                members = {"token_ids": ids, "sampling_params": sampling}
            case _:
                members = {"messages": messages, **sampling}
        # Chat, Messages and Responses would otherwise share the blocks of the system prompt.
        return {"model": MODEL, "cache_salt": f"tale-{self.number}", **members}

    def ask(self, server: Server) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(server.request(self.path, self.body(server)))
        return answer

    def output(self, server: Server) -> str:
        answer = self.ask(server)
        match self.path:
            case "/v1/completions":
                return str(answer["choices"][0]["text"])
            case "/v1/chat/completions":
                return str(answer["choices"][0]["message"]["content"])
            case "/v1/responses":
                return str(answer["output"][0]["content"][0]["text"])
            case "/v1/messages":
                return str(answer["content"][0]["text"])
            case _:
                return str(answer["choices"][0]["token_ids"])

    def usage(self, server: Server, *, stream: bool) -> dict[str, Any]:
        if not stream:
            return dict(self.ask(server)["usage"])
        body = {**self.body(server), "stream": True, "stream_options": {"include_usage": True}}
        lines = server.request(self.path, body).splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        usages = [event.get("response", event).get("usage") for event in events]
        return dict([usage for usage in usages if usage][-1])


def cached_tokens(usage: dict[str, Any]) -> int:
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return int(details["cached_tokens"] if details else usage["cache_read_input_tokens"])
