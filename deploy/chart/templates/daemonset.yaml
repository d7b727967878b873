{{- /* One DaemonSet. It is given the chart's context, and whether its daemons take clients. */}}
{{- define "pdproxy.daemonSet" }}
{{- $routes := .routes }}
{{- $selector := include (ternary "pdproxy.selector" "pdproxy.localSelector" $routes) .chart }}
{{- with .chart }}
{{- $values := .Values }}
{{- /* A label's value is text, even where YAML reads it as true or as a number. */}}
{{- $routingNodes := dict }}
{{- range $key, $value := .Values.routingNodeSelector }}
{{- $_ := set $routingNodes $key (toString $value) }}
{{- end }}
{{- /* YAML reads a bare `off` as false. */}}
{{- $ebpf := .Values.ebpf | default "off" }}
{{- $delay := int .Values.shutdownDelaySeconds }}
{{- $alsoListen := list }}
{{- range (include "pdproxy.clientPorts" . | fromJson).extra }}
{{- $alsoListen = append $alsoListen (printf "$(HOST_IP):%d" (int .)) }}
{{- end }}
{{- if .Values.listenOnLoopback }}
{{- $alsoListen = append $alsoListen (printf "127.0.0.1:%d" (int .Values.ports.clients)) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "pdproxy.name" . }}{{ ternary "" "-local" $routes }}
  {{- include "pdproxy.namespaceAndLabels" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  # The new pod takes the ports over before the old one is told to stop.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
      # Some keys need a takeover, so any change to the file starts a roll-out.
      annotations:
        checksum/config: {{ include "pdproxy.config" . | sha256sum | quote }}
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      serviceAccountName: {{ include "pdproxy.name" . }}
      terminationGracePeriodSeconds: {{ add .Values.drainTimeoutSeconds (max 30 (add $delay 25)) }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson (merge dict (ternary $routingNodes dict $routes) (.Values.nodeSelector | default dict)) }}
      {{- if not $routes }}
      # A node has one of these pods if it lacks any of the routing nodes' labels.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $key, $value := $routingNodes }}
              - matchExpressions: [{key: {{ quote $key }}, operator: NotIn, values: [{{ quote $value }}]}]
              {{- end }}
      {{- end }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        # The container declares no ports. On the host network, declared ports would stop the new pod
        # from being scheduled beside the old one during an upgrade.
        - name: pdproxy
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # pdproxy-ebpf is a copy of the binary with file capabilities, which a non-root process needs.
          command: [{{ ternary "pdproxy" "pdproxy-ebpf" (eq $ebpf "off") }}]
          args:
            - --config=/etc/pdproxy/config/pdproxy.toml
            - --kv-connector={{ .Values.connector }}
            - --host=$(HOST_IP)
            - --port={{ .Values.ports.clients }}
            - --kubernetes-fleet={{ include "pdproxy.name" . }}
            - --node-name=$(NODE_NAME)
            - --takeover
            - --linger
            - --drain-timeout-secs={{ int .Values.drainTimeoutSeconds }}
            - --ebpf={{ $ebpf }}
            {{- with .Values.xdpInterface }}
            - --xdp-interface={{ . }}
            {{- end }}
            {{- if eq .Values.connector "moriio" }}
            - --vllm-discovery-address=$(HOST_IP):{{ .Values.ports.discovery }}
            - --discovery-allow={{ prepend .Values.alsoAllowToRegister "$(HOST_IP)" | join "," }}
            {{- end }}
            {{- if include "pdproxy.watchesPods" . }}
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            {{- end }}
            {{- if ne .Values.connector "moriio" }}
            - --service-discovery-port={{ .Values.pods.port }}
            {{- range $role := list "prefill" "decode" }}
            {{- with get $values.pods (printf "%sPort" $role) }}
            - --service-discovery-{{ $role }}-port={{ . }}
            {{- end }}
            {{- range get $values.pods $role }}
            - --{{ $role }}-selector={{ . }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- if .Values.tenantsSecret }}
            - --tenants-file=/etc/pdproxy/tenants/tenants.toml
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: PDPROXY_INSTANCE
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            {{- with $alsoListen }}
            - name: PDPROXY_ALSO_LISTEN
              value: {{ join " " . | quote }}
            {{- end }}
            {{- if .Values.listenOnLoopback }}
            - name: PDPROXY_PROMETHEUS_ALSO_LISTEN
              value: 127.0.0.1:{{ .Values.ports.metrics }}
            {{- end }}
            {{- if not $routes }}
            - name: PDPROXY_NO_KV_EVENTS
              value: "true"
            {{- else if ne (toString .Values.hints) "false" }}
            - name: PDPROXY_PEER_ADDRESS
              value: $(HOST_IP):{{ int .Values.ports.peers | default (add .Values.ports.metrics 321) }}
            - name: PDPROXY_PEER_KEY_FILE
              value: /etc/pdproxy/keys/peer-key
            {{- end }}
            - name: PDPROXY_LEASE_OWNER
              value: {{ include "pdproxy.name" . | quote }}
            # These are variables rather than flags so that `pdproxy status` in the pod sees them too.
            - name: PDPROXY_PROMETHEUS_HOST
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: PDPROXY_PROMETHEUS_PORT
              value: {{ quote .Values.ports.metrics }}
          # Of two entries with one name, the later counts.
          envFrom:
            {{- if not (contains "--admin-api-key" (toJson .Values.extraArgs)) }}
            - secretRef: {name: {{ include "pdproxy.keysSecret" . | quote }}}
            {{- end }}
            {{- with .Values.envFromSecret }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- if $delay }}
          # Nodes go on sending connections to a deleted pod until they hear of it, so SIGTERM waits.
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote $delay }}]}
          {{- end }}
          # During an upgrade two pods share the ports, so the wrong one could answer an HTTP probe.
          readinessProbe:
            exec: {command: [pdproxy, probe, readiness]}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            exec: {command: [pdproxy, probe, liveness]}
            periodSeconds: 10
            timeoutSeconds: 3
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            # With no_new_privs, some runtimes keep a file's capabilities from taking effect.
            allowPrivilegeEscalation: {{ ne $ebpf "off" }}
            capabilities:
              drop: [ALL]
              {{- if ne $ebpf "off" }}
              add: [BPF, NET_ADMIN]
              {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/pdproxy/config, readOnly: true}
            - {name: keys, mountPath: /etc/pdproxy/keys, readOnly: true}
            {{- if .Values.tenantsSecret }}
            - {name: tenants, mountPath: /etc/pdproxy/tenants, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "pdproxy.name" . | quote }}}}
        - {name: keys, secret: {secretName: {{ include "pdproxy.keysSecret" . | quote }}}}
        {{- with .Values.tenantsSecret }}
        - {name: tenants, secret: {secretName: {{ quote . }}}}
        {{- end }}
{{- end }}
{{- end }}

{{- include "pdproxy.daemonSet" (dict "chart" . "routes" true) }}
{{- if .Values.routingNodeSelector }}
---
{{- include "pdproxy.daemonSet" (dict "chart" . "routes" false) }}
{{- end }}
