"""Cuts streams that reason, answer and call a tool, on engines with vLLM's own parsers.

The small model does none of that. So its tokenizer is given the parsers' markers in the place of
four rare words, and the model copies an answer that has them.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoTokenizer

from checks import streams
from rig import engines
from rig.servers import HOME, Failure, Server, run_server
from runs import resume

NAME = "parsers"
MARKERS = {
    "Ġpineapple": "<think>",
    "Ġpenguin": "</think>",
    "Ġgiraffe": "<tool_call>",
    "Ġumbrella": "</tool_call>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>"
)
WORDS = (
    "<think>The user asks about the weather in Paris.\nI should look it up before I answer."
    "</think>Let me check the forecast for you, as it changes often."
)
# Each is a reasoning parser, a tool parser, and a call as that one reads it.
CASES = (
    ("deepseek_r1", "hermes", '{"name": "weather", "arguments": {"city": "Paris"}}'),
    ("qwen3", "qwen3_coder", "<function=weather><parameter=city>Paris</parameter></function>"),
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def write_tokenizer() -> Path:
    folder = HOME / "marked-tokenizer"
    AutoTokenizer.from_pretrained(engines.MODEL).save_pretrained(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    model, flags = tokenizer["model"], ("single_word", "lstrip", "rstrip", "normalized", "special")
    for word, marker in MARKERS.items():
        model["vocab"][marker] = number = model["vocab"].pop(word)
        added = {"id": number, "content": marker, **dict.fromkeys(flags, False)}
        tokenizer["added_tokens"].append(added)
    model["merges"] = [pair for pair in model["merges"] if not {*pair, "".join(pair)} & {*MARKERS}]
    path.write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def check_cuts(proxy: Server, engine: Server, call: str) -> str:
    question = {"role": "user", "content": "What is the weather in Paris?"}
    answer = {"role": "assistant", "content": f"{WORDS}<tool_call>{call}</tool_call>"}
    body = {"messages": [question, answer] * 3 + [question], "tools": TOOLS, "max_tokens": 80}
    request = streams.CHAT, {**streams.GREEDY, **body}
    unbroken = streams.listen(engine, request)
    if not (unbroken.reasoning and unbroken.text and unbroken.tool_calls):
        raise Failure(f"the model does not reason, answer and call a tool: {unbroken}")
    length = streams.length_with_ids(engine, request)
    cuts = range(length // 8, length, length // 60)
    whole, _ = resume.cut_and_compare(proxy, engine, request, cuts)
    results = streams.results(proxy)
    if not results.get("ok"):
        raise Failure(f"no stream was resumed: {results}")
    counts = sorted({heard.reasoning_tokens for heard in whole})
    return (
        f"{len(cuts)} cuts gave {results}; "
        f"reasoning tokens were {counts}, and {unbroken.reasoning_tokens} unbroken"
    )


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    tokenizer = write_tokenizer()
    for reasoning, tools, call in CASES:
        print(f"{NAME}: starting an engine with {reasoning} and {tools}")
        flags = ["--tokenizer", str(tokenizer), "--reasoning-parser", reasoning]
        flags += ["--tool-call-parser", tools]
        if engines.RELEASE != "0.35":
            flags.append("--enable-prompt-token-ids")  # or a plain server cannot resume a chat
        with (
            engines.run_engine(f"{NAME}-{tools}", engines.DECODE_PORT, flags, {}) as engine,
            streams.cutting_relay(resume.RELAY_PORT, engine) as url,
        ):
            engine.wait_healthy(300)
            command = [proxy_binary, *engines.LISTEN_FLAGS, "--worker-urls", url, *more_flags]
            command += ["--resume-streams", "--disable-circuit-breaker"]
            with run_server(f"{NAME}-proxy", engines.PROXY_PORT, command) as proxy:
                proxy.wait_healthy(60)
                print(f"{NAME}:", check_cuts(proxy, engine, call))
