"""Checks that run as root in the guest of `cargo xtask deployments`."""
