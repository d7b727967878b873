"""Starts, observes and stops real vLLM engines and the proxy."""
