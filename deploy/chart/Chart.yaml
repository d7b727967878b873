apiVersion: v2
name: pdproxy
description: The node-level data plane for disaggregated vLLM
type: application
version: 0.2.0
appVersion: 0.2.0
# Upgrades need a DaemonSet's maxSurge, which is enabled by default from Kubernetes 1.22.
kubeVersion: ">=1.22.0-0"
