# The names are those of the Gateway API Inference Extension's inferencepool and standalone charts. llm-d's
# `router` and `httpRoute` are read too, and so are older spellings: docs/install.md lists them.

inferencePool:
  modelServers:
    # Required: the labels of the model servers' pods.
    matchLabels: {}
  # Up to eight, each an endpoint of its own: [{number: 8000}, {number: 8001}]. Empty means 8000.
  targetPorts: []
  # http, or grpc for vLLM's or Vertex AI's gRPC API.
  modelServerProtocol: http
  apiVersion: inference.networking.k8s.io/v1

inferenceExtension:
  # One replica takes the traffic and the others stand by, unless sharedState is on.
  replicas: 1
  # A released chart names the registry of its image. In a checkout, build the Dockerfile and push it to yours.
  image:
    registry: ""
    repository: epp
    # Empty means the chart's appVersion.
    tag: ""
    # sha256:...
    digest: ""
    pullPolicy: IfNotPresent
  imagePullSecrets: []
  extProcPort: 9002
  metricsPort: 9090
  failureMode: FailOpen

  # A key of pluginsCustomConfig. While default-plugins.yaml is not one, the built-in policy applies.
  pluginsConfigFile: default-plugins.yaml
  # File name to text, mounted under /config. Running pickers take up a change without a restart.
  pluginsCustomConfig: {}
  # A Job that checks the config before an upgrade changes anything. auto runs it when the config changes under
  # running pickers. Argo CD renders without the cluster, and so needs always. Or never.
  upgradeCheck: auto
  # Each becomes --key=value. The other objects follow the ports, secure-serving, metrics-endpoint-auth, leader
  # election, kv-events-listen-port and drain-timeout. shared-state-url is refused: use sharedState.
  flags: {}
  metricsDataSource:
    scheme: http
    # /metrics also tries each engine's own path.
    path: /metrics
    insecureSkipVerify: true

  # How long a pod that is stopping has to hand over and finish its streams. Its grace period is 10 s longer.
  drainTimeoutSeconds: 120
  leaderElection:
    # On even for one replica, so that scaling never changes the Service. Off, every ready replica takes traffic.
    enabled: true
    # An admission policy that confines the picker's right to patch pods to its leader label.
    restrictPatches: true

  # Every replica takes traffic and no leader is elected. They tell each other what they route, through a store.
  sharedState:
    enabled: false
    # Your own Valkey or Redis: redis://[USER@]HOST[:PORT][/DB], or rediss:// for TLS. Empty runs a small Valkey.
    url: ""
    # With no name, the bundled Valkey gets a generated password, and your own store is sent none.
    passwordSecret: {name: "", key: password}
    # With no name, the store's certificate is checked against the system's authorities.
    caSecret: {name: "", key: ca.crt}
    # The bundled store keeps nothing on disk. Routing goes on while it restarts, as it must after a new password.
    valkey:
      image: valkey/valkey:9.1-alpine
      resources:
        requests:
          cpu: 100m
          memory: 64Mi
        limits:
          memory: 256Mi
      podSecurityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile:
          type: RuntimeDefault
  # Needs sharedState, and takes the place of `replicas`.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # The picker container's mean use to aim for. It cannot use more than 1000m.
    targetCpu: 600m

  # The picker uses one core at most. A CPU limit would only add pauses to every stream.
  resources:
    requests:
      cpu: "1"
      memory: 256Mi
    limits:
      memory: 2Gi
  podSecurityContext:
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
  env: []
  volumes: []
  volumeMounts: []
  extraContainerPorts: []
  extraServicePorts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  # Empty spreads over nodes. maxSkew, whenUnsatisfiable and labelSelector default to 1, ScheduleAnyway and the pickers.
  topologySpreadConstraints: []
  initContainers: []
  extraContainers: []
  minReadySeconds: 0
  # Each is laid over the chart's own probe.
  startupProbe: {}
  livenessProbe: {}
  readinessProbe: {}
  # type, annotations, labels, loadBalancerClass, loadBalancerSourceRanges, externalTrafficPolicy.
  service: {}
  # annotations, labels.
  serviceAccount: {}

  # One JSON line for each request, on the picker's standard output.
  requestLog: false

  # OpenTelemetry spans, sent to a collector over OTLP/gRPC.
  tracing:
    enabled: false
    otelExporterEndpoint: http://localhost:4317
    sampling:
      sampler: parentbased_traceidratio
      samplerArg: "0.1"

  monitoring:
    interval: 10s
    provider:
      # prometheusoperator or gmp. Empty means gmp when provider.name is gke.
      name: ""
    prometheus:
      # A ServiceMonitor, or a PodMonitoring for gmp.
      enabled: false
      extraLabels: {}
      relabelings: []
      metricRelabelings: []
      # The alerts in files/alerts.yaml. They cover every picker, so one release is enough.
      rules:
        enabled: false
      auth:
        # Off, anyone who can reach /metrics can read it.
        enabled: true
        # The Secret to create for Prometheus' token. Empty means <release>-epp-metrics-reader.
        secretName: ""

  # Standalone, with no InferencePool and no CRDs:
  #   createInferencePool: false
  #   endpointSelector: app=vllm
  #   targetPorts: 8000,8001
  endpointsServer: {}

  # Standalone: Envoy runs in the picker's pod. Also takes command, args, env, ports, livenessProbe,
  # readinessProbe, startupProbe, volumeMounts, volumes, configMap.name and configMap.data.
  sidecar:
    # Unset, it is on when endpointsServer has any key.
    # enabled: true
    name: envoy-sidecar
    image: envoyproxy/envoy:distroless-v1.40.2
    imagePullPolicy: IfNotPresent
    resources:
      requests:
        cpu: 500m
        memory: 256Mi
    securityContext:
      runAsUser: 65532
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop: [ALL]
    envoy:
      # "::" on an IPv6 cluster.
      address: 0.0.0.0
      port: 8081
      # It also serves /stats/prometheus.
      readinessPort: 19001
      adminPort: 19000
      # Off, tokens bypass the picker. That saves most of its CPU, and gives up token counts, first-token
      # times, telling an abort from a completion, and restoring a rewritten model's name in responses.
      responseBodies: true
      # On, clients cannot choose their objective, tenant, latency targets, rank or target model by header.
      stripControlHeaders: false

# [{name: batch, priority: -1}]
inferenceObjectives: []
# [{name: chat, modelName: chat, criticality: Critical, targetModels: [{name: chat-v2, weight: 100}]}]
inferenceModels: []
# [{name: canary, rules: [{matches: [{model: {value: chat}}], targets: [{modelRewrite: chat-v2, weight: 100}]}]}]
inferenceModelRewrites: []

provider:
  # none, istio or gke.
  name: none
  gke:
    autopilot: false
  istio:
    destinationRule:
      # Empty means the picker's Service.
      host: ""
      trafficPolicy: {}

experimentalHttpRoute:
  enabled: false
  inferenceGatewayName: inference-gateway
  # Empty means the release's namespace.
  inferenceGatewayNamespace: ""
  # On GKE it goes into the backend policy, with or without the route.
  requestTimeout: 300s
  # Match only requests whose X-Gateway-Base-Model-Name header has this value.
  baseModel: ""
  # Further headers that must match: {x-tier: gold}
  headerMatches: {}

podDisruptionBudget:
  enabled: true
  # minAvailable, if given, takes its place.
  maxUnavailable: 1

networkPolicy:
  enabled: false
  # Who may reach the picker's ext_proc port or, in standalone mode, Envoy. Add the Gateway's namespace if it differs.
  trafficFrom:
    - podSelector: {}
  metricsFrom:
    - namespaceSelector: {}

# The name of the picker's objects. Empty means <release>-epp. Changing it on a running release leaves a gap.
fullnameOverride: ""
# Labels for every object and pod.
commonLabels: {}
clusterDomain: cluster.local
# More objects for the release. A string is rendered as a template, and a map is taken as it is.
extraObjects: []
global:
  # For every image that names no registry.
  imageRegistry: ""
