# The policy that latencyPredictor.enabled selects. The picker predicts latencies itself, so it needs no sidecar.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: predicted-latency-producer
  - type: latency-slo-admitter
  # With no profile, the filters run in this order.
  - name: strict-affinity-filter
    type: prefix-cache-affinity-filter
    parameters: {affinityThreshold: 0.99, ttftSource: latencyPredictor, maxTTFTPenaltyMs: 5000}
  - type: slo-headroom-tier-filter
  - name: loose-affinity-filter
    type: prefix-cache-affinity-filter
    parameters: {affinityThreshold: 0.8, ttftSource: latencyPredictor, maxTTFTPenaltyMs: 5000}
  - type: latency-scorer
  - type: weighted-random-picker
