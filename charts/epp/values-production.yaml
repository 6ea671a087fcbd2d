# A starting point for production. Add your own values after it:
#
#   helm install my-pool charts/epp -f charts/epp/values-production.yaml -f my-values.yaml
#
# Yours must give inferencePool.modelServers.matchLabels and provider.name, and should pin
# inferenceExtension.image.digest. This file needs the Prometheus operator's CRDs, or GKE's managed collection.

inferenceExtension:
  # A leader and a warm standby. Past one core of picker, turn on sharedState instead.
  replicas: 2
  # A rollout stops the old pod only once the new one has stayed ready this long.
  minReadySeconds: 10
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
    - topologyKey: topology.kubernetes.io/zone
  # The route's 300 s for the longest response, and the hand-over before it.
  drainTimeoutSeconds: 340
  # The request equals the limit, so that a node short of memory evicts other pods first.
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}
  monitoring:
    prometheus:
      enabled: true
      # The labels that your Prometheus selects monitors and rules by.
      extraLabels: {}
      # The alerts cover every picker that Prometheus scrapes, so turn them off in further releases.
      rules: {enabled: true}

networkPolicy:
  enabled: true
  # This namespace, and a Gateway's pods in any other. Envoy Gateway labels its pods differently, and GKE needs an ipBlock.
  trafficFrom:
    - podSelector: {}
    - namespaceSelector: {}
      podSelector:
        matchExpressions:
          - {key: gateway.networking.k8s.io/gateway-name, operator: Exists}
