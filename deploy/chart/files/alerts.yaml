groups:
  - name: pdproxy
    rules:
      # A dead proxy exports nothing, so only these two rules can report it. The job's name is not
      # known here, so a target counts as a proxy if it exported pdproxy_ready in the past day.
      - alert: PdproxyDown
        expr: (up and on (job, instance) max_over_time(pdproxy_ready[1d])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The proxy on {{ $labels.instance }} does not answer scrapes."
      - alert: PdproxyAbsent
        expr: (count(pdproxy_ready) or vector(0)) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus gets series from no proxy at all."
      - alert: PdproxyNotReady
        expr: pdproxy_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no usable workers. Its /readiness says why."
      - alert: PdproxyRequestsFailing
        expr: sum(rate(pdproxy_requests_total{route=~"/v1/.*|/inference/.*",outcome=~"overloaded|unavailable|worker_error|timeout"}[5m])) / sum(rate(pdproxy_requests_total{route=~"/v1/.*|/inference/.*"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 2% of requests fail."
      - alert: PdproxySlowFirstToken
        expr: histogram_quantile(0.99, sum by (le) (rate(pdproxy_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One stream in a hundred waits over 10 s for its first token."
      - alert: PdproxyRequestStuck
        expr: max by (instance) (pdproxy_oldest_waiting_request_seconds{awaiting="first_token"}) > 120
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A stream on {{ $labels.instance }} has had no token for two minutes."
      - alert: PdproxyWorkerOut
        expr: count by (worker, role) (pdproxy_worker_state{state=~"down|ejected"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} worker {{ $labels.worker }} is down or ejected."
      # A dead worker's series disappear when its registration expires or its pod is removed. That
      # ends the alert above, so this one watches the number of workers instead.
      - alert: PdproxyWorkersLost
        expr: sum by (role) (max by (worker, role) (pdproxy_worker_healthy)) / max_over_time(sum by (role) (max by (worker, role) (pdproxy_worker_healthy))[1h:15s]) <= 0.75
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A quarter or more of the past hour's {{ $labels.role }} workers no longer serve."
      - alert: PdproxyWorkerMisconfigured
        expr: max by (worker) (pdproxy_worker_warnings) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has a warning, such as a port overlap. /workers says how to fix it."
      - alert: PdproxyStalePeers
        expr: max by (worker, role) (pdproxy_worker_stale_peers) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.role }} worker {{ $labels.worker }} restarted at its old handshake port. Restart it with a new one from pdproxy worker-config."
      - alert: PdproxyBlocksMayBeStranded
        expr: sum by (action) (increase(pdproxy_cleanups_total{result!="ok"}[15m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.action }} clean-up failed or was skipped, so a worker may be left with KV blocks."
      - alert: PdproxyNetworkLoss
        expr: sum by (worker) (rate(pdproxy_ebpf_worker_retransmits_total[5m])) / sum by (worker) (rate(pdproxy_ebpf_worker_segments_total{direction="tx"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 1% of the segments to {{ $labels.worker }} are sent again."
      - alert: PdproxyKubernetesUnreachable
        expr: sum by (instance) (rate(pdproxy_kubernetes_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the API server, so it learns of no new workers."
      - alert: PdproxyReloadFailed
        expr: pdproxy_reload_failed > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The proxy on {{ $labels.instance }} cannot use its new {{ $labels.files }}, and would not start again."
