image:
  # No image is published. Build one with `cargo xtask dist images`.
  repository: pdproxy
  # If this is empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The KV connector that the workers use: moriio, nixl or mooncake for vLLM, or sglang.
connector: moriio

# The proxy runs on the host network, so these ports are opened on every node's own address. Workers
# register on the discovery port, which only moriio uses. For a new release, choose ports below 30000.
# NodePorts start there and ephemeral ports at 32768, so a Service or a connection could take these.
ports:
  clients: 30000
  discovery: 36367
  metrics: 29000
  # Daemons exchange hints on this port. If it is empty, it is the metrics port plus 321.
  peers: ""

# Whether the daemons tell each other what they place, and so route as one.
hints: true
# If this has labels, only the nodes that have them all take clients and exchange hints. The daemons
# on the other nodes look after their own workers. Set it if you have more than 32 nodes.
routingNodeSelector: {}

# Also open the client and metrics ports on 127.0.0.1, where `kubectl port-forward` connects.
listenOnLoopback: true

# More networks from which workers may register, as CIDR blocks. A registered worker is sent prompts
# and keys, so by default only the node's own address may register. If your workers do not use the
# host network, list their pod network here. Every pod on that network can then register.
alsoAllowToRegister: []

# With moriio, find the nodes of each instance that spans several in its LeaderWorkerSet. The daemons
# may then read this namespace's pods.
leaderWorkerSets: false

# With nixl and mooncake, workers are the pods in this namespace that have these labels. If the
# namespace has several releases, also give each pod the label pdproxy/fleet that its release's notes
# print. Other releases then leave the pod alone.
pods:
  # The workers' HTTP port.
  port: 8000
  # These override the port for one role. Pods on the host network of one node need different ports.
  prefillPort: ""
  decodePort: ""
  # The labels are lists of KEY=VALUE. If they were maps, Helm would add your labels to the default
  # ones instead of replacing them.
  prefill: [pdproxy/role=prefill]
  decode: [pdproxy/role=decode]

# Whether to load the eBPF programs: auto, require or off. With off, the container is given no
# capabilities.
ebpf: auto
# The network interface to attach XDP to. If this is empty, XDP is off.
xdpInterface: ""

# How long a deleted pod goes on taking requests, while the Service stops sending them to it.
shutdownDelaySeconds: 5
# How long the pod then waits for its open streams. Its grace period covers both, with at least 25 s
# to spare.
drainTimeoutSeconds: 600
# The format of the log: json or text.
logFormat: json
# More keys for the proxy's configuration file, such as `resume-streams: true`, and its tables `groups`
# and `workers`: see docs/reference/configuration.md. Running pods read a change too, even if the new
# pods never become ready.
config: {}
# More flags for the proxy, which beat `config` and reach only new pods. docs/reference/flags.md lists
# them all.
extraArgs: []
# The name of a Secret whose entries become environment variables, such as PDPROXY_API_KEY.
envFromSecret: ""
# The name of a Secret with the entries PDPROXY_ADMIN_API_KEY and peer-key. If this is empty, the chart
# makes one and keeps it across upgrades. Set it if your tool renders the chart without a cluster, or
# each render has new keys.
keysSecret: ""
# The name of a Secret whose entry tenants.toml describes the tenants. A change to it needs no restart.
tenantsSecret: ""

resources:
  requests: {cpu: 500m, memory: 256Mi}
priorityClassName: ""
# The selector and the tolerations must let the proxy run on every node that has workers.
nodeSelector: {}
tolerations:
  - {key: amd.com/gpu, operator: Exists}
  - {key: nvidia.com/gpu, operator: Exists}

# The Service through which clients reach the proxy.
service:
  type: ClusterIP
  port: 80
  # The port on the nodes to which the Service sends clients. Leave this empty, unless you change
  # ports.clients with a tool that renders the chart without a cluster: see docs/how-to/deploy-on-kubernetes.md.
  targetPort: ""

# podMonitor has Prometheus scrape the proxy, and alerts installs the rules in files/alerts.yaml.
# Both need the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

# This starts one prefill pod and one decode pod for MoRI-IO, each on one GPU. Add whatever resources
# your nodes need for RDMA.
exampleWorkers:
  enabled: false
  image: vllm/vllm-openai-rocm:v0.35.0
  model: Qwen/Qwen3-8B
  # Set this to true for MoRI-IO READ instead of WRITE.
  readMode: false
  resources:
    limits: {amd.com/gpu: 1}
