"""Compares the stand-in's `RouterArgs` with vllm-router's own, and tries launchers' mistakes."""

import argparse
import dataclasses
import runpy
import socket
import subprocess
import unittest
from importlib import metadata
from typing import Any

from vllm_router._flags import to_flags
from vllm_router.launch_router import launch_router, parse_router_args
from vllm_router.router_args import RouterArgs

ORIGINAL_FILE = metadata.distribution("vllm-router").locate_file("vllm_router/router_args.py")
Original = runpy.run_path(str(ORIGINAL_FILE))["RouterArgs"]

SOURCE = ["http://127.0.0.1:8100=tcp://127.0.0.1:5557"]
# Values for the flags that take no number, by the ends of their names.
EXAMPLES = {
    "-host": ["127.0.0.2"],
    "urls": ["http://127.0.0.1:8100", "http://127.0.0.1:8101"],
    "prefill": ["http://127.0.0.1:8100", "8998"],
    "decode": ["http://127.0.0.1:8200"],
    "selector": ["app=vllm", "tier=a"],
    "source": SOURCE,
    "events": SOURCE,
    "address": ["127.0.0.1:36367"],
    "endpoint": ["/ping"],
    "origins": ["https://example.com"],
    "level": ["error"],
    "policy": ["random"],
    "connector": ["mooncake"],
}


def parser_of(kind: Any, *options: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    kind.add_cli_args(parser, *options)
    return parser


def every_flag(parser: argparse.ArgumentParser) -> list[str]:
    """A command line that moves each setting from its default."""
    words = []
    for action in parser._actions:
        flag = action.option_strings[0]
        if action.nargs == 0:
            values = []
        elif action.type is int:
            values = [str((action.default or 1) + 1)]
        elif action.type is float:
            values = [str(action.default + 0.125)]
        else:
            values = next((value for end, value in EXAMPLES.items() if flag.endswith(end)), ["x"])
        words += [flag, *values]
    return words


class Comparison(unittest.TestCase):
    maxDiff = None

    def test_the_fields_have_the_same_order_and_defaults(self) -> None:
        self.assertIsNot(Original, RouterArgs)
        self.assertEqual(list(vars(RouterArgs()).items()), list(vars(Original()).items()))

    def test_command_lines_are_read_alike(self) -> None:
        for options in [(False, False), (True, False), (True, True)]:
            ours, theirs = parser_of(RouterArgs, *options), parser_of(Original, *options)
            for line in [[], every_flag(theirs)]:
                with self.subTest(options=options, line=line):
                    parsed = ours.parse_args(line)
                    self.assertEqual(vars(parsed), vars(theirs.parse_args(line)))
                    self.assertEqual(
                        vars(RouterArgs.from_cli_args(parsed, options[0])),
                        vars(Original.from_cli_args(parsed, options[0])),
                    )


class Flags(unittest.TestCase):
    def test_defaults_give_no_flag(self) -> None:
        self.assertEqual(to_flags(RouterArgs()), [])
        self.assertEqual(to_flags(parse_router_args([])), [])

    def test_every_field_gives_a_flag_that_the_proxy_parses(self) -> None:
        line = every_flag(parser_of(Original))
        flags = to_flags(parse_router_args(line))
        self.assertEqual(
            {word.split("=")[0] for word in flags if word.startswith("--")},
            {word for word in line if word.startswith("--")},
        )
        # A flag that is refused is noticed only once all have been parsed, and before any is used.
        ran = subprocess.run(["pdproxy", *flags], capture_output=True, text=True, timeout=60)
        self.assertIn("--wasm-middleware is not supported", ran.stderr)

    def test_workers_may_be_named_in_each_form(self) -> None:
        prefill: Any = [("a:1", 8998), ["b:1", None], "c:1"]
        args = RouterArgs(prefill_urls=prefill)
        args.pd_disaggregation = True
        self.assertEqual(
            " ".join(to_flags(dataclasses.replace(args, decode_urls=["d:1", "e:1"]))),
            "--vllm-pd-disaggregation --prefill a:1 8998 --prefill b:1 --prefill c:1 "
            "--decode=d:1 --decode=e:1",
        )


class Mistakes(unittest.TestCase):
    def test_a_wrong_name_or_shape_is_named(self) -> None:
        for name, value, message in [
            ("worker_urls", "http://127.0.0.1:1", "worker_urls takes a list, not str"),
            ("disable_retries", "false", "disable_retries takes True or False, not str"),
            ("selector", ["app=vllm"], "selector takes a dict, not list"),
            ("api_key", ["secret"], "api_key takes a string or a number, not list$"),
            ("prefill_urls", [("a:1", 1, 2)], "must be a URL and a port"),
            ("bootstrap_port_annotation", "other", "cannot be changed"),
            ("polcy", "random", "no field polcy: is policy meant"),
        ]:
            args = RouterArgs()
            setattr(args, name, value)
            with self.subTest(name), self.assertRaisesRegex((TypeError, ValueError), message):
                to_flags(args)

    def test_what_the_proxy_refuses_is_raised(self) -> None:
        with self.assertRaisesRegex(RuntimeError, "exited with status 2"):
            launch_router(argparse.Namespace(policy="fastest"))
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = taken.getsockname()[1]
            with self.assertRaisesRegex(RuntimeError, "exited with status 1"):
                launch_router(RouterArgs(port=port, prometheus_port=port))


if __name__ == "__main__":
    unittest.main()
