{{- define "pdproxy.name" -}}
{{ ternary .Release.Name (printf "%s-pdproxy" .Release.Name) (contains "pdproxy" .Release.Name) | trunc 55 | trimSuffix "-" }}
{{- end }}

{{- define "pdproxy.selector" -}}
app.kubernetes.io/name: pdproxy
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pdproxy.metadata" -}}
name: {{ include "pdproxy.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "pdproxy.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
