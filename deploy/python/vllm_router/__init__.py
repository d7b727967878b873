"""Stands in for vllm-router's package, so that scripts which launch it start pdproxy."""

from vllm_router.router import Router
from vllm_router.version import __version__

__all__ = ["Router", "__version__"]
