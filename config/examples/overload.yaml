# yaml-language-server: $schema=../endpoint-picker-config.schema.json
# Keeps priority 1 fast when the pool is overloaded: priority 0 waits here, not in the model servers.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
  - type: cost-scorer
  - type: utilization-detector
    parameters:
      queueDepthThreshold: 1
      kvCacheUtilThreshold: 1
  # Priority 0 stops when the average endpoint has 0.7 requests waiting, or 70% of its KV cache in use.
  - type: priority-holdback-policy
    parameters:
      minCeiling: 0.7
      maxCeiling: 4
flowControl:
  defaultRequestTTL: 10s
  saturationDetector:
    pluginRef: utilization-detector
  usageLimitPolicyPluginRef: priority-holdback-policy
  priorityBands:
    - priority: 1
    - priority: 0
schedulingProfiles:
  - name: default
    plugins:
      - pluginRef: cost-scorer
