"""Writes a two-layer Llama with random weights, and a tokenizer for it. Nothing is downloaded.

Its text is nonsense, but it starts in seconds, TP 2 divides its heads, and its attention is so
sharp that wrong or missing KV changes the greedy text at once.
"""

import itertools
import json
import string
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rig.servers import HOME

NAME = "generated"
FOLDER = HOME / "generated-model"
VOCABULARY, HIDDEN, INTERMEDIATE, LAYERS = 1024, 128, 256, 2
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 64
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SPACE = "Ġ"  # as a byte-level vocabulary spells it
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "float32",
}
# It prints all that a request can put into a prompt, so that a part which one leg lost would show.
TEMPLATE = (
    "{% for part in [tools, documents, style, reasoning_effort] if part %}"
    "{{ part | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path) -> list[str]:
    """Every byte is a token, and so are pairs of letters. Returns the tokens in order."""
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = string.ascii_lowercase
    pairs = itertools.product(SPACE + letters + "THW", letters)
    merges = list(itertools.islice(pairs, VOCABULARY - len(tokens)))
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    config |= {"bos_token": SPECIAL[1], "eos_token": SPECIAL[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokens


def weights(seed: int, tokens: list[str]) -> dict[str, Any]:
    rng = np.random.default_rng(seed)

    def matrix(outputs: int, inputs: int, gain: float = 1) -> Any:
        return rng.normal(0, gain / inputs**0.5, (outputs, inputs)).astype(np.float32)

    norm = np.ones(HIDDEN, np.float32)
    head = matrix(VOCABULARY, HIDDEN, 3)
    # A greedy answer then has only printable tokens, each of which shows in its text.
    head[[token in SPECIAL or not token.lstrip(SPACE).isascii() for token in tokens]] = 0
    tensors = {
        "model.embed_tokens": matrix(VOCABULARY, HIDDEN, HIDDEN**0.5),
        "model.norm": norm,
        "lm_head": head,
    }
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": norm,
            "self_attn.q_proj": matrix(HEADS * HEAD_DIM, HIDDEN, 2),
            "self_attn.k_proj": matrix(KV_HEADS * HEAD_DIM, HIDDEN, 1.5),
            "self_attn.v_proj": matrix(KV_HEADS * HEAD_DIM, HIDDEN),
            "self_attn.o_proj": matrix(HIDDEN, HEADS * HEAD_DIM, 3),
            "post_attention_layernorm": norm,
            "mlp.gate_proj": matrix(INTERMEDIATE, HIDDEN),
            "mlp.up_proj": matrix(INTERMEDIATE, HIDDEN),
            "mlp.down_proj": matrix(HIDDEN, INTERMEDIATE),
        }
        tensors |= {f"model.layers.{layer}.{name}": part for name, part in parts.items()}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def write(seed: int) -> Path:
    """Every seed gets the same path, as new weights often do. Running engines keep their own."""
    folder = FOLDER
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tensors = weights(seed, write_tokenizer(folder))
    file = folder / "model.safetensors"
    file.unlink(missing_ok=True)  # an engine may have mapped it
    save_file(tensors, file, {"format": "pt"})
    return folder
