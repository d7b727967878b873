{{- if .Values.exampleWorkers.enabled }}
{{- if ne .Values.connector "moriio" }}
{{- fail "exampleWorkers needs the connector moriio" }}
{{- end }}
{{- /* The two pods may share a node, so their ports differ. For larger workers, `pdproxy worker-config` chooses ports. */}}
{{- $prefill := dict "name" "prefill" "role" "kv_producer" "http" 8100 "handshake" 26000 "notify" 26100 }}
{{- $decode := dict "name" "decode" "role" "kv_consumer" "http" 8200 "handshake" 26200 "notify" 26300 }}
{{- range list $prefill $decode }}
{{- $extra := dict "read_mode" $.Values.exampleWorkers.readMode "host_ip" "$(HOST_IP)" "proxy_ip" "$(HOST_IP)" "proxy_ping_port" $.Values.ports.discovery "http_port" .http "handshake_port" "NEW_PORT" "notify_port" .notify }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "pdproxy.name" $ }}-{{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {pdproxy/role: {{ .name }}}
spec:
  # On the host network, the worker registers from the node's address, which the node's daemon allows.
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $.Values.drainTimeoutSeconds 30 }}
  nodeSelector: {{ toJson $.Values.nodeSelector }}
  tolerations: {{ toJson $.Values.tolerations }}
  containers:
    - name: vllm
      image: {{ $.Values.exampleWorkers.image }}
      # Peers would keep stale memory keys for an old handshake port, so each start takes the next of a hundred.
      command:
        - bash
        - -c
        - |
          read -r start 2> /dev/null < "$STARTS/count" || start=$RANDOM
          let "start += 1" "port = {{ .handshake }} + start % 100"
          echo "$start" > "$STARTS/count"
          exec vllm serve "${@/\"NEW_PORT\"/$port}"
        - vllm
      args:
        - {{ quote $.Values.exampleWorkers.model }}
        - --port={{ .http }}
        - --kv-transfer-config
        - {{ dict "kv_connector" "MoRIIOConnector" "kv_role" .role "kv_connector_extra_config" $extra | toJson | quote }}
      env:
        - name: HOST_IP
          valueFrom: {fieldRef: {fieldPath: status.hostIP}}
        - {name: STARTS, value: /starts}
        - name: ADMIN_KEY
          valueFrom: {secretKeyRef: {name: {{ include "pdproxy.keysSecret" $ | quote }}, key: PDPROXY_ADMIN_API_KEY}}
        {{- with $.Values.envFromSecret }}
        - name: OWN_ADMIN_KEY
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: PDPROXY_ADMIN_API_KEY, optional: true}}
        {{- end }}
      {{- if $.Values.listenOnLoopback }}
      # This does what `pdproxy drain --move --wait` does, in an image that lacks that binary. Streams move only
      # if config has resume-streams. Otherwise the hook waits for them to end.
      lifecycle:
        preStop:
          exec:
            command:
              - bash
              - -c
              - |
                url="http://127.0.0.1:{{ $.Values.ports.clients }}/workers/$HOST_IP:{{ .http }}/drain?move=true"
                key="x-api-key: ${OWN_ADMIN_KEY:-$ADMIN_KEY}"
                while answer=$(curl --silent --fail --max-time 40 --header @- --request POST "$url" <<< "$key"); do
                  [[ $answer == *'"may_stop":true'* ]] && break
                  sleep 1
                done
      {{- end }}
      ports:
        - containerPort: {{ .http }}
      resources: {{ toJson $.Values.exampleWorkers.resources }}
      securityContext:
        # RDMA pins memory.
        capabilities: {add: [IPC_LOCK]}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        - {name: starts, mountPath: /starts}
  volumes:
    - name: shm
      emptyDir: {medium: Memory}
    - name: starts
      emptyDir: {}
{{- end }}
{{- end }}
