"""Turns a `RouterArgs` into pdproxy's flags. The proxy checks the values, and this their shapes."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from vllm_router.router_args import PARSER_DEFAULTS, RouterArgs, default_of, flag_name, kind_of


def to_flags(args: RouterArgs) -> list[str]:
    """Leaves out what is at vllm-router's default, so that pdproxy's own default stands."""
    _check_names(args)
    flags = []
    for setting in dataclasses.fields(RouterArgs):
        value = getattr(args, setting.name)
        if value in (None, default_of(setting), PARSER_DEFAULTS.get(setting.name)):
            continue
        if setting.name == "bootstrap_port_annotation":
            raise ValueError(f"{setting.name} cannot be changed from {default_of(setting)}")
        flags += _flags_for(setting, value)
    return flags


def _check_names(args: RouterArgs) -> None:
    """Python lets a launcher set any attribute, and a misspelt one would be lost."""
    known = [setting.name for setting in dataclasses.fields(args)]
    for name in vars(args):
        if name not in known:
            hint = "".join(
                f": is {near} meant?" for near in difflib.get_close_matches(name, known, 1)
            )
            raise TypeError(f"RouterArgs has no field {name}{hint}")


def _flags_for(setting: dataclasses.Field[Any], value: Any) -> list[str]:
    name, kind, flag = setting.name, kind_of(setting), f"--{flag_name(setting)}"
    if kind == "bool":
        if value not in (True, False):
            raise _wrong_type(name, "True or False", value)
        return [flag]
    if kind == "dict":
        if not isinstance(value, Mapping):
            raise _wrong_type(name, "a dict", value)
        return [f"{flag}={key}={_word(name, label)}" for key, label in value.items()]
    if name == "prefill_urls":
        return [word for entry in _items(name, value) for word in (flag, *_prefill(entry))]
    if kind == "list":
        return [f"{flag}={_word(name, item)}" for item in _items(name, value)]
    return [f"{flag}={_word(name, value)}"]


def _prefill(entry: Any) -> list[str]:
    parts = [entry] if isinstance(entry, str) else _items("prefill_urls", entry)
    if len(parts) not in (1, 2):
        raise ValueError(f"each of prefill_urls must be a URL and a port or None, not {entry}")
    return [_word("prefill_urls", part) for part in parts if part is not None]


def _items(name: str, value: Any) -> list[Any]:
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        raise _wrong_type(name, "a list", value)
    return list(value)


def _word(name: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real, os.PathLike)):
        raise _wrong_type(name, "a string or a number", value)
    return str(value)


def _wrong_type(name: str, wanted: str, value: Any) -> TypeError:
    # The value may be a key, so only its type is named.
    return TypeError(f"{name} takes {wanted}, not {type(value).__name__}")
