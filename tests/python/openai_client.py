"""Asks for five tokens in every way that the OpenAI client can, and prints what came of each.

Usage: openai_client.py BASE_URL
"""

import json
import sys
from collections.abc import Callable

import openai
from openai.types.chat import ChatCompletionUserMessageParam

PROMPT = "hello"
MESSAGES: list[ChatCompletionUserMessageParam] = [{"role": "user", "content": PROMPT}]


def main(base_url: str) -> None:
    client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0, timeout=60)
    model = client.models.list().data[0].id

    def completion() -> str:
        return client.completions.create(model=model, prompt=PROMPT, max_tokens=5).choices[0].text

    def chat_stream() -> str:
        chunks = client.chat.completions.create(
            model=model, messages=MESSAGES, max_completion_tokens=5, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def response() -> str:
        return client.responses.create(model=model, input=PROMPT, max_output_tokens=5).output_text

    def response_stream() -> str:
        events = client.responses.create(
            model=model, input=PROMPT, max_output_tokens=5, stream=True
        )
        return "".join(e.delta for e in events if e.type == "response.output_text.delta")

    def attempt(call: Callable[[], str]) -> str:
        try:
            return call()
        except openai.APIError as error:
            return f"raised: {error.message}"

    calls = [completion, chat_stream, response, response_stream]
    print(json.dumps({call.__name__: attempt(call) for call in calls}))


if __name__ == "__main__":
    main(sys.argv[1])
