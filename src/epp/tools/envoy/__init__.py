"""The one source of every Envoy config: the proxy's, the demo's, the chart's sidecar and `config/envoy/`."""
