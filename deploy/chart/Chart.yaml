apiVersion: v2
name: pdproxy
description: The node-level data plane for disaggregated vLLM
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release in which a DaemonSet can surge by default.
kubeVersion: ">=1.22.0-0"
