"""Launchers compare this with vllm-router's releases, so it is the one whose fields are taken."""

__version__ = "0.1.17"
