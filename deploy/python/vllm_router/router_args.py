"""vllm-router's settings, with the names and defaults that launchers rely on.

A field's annotation decides how it is read from a command line, and how it is passed to pdproxy.
"""

from __future__ import annotations

import argparse
import dataclasses
from dataclasses import dataclass, field
from typing import Any

# The fields whose flags have other names.
FLAG_NAMES = {
    "prefill_urls": "prefill",
    "decode_urls": "decode",
    "wasm_middleware_routes": "wasm-middleware-route",
}
# A parser gives these where the class has None.
PARSER_DEFAULTS = {"log_level": "info", "prometheus_host": "127.0.0.1", "prometheus_port": 29000}

_WITHOUT_FLAG = {"bootstrap_port_annotation"}
_WITHOUT_PREFIX = {"host", "port", "worker_urls"}
_TAKE_MANY_VALUES = {"worker_urls", "request_id_headers", "cors_allowed_origins"}


@dataclass
class RouterArgs:
    worker_urls: list[str] = field(default_factory=list)
    host: str = "127.0.0.1"
    port: int = 30000
    mini_lb: bool = False
    vllm_pd_disaggregation: bool = False
    # Each is a URL and its Mooncake bootstrap port.
    prefill_urls: list[tuple[str, int | None]] = field(default_factory=list)
    decode_urls: list[str] = field(default_factory=list)
    pd_kv_events: list[str] = field(default_factory=list)

    policy: str = "cache_aware"
    prefill_policy: str | None = None
    decode_policy: str | None = None
    router_temperature: float = 0.0
    kv_penalty_host: float = 0.8
    kv_penalty_external: float = 0.6
    kv_penalty_disk: float = 0.3
    kv_aware_session_affinity_ttl_secs: int | None = None
    kv_event_source: list[str] = field(default_factory=list)
    kv_event_replay_source: list[str] = field(default_factory=list)
    kv_event_block_size: int = 16
    kv_event_model: str | None = None
    worker_startup_timeout_secs: int = 600
    worker_startup_check_interval: int = 30
    cache_threshold: float = 0.3
    balance_abs_threshold: int = 64
    balance_rel_threshold: float = 1.5
    eviction_interval_secs: int = 120
    max_tree_size: int = 32 << 20
    max_payload_size: int = 512 << 20
    wasm_middleware: str | None = None
    wasm_middleware_sha256: str | None = None
    wasm_middleware_routes: list[str] = field(default_factory=list)
    intra_node_data_parallel_size: int = 1
    enable_igw: bool = False
    # Trainers log their settings.
    api_key: str | None = field(default=None, repr=False)
    log_dir: str | None = None
    log_level: str | None = None

    service_discovery: bool = False
    selector: dict[str, str] = field(default_factory=dict)
    service_discovery_port: int = 80
    service_discovery_namespace: str | None = None
    prefill_selector: dict[str, str] = field(default_factory=dict)
    decode_selector: dict[str, str] = field(default_factory=dict)
    bootstrap_port_annotation: str = "vllm.ai/bootstrap-port"
    vllm_discovery_address: str | None = None
    kv_connector: str = "nixl"
    enable_program_scheduling: bool = False
    program_scheduling_config_json: str | None = None

    prometheus_port: int | None = None
    prometheus_host: str | None = None
    request_id_headers: list[str] | None = None
    request_timeout_secs: int = 1800
    max_concurrent_requests: int = 32768
    queue_size: int = 100
    queue_timeout_secs: int = 60
    rate_limit_tokens_per_second: int | None = None
    cors_allowed_origins: list[str] = field(default_factory=list)

    retry_max_retries: int = 5
    retry_initial_backoff_ms: int = 50
    retry_max_backoff_ms: int = 30000
    retry_backoff_multiplier: float = 1.5
    retry_jitter_factor: float = 0.2
    disable_retries: bool = False
    health_failure_threshold: int = 3
    health_success_threshold: int = 2
    health_check_timeout_secs: int = 5
    health_check_interval_secs: int = 60
    health_check_endpoint: str = "/health"
    cb_failure_threshold: int = 10
    cb_success_threshold: int = 3
    cb_timeout_duration_secs: int = 60
    cb_window_duration_secs: int = 120
    disable_circuit_breaker: bool = False

    @property
    def pd_disaggregation(self) -> bool:
        """Older releases had this field too, and launchers still read and set it."""
        return self.vllm_pd_disaggregation

    @pd_disaggregation.setter
    def pd_disaggregation(self, value: bool) -> None:
        self.vllm_pd_disaggregation = self.vllm_pd_disaggregation or value

    @staticmethod
    def add_cli_args(
        parser: argparse.ArgumentParser,
        use_router_prefix: bool = False,
        exclude_host_port: bool = False,
    ) -> None:
        """Adds a flag for each field. With the prefix, `--policy` becomes `--router-policy`."""
        left_out = _WITHOUT_FLAG | ({"host", "port"} if exclude_host_port else set())
        for setting in dataclasses.fields(RouterArgs):
            if setting.name in left_out:
                continue
            has_prefix = use_router_prefix and setting.name not in _WITHOUT_PREFIX
            name = flag_name(setting)
            flag = f"--router-{name}" if has_prefix else f"--{name}"
            parser.add_argument(flag, help=f"pdproxy's --{name}", **_how_to_parse(setting))

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace, use_router_prefix: bool = False) -> RouterArgs:
        """With the prefix, a field that has no such flag takes the value of its plain name."""
        given = vars(args)
        prefix = "router_" if use_router_prefix else ""
        values: dict[str, Any] = {}
        for setting in dataclasses.fields(cls):
            name = setting.name
            if name == "prefill_urls":
                values[name] = [_prefill(words) for words in given.get(f"{prefix}prefill") or []]
            elif name == "decode_urls":
                values[name] = [words[0] for words in given.get(f"{prefix}decode") or []]
            elif kind_of(setting) == "dict":
                values[name] = _labels(name, given.get(prefix + name) or [])
            elif prefix + name in given:
                values[name] = given[prefix + name]
            elif name in given:
                values[name] = given[name]
        return cls(**values)


def flag_name(setting: dataclasses.Field[Any]) -> str:
    return FLAG_NAMES.get(setting.name, setting.name.replace("_", "-"))


def kind_of(setting: dataclasses.Field[Any]) -> str:
    """The first word of its annotation, such as `int` or `list`."""
    return str(setting.type).replace("[", " ").split()[0]


def default_of(setting: dataclasses.Field[Any]) -> Any:
    if setting.default_factory is dataclasses.MISSING:
        return setting.default
    return setting.default_factory()


def _how_to_parse(setting: dataclasses.Field[Any]) -> dict[str, Any]:
    name, kind = setting.name, kind_of(setting)
    default = PARSER_DEFAULTS.get(name, default_of(setting))
    if name == "prefill_urls":
        return {"action": "append", "nargs": "+", "metavar": ("URL", "PORT")}
    if name == "decode_urls":
        return {"action": "append", "nargs": 1, "metavar": "URL"}
    if name == "wasm_middleware_routes":
        return {"action": "append", "default": default, "dest": name}
    if name in _TAKE_MANY_VALUES:
        return {"nargs": "*", "default": default}
    if kind == "list":
        return {"action": "append", "default": default}
    if kind == "dict":
        return {"nargs": "+", "default": default, "metavar": "KEY=VALUE"}
    if kind == "bool":
        return {"action": "store_true"}
    return {"type": {"int": int, "float": float, "str": str}[kind], "default": default}


def _prefill(words: list[str]) -> tuple[str, int | None]:
    url, *rest = words
    if not rest or [word.lower() for word in rest] == ["none"]:
        return url, None
    if len(rest) > 1 or not rest[0].isdecimal():
        raise ValueError(f"--prefill takes a URL and then a port or `none`, not {words}")
    return url, int(rest[0])


def _labels(name: str, words: list[str]) -> dict[str, str]:
    if not all("=" in word for word in words):
        raise ValueError(f"{name} takes labels such as app=vllm, not {words}")
    return dict(word.split("=", 1) for word in words)
