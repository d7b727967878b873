{{- /*
The proxy's configuration file. Old pods see its new version during a roll-out. So whatever goes with
the rest of a pod, such as its ports, mounts, grace period and way of finding workers, is a flag instead.
*/}}
{{- define "pdproxy.config" -}}
{{- $config := dict "vllm-pd-disaggregation" true "log-format" .Values.logFormat }}
{{- $valueFor := dict "port" "ports.clients" "prometheus-port" "ports.metrics" "vllm-discovery-address" "ports.discovery" "discovery-allow" "alsoAllowToRegister" "kv-connector" "connector" "ebpf" "ebpf" "drain-timeout-secs" "drainTimeoutSeconds" "service-discovery" "connector or leaderWorkerSets" }}
{{- range $key, $value := .Values.config }}
{{- with get $valueFor $key }}
{{- fail (printf "config.%s would have no effect: set %s instead" $key .) }}
{{- end }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $config $key $value }}
{{- end }}
{{- end }}
{{- toToml $config | trim }}
{{- end }}
