"""Stands in for vllm-router's package, so that scripts which launch it start pdproxy."""
