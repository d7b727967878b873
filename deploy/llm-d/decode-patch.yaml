# Runs pdproxy in place of llm-d's sidecar, with the flags that the Deployment already has:
#
#   kubectl patch deployment DECODE --patch-file deploy/llm-d/decode-patch.yaml
#
# Put your registry before the image's name, and check the container's name.
spec:
  template:
    spec:
      initContainers:
        - name: routing-proxy
          image: pdproxy-sidecar:0.2.0
