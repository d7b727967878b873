{{- if not .Values.keysSecret }}
{{- $name := include "pdproxy.keysSecret" . }}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  {{- include "pdproxy.namespaceAndLabels" . | nindent 2 }}
data:
  {{- range list "PDPROXY_ADMIN_API_KEY" "peer-key" }}
  {{ . }}: {{ get $existing . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
