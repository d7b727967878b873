apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "pdproxy.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "pdproxy.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch, delete]
  # The account owns the Leases, so each daemon needs its UID.
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [{{ include "pdproxy.name" . | quote }}]
    verbs: [get]
  {{- if include "pdproxy.watchesPods" . }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "pdproxy.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "pdproxy.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "pdproxy.name" . }}
    namespace: {{ .Release.Namespace | quote }}
