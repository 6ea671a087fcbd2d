# yaml-language-server: $schema=../endpoint-picker-config.schema.json
# The built-in policy decides for each request whether another pod prefills it. Pods run llm-d's routing sidecar.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: latency-targets
    parameters:
      rules:
        - {ttft: 5s, tpot: 50ms}
  - type: cost-split-handler
