"""What real clients make of a server: OpenAI's, Anthropic's and lm_eval."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import anthropic
import openai

from rig.engines import MODEL
from rig.servers import HOME, LOGS, Server

# A baseline is good for as long as the questions stay the same.
SOURCE = Path(__file__).read_text()

FACTS = [
    ("The capital of Italy is", "Rome", "Oslo"),
    ("Two plus two makes", "four", "nine"),
    ("The opposite of hot is", "cold", "tall"),
    ("Bees make", "honey", "steel"),
]


def ask_openai(server: Server) -> dict[str, Any]:
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    greedy: dict[str, Any] = {"model": client.models.list().data[0].id, "temperature": 0}
    completion = client.completions.create(prompt="Water boils at", max_tokens=8, **greedy)
    several = client.completions.create(prompt=["A cat", "A dog is"], max_tokens=4, **greedy)
    chunks = client.chat.completions.create(
        messages=[{"role": "user", "content": "Name a river."}], max_tokens=8, stream=True, **greedy
    )
    chat = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    first = client.responses.create(input="Name a fruit.", max_output_tokens=8, **greedy)
    events = client.responses.create(
        input="And another?",
        previous_response_id=first.id,
        max_output_tokens=8,
        stream=True,
        **greedy,
    )
    follow_up = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    return {
        "completion": [
            completion.choices[0].text,
            completion.usage and completion.usage.model_dump(),
        ],
        "several": [choice.text for choice in several.choices],
        "chat": chat,
        "response": [first.output_text, client.responses.retrieve(first.id).output_text, follow_up],
    }


def ask_anthropic(server: Server) -> dict[str, Any]:
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    # With a salt of its own, the first request can have no cache hit.
    greedy = {"temperature": 0, "cache_salt": "anthropic"}
    message = client.messages.create(
        model=MODEL,
        max_tokens=8,
        messages=[{"role": "user", "content": "Name a bird."}],
        extra_body=greedy,
    )
    with client.messages.stream(
        model=MODEL,
        max_tokens=8,
        messages=[{"role": "user", "content": "Name a tree."}],
        extra_body=greedy,
    ) as stream:
        streamed = stream.get_final_text()
    texts = [block.text for block in message.content if block.type == "text"]
    # One server reports what it has newly cached apart from the rest of the input.
    uncached = message.usage.input_tokens + (message.usage.cache_creation_input_tokens or 0)
    return {"message": texts, "uncached_tokens": uncached, "stream": streamed}


def ask_token_api(server: Server) -> list[int]:
    sampling = {"max_tokens": 8, "temperature": 0}
    body = {"model": MODEL, "token_ids": list(range(100, 140)), "sampling_params": sampling}
    return list(
        json.loads(server.request("/inference/v1/generate", body))["choices"][0]["token_ids"]
    )


def write_tasks(folder: Path) -> None:
    """One generation task and one likelihood task. JSON is also YAML."""
    data = folder / "facts.jsonl"
    rows = [{"question": question, "choices": choices} for question, *choices in FACTS]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "question",
    }
    tasks: dict[str, dict[str, Any]] = {
        "generation": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
        "likelihood": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def ask_lm_eval(server: Server) -> dict[str, Any]:
    """Batches of three leave one generation request over, which alone can be transferred."""
    model_args = f"model={MODEL},base_url={server.url}/v1/completions,tokenizer_backend=remote"
    with tempfile.TemporaryDirectory() as name, (LOGS / "lm_eval.log").open("wb") as log:
        folder = Path(name)
        write_tasks(folder)
        flags = (
            f"--model local-completions --model_args {model_args},max_retries=1 --batch_size 3"
            f" --include_path {folder} --tasks generation,likelihood"
            f" --log_samples --output_path {folder}/out"
        )
        command = [str(HOME / "lm-eval/bin/lm_eval"), *flags.split()]
        subprocess.run(command, stdout=log, stderr=log, timeout=600, check=True)

        def answers(task: str) -> list[Any]:
            [samples] = folder.glob(f"out/*/samples_{task}_*.jsonl")
            return [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]

        likelihoods = [[float(choice[0]) for choice in row] for row in answers("likelihood")]
        return {"generation": answers("generation"), "likelihood": likelihoods}


def ask(server: Server) -> dict[str, Any]:
    return {
        "OpenAI": ask_openai(server),
        "Anthropic": ask_anthropic(server),
        "token generate": ask_token_api(server),
        "lm_eval": ask_lm_eval(server),
    }
