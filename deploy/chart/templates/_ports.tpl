{{- /*
A Service has one target port for all its pods. So when ports.clients changes, the Service keeps the
old port until every pod listens on the new one, and the pods listen on both.

This gives, as JSON, the Service's "target" port and the "extra" client ports of the pods.
*/}}
{{- define "pdproxy.clientPorts" -}}
{{- $name := include "pdproxy.name" . }}
{{- $wanted := int .Values.ports.clients }}
{{- $current := $wanted }}
{{- with lookup "v1" "Service" .Release.Namespace $name }}
{{- $current = int (first .spec.ports).targetPort | default $wanted }}
{{- end }}
{{- $target := $wanted }}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace $name }}
{{- $hasPort := has (printf "--port=%d" $wanted) (first .spec.template.spec.containers).args }}
{{- $isObserved := eq (int .status.observedGeneration) (int .metadata.generation) }}
{{- $isUpdated := eq (int .status.updatedNumberScheduled) (int .status.desiredNumberScheduled) }}
{{- if not (and $hasPort $isObserved $isUpdated) }}
{{- $target = $current }}
{{- end }}
{{- end }}
{{- $target = int .Values.service.targetPort | default $target }}
{{- dict "target" $target "extra" (without (list $current $target | uniq) $wanted) | toJson }}
{{- end }}
