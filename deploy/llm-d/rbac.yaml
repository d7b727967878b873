# What --enable-ssrf-protection needs, in the InferencePool's namespace. These are the rights that
# llm-d's sidecar needs too, so a decode pod that already has the protection needs nothing more.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pdproxy-sidecar
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pdproxy-sidecar
rules:
  - apiGroups: [inference.networking.k8s.io, inference.networking.x-k8s.io]
    resources: [inferencepools]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pdproxy-sidecar
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pdproxy-sidecar
subjects:
  - kind: ServiceAccount
    name: pdproxy-sidecar
