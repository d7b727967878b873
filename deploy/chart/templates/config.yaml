apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pdproxy.metadata" . | nindent 2 }}
data:
  pdproxy.toml: |
    {{- include "pdproxy.config" . | nindent 4 }}
