image:
  # No image is published. Build one from deploy/Dockerfile.
  repository: pdproxy
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# moriio, nixl or mooncake.
connector: moriio

# All three are on the host's network.
ports:
  clients: 30000
  discovery: 36367
  metrics: 29000

# A registered worker is sent prompts and keys, so only the node's own address may register. Workers
# that are not on the host's network need their pod network here, which lets in every pod on it.
alsoAllowToRegister: []

# With nixl and mooncake, workers are the pods in this namespace that have these labels.
pods:
  port: 8000
  # Lists, because Helm would merge a map of yours into the default.
  prefill: [pdproxy/role=prefill]
  decode: [pdproxy/role=decode]

# auto, require or off. With off, the container has no capability.
ebpf: auto
xdpInterface: ""

drainTimeoutSeconds: 600
logFormat: json
extraArgs: []
# A Secret whose keys are variables, such as PDPROXY_API_KEY.
envFromSecret: ""

resources:
  requests: {cpu: 500m, memory: 256Mi}
priorityClassName: ""
# A daemon must run on every node that has workers.
nodeSelector: {}
tolerations:
  - {key: amd.com/gpu, operator: Exists}
  - {key: nvidia.com/gpu, operator: Exists}

service:
  type: ClusterIP
  port: 80

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

# One prefill and one decode pod for MoRI-IO, each on one GPU. Add what your nodes need for RDMA.
exampleWorkers:
  enabled: false
  image: vllm/vllm-openai-rocm:v0.35.0
  model: Qwen/Qwen3-8B
  readMode: false
  resources:
    limits: {amd.com/gpu: 1}
