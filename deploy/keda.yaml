# Has KEDA scale a model's prefill and decode Deployments apart, each by how busy pdproxy finds that role.
# Change the Deployments' names, the model and Prometheus's address. docs/how-to/autoscale.md explains the rest.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: prefill
spec:
  scaleTargetRef: {name: vllm-prefill}
  minReplicaCount: 1
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      # A worker takes minutes to start, and a new one has an empty cache.
      behavior: {scaleDown: {stabilizationWindowSeconds: 900}}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # This is the number of workers that would be fully busy. Every daemon reports the whole fleet.
        query: max(avg_over_time(pdproxy_role_utilization_ratio{model="Qwen/Qwen3-8B",role="prefill"}[1m]) * pdproxy_role_serving_workers)
        threshold: "0.7"
        # Without this, a Prometheus that has lost the series would scale the role down.
        ignoreNullValues: "false"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: decode
spec:
  scaleTargetRef: {name: vllm-decode}
  minReplicaCount: 1
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {scaleDown: {stabilizationWindowSeconds: 900}}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: max(avg_over_time(pdproxy_role_utilization_ratio{model="Qwen/Qwen3-8B",role="decode"}[1m]) * pdproxy_role_serving_workers)
        threshold: "0.7"
        ignoreNullValues: "false"
    # Short requests fill a worker's batch before its KV cache. KEDA follows whichever trigger asks for more.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: max(avg_over_time(pdproxy_role_requests{model="Qwen/Qwen3-8B",role="decode"}[1m]))
        # The requests that one worker should run at once. Keep it below --max-num-seqs times its DP ranks.
        threshold: "128"
        ignoreNullValues: "false"
