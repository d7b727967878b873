"""Values to try for each member of vLLM's requests. A new release's members are added here."""

from typing import Any

from rig.generated_model import NAME

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
MESSAGES, GENERATE = "/v1/messages", "/inference/v1/generate"
SAMPLING = "sampling_params"  # token generate's member, whose own members are tried too

Values = dict[str, list[Any]]

TEXT = "The keeper of the lighthouse wrote down the name of each ship that passed in the night. "
# Past the size from which the proxy passes token ids, and past the engines' context.
HUGE = "".join(f"Entry {number}. {TEXT}" for number in range(720))
IDS = list(range(300, 400))
END_OF_TEXT = 2
USER = {"role": "user", "content": TEXT * 2}
SCHEMA = {
    "type": "object",
    "properties": {"warm": {"type": "boolean"}},
    "required": ["warm"],
    "additionalProperties": False,
}
FUNCTION = {"name": "report", "description": "Reports the weather.", "parameters": SCHEMA}
CALL = {"name": "report", "arguments": '{"warm": true}'}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGES_TOOLS = [{"name": "report", "input_schema": SCHEMA}]
STOPS = [["e", "t"], ["never seen"], list("aiou")]

COMMON: Values = {
    "add_generation_prompt": [False],
    "add_special_tokens": [False, True],
    "allowed_token_ids": [IDS],
    "background": [True],
    "bad_words": [["e", "the"]],
    "cache_salt": [""],  # every other request has a salt of its own
    "chat_template": ["{{ messages }}"],
    "chat_template_kwargs": [{"style": "terse"}],
    "content_parts": [[]],
    "continue_final_message": [True],
    "detokenize": [False],
    "documents": [[{"title": "Log", "text": TEXT}]],
    "ec_transfer_params": [{}],
    "echo": [True],
    "enable_response_messages": [True],
    "encode_media_fragment": ["image"],
    "extra_args": [{"note": 1}],
    "features": [{"mm_hashes": {}, "mm_placeholders": {}}],
    "flat_logprobs": [True],
    "frequency_penalty": [1.5],
    "ignore_eos": [True],
    "include": [["message.output_text.logprobs"], ["reasoning.encrypted_content"]],
    "include_reasoning": [False],
    "include_stop_str_in_output": [True],
    "instructions": [TEXT],
    "kv_transfer_params": [{}, {"do_remote_decode": True}],
    "length_penalty": [0.5],
    "logit_bias": [{"300": 4}, {str(END_OF_TEXT): 100}],
    "logprob_token_ids": [[300, 301]],
    "logprobs": [0, 2],
    "max_completion_tokens": [1, 5],
    "max_output_tokens": [1, 40, 99999],
    "max_tokens": [0, 1, 40, 700, 99999],
    "max_tool_calls": [1],
    "media_io_kwargs": [{"image": {}}],
    "metadata": [{"user_id": "someone"}],
    "min_p": [0.2],
    "min_tokens": [4, 99],
    "mm_payload": ["none", "metadata"],
    "mm_processor_kwargs": [{}],
    "model": [NAME, "unknown"],
    "n": [1, 3],
    "output_config": [{"effort": "low"}, {"format": {"type": "json_schema", "schema": SCHEMA}}],
    "output_kind": [0, 1, 2],
    "output_mode": ["text", "derender"],
    "output_text_buffer_length": [3],
    "parallel_tool_calls": [False],
    "parse_context": [{"tools": CHAT_TOOLS, "tool_choice": "auto"}],
    "presence_penalty": [1.5],
    "previous_input_messages": [[USER]],
    "previous_response_id": ["resp_unknown"],
    "priority": [0, 3],
    "prompt_cache_key": ["conversation"],
    "prompt_cache_options": [{"mode": "implicit"}],
    "prompt_cache_retention": ["24h"],
    "prompt_embeds": ["AAAA"],
    "prompt_logprob_start": [40],
    "prompt_logprob_token_ids": [[[300, 301]] * 99],
    "prompt_logprobs": [0, 1],
    "reasoning": [{"effort": "low"}],
    "reasoning_effort": ["none", "high"],
    "reasoning_ended": [True],
    "reasoning_parser_kwargs": [{"chat_template_kwargs": {}}],
    "repetition_detection": [{"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 2}],
    "repetition_penalty": [1.8],
    "request_id": ["chosen-by-the-client"],
    "response_format": [
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}},
    ],
    "return_mm_kwargs": [False],
    "return_prompt_features": [True],
    "return_prompt_text": [True],
    "return_token_ids": [True, False],
    "return_token_offsets": [True],
    "return_tokens_as_token_ids": [True],
    "return_weight_versions": [True],
    "routed_experts_prompt_start": [5],
    "safety_identifier": ["someone"],
    "sampling_params": [{"temperature": 0, "stop_token_ids": IDS}],
    "seed": [12345],
    "service_tier": ["flex"],
    "session_id": ["conversation"],
    "skip_clone": [True],
    "skip_reading_prefix_cache": [True],
    "skip_special_tokens": [False],
    "spaces_between_special_tokens": [False],
    "stop": [*STOPS, "o"],
    "stop_sequences": STOPS,
    "stop_token_ids": [IDS],
    "store": [False],
    "stream": [None],  # every request is tried with and without a stream
    "stream_interval": [3],
    "stream_options": [{}, {"include_usage": True, "continuous_usage_stats": True}],
    "structured_outputs": [{"choice": ["a", "b"]}, {"regex": "[a-z]{9}"}, {"json": SCHEMA}],
    "suffix": ["The end."],
    "system": [
        TEXT,
        [
            {"type": "text", "text": "x-anthropic-billing-header: 1234"},
            {"type": "text", "text": TEXT, "cache_control": {"type": "ephemeral"}},
        ],
    ],
    "temperature": [0.8, -1],
    "text": [{"format": {"type": "json_schema", "name": "weather", "schema": SCHEMA}}],
    "thinking": [{"type": "disabled"}, {"type": "adaptive"}],
    "thinking_token_budget": [4],
    "token_ids": [[300], IDS[:32], IDS[:33], IDS * 30, [99999]],
    "token_offsets": [[[0, 1]]],
    "top_k": [5],
    "top_logprobs": [2],
    "top_p": [0.7],
    "trace_decode_token_ids": [IDS[:4]],
    "truncate_prompt_tokens": [1, 64, -1],
    "truncation": ["auto"],
    "truncation_side": ["left", "right"],
    "use_beam_search": [True],
    "user": ["someone"],
    "vllm_xargs": [{"note": 1}],
    "watermarking": [False, True],
}

# What differs between the APIs, under the same name.
BY_API: dict[str, Values] = {
    COMPLETIONS: {
        "prompt": ["", "A", IDS, IDS[:32], [TEXT, "Ships: " + TEXT], [IDS, IDS[::-1]], HUGE],
    },
    CHAT: {
        "logprobs": [True],
        "messages": [
            [],
            [{"role": "system", "content": TEXT}, USER],
            [
                USER,
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "call", "type": "function", "function": CALL}],
                },
                {"role": "tool", "tool_call_id": "call", "content": "Noted."},
            ],
            [{"role": "user", "content": HUGE}],
        ],
        "tool_choice": ["auto", "required", {"type": "function", "function": {"name": "report"}}],
        "tools": [CHAT_TOOLS],
    },
    RESPONSES: {
        "input": [
            [
                USER,
                {"type": "function_call", "call_id": "call", **CALL},
                {"type": "function_call_output", "call_id": "call", "output": "Noted."},
            ],
            HUGE,
        ],
        "prompt": [{"id": "template"}],
        "tool_choice": ["none", "required", {"type": "function", "name": "report"}],
        "tools": [RESPONSES_TOOLS, [{"type": "web_search"}]],
    },
    MESSAGES: {
        "messages": [
            [
                USER,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "call", "name": "report", "input": {}}],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "call", "content": "Yes."}],
                },
            ],
            [USER, {"role": "assistant", "content": "The ships were"}],
        ],
        "tool_choice": [{"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "report"}],
        "tools": [MESSAGES_TOOLS],
        # It has no seed, so only this makes its sampling repeatable.
        "top_k": [1],
    },
}

SAMPLED = {"temperature": 0.8}
# The other members without which one has no effect. Its API must have them.
COMPANIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("min_p", "n", "seed", "top_k", "top_p"), SAMPLED),
    "continue_final_message": {"add_generation_prompt": False},
    "ignore_eos": {"logit_bias": {str(END_OF_TEXT): 100}},
    "include_stop_str_in_output": {"stop": STOPS[0]},
    "length_penalty": {"use_beam_search": True, "n": 2},
    "logprob_token_ids": {"logprobs": 2},
    "min_tokens": {"stop": STOPS[0]},
    "output_mode": {"parse_context": {}},
    "prompt_logprob_start": {"prompt_logprob_token_ids": [[300]] * 59},
    "return_tokens_as_token_ids": {"logprobs": 2},
    "tool_choice": {"max_tokens": 60, "max_output_tokens": 60},
    "top_logprobs": {"logprobs": 2},
    "truncation_side": {"truncate_prompt_tokens": 40},
}

# Combinations that a random choice would seldom find.
TOGETHER: list[tuple[str, dict[str, Any]]] = [
    (COMPLETIONS, {"prompt": HUGE, "truncate_prompt_tokens": 200}),
    (COMPLETIONS, {"prompt": TEXT * 12, "n": 3, **SAMPLED}),
    (COMPLETIONS, {"allowed_token_ids": IDS, "stop_token_ids": IDS[1:]}),  # ends at once
    (COMPLETIONS, {"echo": True, "logprobs": 1, "max_tokens": 0}),
    (CHAT, {"messages": [{"role": "user", "content": TEXT * 12}], "n": 3, **SAMPLED}),
    (CHAT, {"messages": [{"role": "user", "content": HUGE}], "truncate_prompt_tokens": 200}),
    (
        CHAT,
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": HUGE, "image_url": None}]}
            ],
            "truncate_prompt_tokens": 200,
        },
    ),
    (RESPONSES, {"logit_bias": {"300": 100}, "stop_token_ids": [300]}),
    (RESPONSES, {"input": HUGE, "truncation": "auto"}),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 1100}),
]
