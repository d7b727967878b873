"""Starts pdproxy from a Python program, or as `vllm-router` or `python -m` of this module."""

from __future__ import annotations

import argparse
import sys
from typing import NoReturn

from vllm_router import _binary
from vllm_router.router import Router
from vllm_router.router_args import RouterArgs

__all__ = ["Router", "RouterArgs", "launch_router", "main", "parse_router_args"]


def launch_router(args: RouterArgs | argparse.Namespace) -> None:
    """Serves until the proxy is told to stop. Raises `RuntimeError` if it fails."""
    if not isinstance(args, RouterArgs):
        args = RouterArgs.from_cli_args(args)
    Router.from_args(args).start()


def parse_router_args(args: list[str]) -> RouterArgs:
    parser = argparse.ArgumentParser(description="Start pdproxy with vllm-router's flags.")
    RouterArgs.add_cli_args(parser)
    return RouterArgs.from_cli_args(parser.parse_args(args))


def main() -> NoReturn:
    """The process is replaced, so its id, its signals and its exit status are the proxy's."""
    try:
        binary = _binary.find()
    except FileNotFoundError as error:
        sys.exit(f"error: {error}")
    _binary.become(binary, *_binary.hide_key(sys.argv[1:]))


if __name__ == "__main__":
    main()
