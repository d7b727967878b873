# For `promtool test rules`. All is well for ten minutes, and then each alert has its cause.
rule_files: [../deploy/chart/files/alerts.yaml]
tests:
  # Proxy a dies. Proxy b is removed on purpose, and the other job is not a proxy.
  - interval: 1m
    input_series:
      - {series: 'up{job="p",instance="a"}', values: 1x10 0x30}
      - {series: 'pdproxy_ready{job="p",instance="a"}', values: 1x10 stale}
      - {series: 'up{job="p",instance="b"}', values: 1x10 stale}
      - {series: 'pdproxy_ready{job="p",instance="b"}', values: 1x10 stale}
      - {series: 'up{job="other",instance="a"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyDown}
      - eval_time: 30m
        alertname: PdproxyDown
        exp_alerts:
          - exp_labels: {job: "p", instance: "a", severity: "critical"}
            exp_annotations:
              summary: "The proxy on a does not answer scrapes."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_ready{instance="a"}', values: 1x10 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyAbsent}
      - eval_time: 30m
        alertname: PdproxyAbsent
        exp_alerts:
          - exp_labels: {severity: "critical"}
            exp_annotations:
              summary: "Prometheus gets series from no proxy at all."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_ready{instance="a"}', values: 1x10 0x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyNotReady}
      - eval_time: 30m
        alertname: PdproxyNotReady
        exp_alerts:
          - exp_labels: {instance: "a", severity: "critical"}
            exp_annotations:
              summary: "a has no usable workers. Its /readiness says why."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_requests_total{route="/v1/completions",outcome="ok"}', values: 0+90x40}
      - {series: 'pdproxy_requests_total{route="/v1/completions",outcome="timeout"}', values: 0+1x10 20+10x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyRequestsFailing}
      - eval_time: 30m
        alertname: PdproxyRequestsFailing
        exp_alerts:
          - exp_labels: {severity: "critical"}
            exp_annotations:
              summary: "More than 2% of requests fail."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_time_to_first_token_seconds_bucket{le="1"}', values: 0+100x10 1050+50x30}
      - {series: 'pdproxy_time_to_first_token_seconds_bucket{le="30"}', values: 0+100x40}
      - {series: 'pdproxy_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxySlowFirstToken}
      - eval_time: 30m
        alertname: PdproxySlowFirstToken
        exp_alerts:
          - exp_labels: {severity: "warning"}
            exp_annotations:
              summary: "One stream in a hundred waits over 10 s for its first token."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_oldest_waiting_request_seconds{instance="a",awaiting="first_token"}', values: 3x10 300x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyRequestStuck}
      - eval_time: 30m
        alertname: PdproxyRequestStuck
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations:
              summary: "A stream on a has had no token for two minutes."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_worker_state{worker="w:1",role="decode",state="healthy"}', values: 1x10 stale}
      - {series: 'pdproxy_worker_state{worker="w:1",role="decode",state="down"}', values: _x11 1x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyWorkerOut}
      - eval_time: 30m
        alertname: PdproxyWorkerOut
        exp_alerts:
          - exp_labels: {worker: "w:1", role: "decode", severity: "warning"}
            exp_annotations:
              summary: "The decode worker w:1 is down or ejected."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_worker_healthy{worker="w:1",role="decode"}', values: 1x40}
      - {series: 'pdproxy_worker_healthy{worker="w:2",role="decode"}', values: 1x10 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyWorkersLost}
      - eval_time: 30m
        alertname: PdproxyWorkersLost
        exp_alerts:
          - exp_labels: {role: "decode", severity: "warning"}
            exp_annotations:
              summary: "A quarter or more of the past hour's decode workers no longer serve."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_worker_warnings{worker="w:1"}', values: 0x10 2x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyWorkerMisconfigured}
      - eval_time: 30m
        alertname: PdproxyWorkerMisconfigured
        exp_alerts:
          - exp_labels: {worker: "w:1", severity: "warning"}
            exp_annotations:
              summary: "w:1 has a warning, such as a port overlap. /workers says how to fix it."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_cleanups_total{action="release",result="failed"}', values: 1x10 2+1x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyBlocksMayBeStranded}
      - eval_time: 30m
        alertname: PdproxyBlocksMayBeStranded
        exp_alerts:
          - exp_labels: {action: "release", severity: "warning"}
            exp_annotations:
              summary: "A release clean-up failed or was skipped, so a worker may be left with KV blocks."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_ebpf_worker_retransmits_total{worker="w:1"}', values: 0+1x10 60+50x30}
      - {series: 'pdproxy_ebpf_worker_segments_total{worker="w:1",direction="tx"}', values: 0+1000x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyNetworkLoss}
      - eval_time: 30m
        alertname: PdproxyNetworkLoss
        exp_alerts:
          - exp_labels: {worker: "w:1", severity: "warning"}
            exp_annotations:
              summary: "More than 1% of the segments to w:1 are sent again."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_kubernetes_errors_total{instance="a",operation="write_lease"}', values: 0x10 5+5x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyKubernetesUnreachable}
      - eval_time: 30m
        alertname: PdproxyKubernetesUnreachable
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations:
              summary: "a cannot use the API server, so it learns of no new workers."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_worker_stale_peers{worker="w:1",role="prefill"}', values: 0x10 2x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyStalePeers}
      - eval_time: 30m
        alertname: PdproxyStalePeers
        exp_alerts:
          - exp_labels: {worker: "w:1", role: "prefill", severity: "critical"}
            exp_annotations:
              summary: "The prefill worker w:1 restarted at its old handshake port. Restart it with a new one from pdproxy worker-config."
  - interval: 1m
    input_series:
      - {series: 'pdproxy_reload_failed{instance="a",files="tenants"}', values: 0x10 1x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PdproxyReloadFailed}
      - eval_time: 30m
        alertname: PdproxyReloadFailed
        exp_alerts:
          - exp_labels: {instance: "a", files: "tenants", severity: "warning"}
            exp_annotations:
              summary: "The proxy on a cannot use its new tenants, and would not start again."
