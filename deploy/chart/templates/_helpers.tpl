{{- define "pdproxy.name" -}}
{{ ternary .Release.Name (printf "%s-pdproxy" .Release.Name) (contains "pdproxy" .Release.Name) | trunc 55 | trimSuffix "-" }}
{{- end }}

{{- define "pdproxy.selector" -}}
app.kubernetes.io/name: pdproxy
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* The daemons that only look after their node's workers. The Service does not select them. */}}
{{- define "pdproxy.localSelector" -}}
app.kubernetes.io/name: pdproxy-local
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pdproxy.metadata" -}}
name: {{ include "pdproxy.name" . }}
{{ include "pdproxy.namespaceAndLabels" . }}
{{- end }}

{{- define "pdproxy.namespaceAndLabels" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "pdproxy.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "pdproxy.keysSecret" -}}
{{ .Values.keysSecret | default (printf "%s-keys" (include "pdproxy.name" .)) }}
{{- end }}

{{- /* This is empty unless the daemons watch the namespace's pods. */}}
{{- define "pdproxy.watchesPods" -}}
{{ if or (ne .Values.connector "moriio") .Values.leaderWorkerSets }}true{{ end }}
{{- end }}
