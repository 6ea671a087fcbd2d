{{/* A line for each thing that installs, and then may not work as the operator expects. */}}
{{- define "epp.warnings" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- $flags := include "epp.flags" . | fromJson }}
{{- if and $f.leaderLabel (not (include "epp.selectsLeader" .)) }}
  WARNING: run this upgrade once more when the pods have rolled. The running pickers have no leader label, so until then the Service sends traffic to every ready replica.
{{- end }}
{{- if not (include "epp.hasRegistry" (include "epp.image" .)) }}
  WARNING: the image {{ include "epp.image" . }} names no registry, so nodes will look for it on Docker Hub, where it is not ours. Set inferenceExtension.image.registry.
{{- end }}
{{- if and $ext.pluginsCustomConfig (not (pick $flags "config-file" "config-text")) }}
  WARNING: pluginsCustomConfig is not in use. Set inferenceExtension.pluginsConfigFile to one of: {{ keys $ext.pluginsCustomConfig | sortAlpha | join ", " }}.
{{- end }}

{{- $config := get $flags "config-text" | default (get $ext.pluginsCustomConfig (get $flags "config-file" | toString | base)) }}
{{- if regexMatch `(?m)^[^#\n]*maxNumOfEndpoints["']?\s*:\s*([2-9]|[1-9][0-9])` (toString $config) }}
  {{- if $f.envoy }}
    {{- if not (regexMatch "override_host|epp-fallbacks" (include "epp.sidecar.files" .)) }}
      WARNING: maxNumOfEndpoints above 1 gives a fallback list, and this sidecar answers a list with 503. Set it to 1, or use the chart's own envoy.yaml with Envoy 1.37 or later.
    {{- end }}
  {{- else if ne $f.provider "istio" }}
    WARNING: maxNumOfEndpoints above 1 gives a fallback list. Of the common gateways only Istio can use one, and Envoy AI Gateway and kgateway fail the request. Set it to 1, unless yours takes a list.
  {{- end }}
{{- end }}

{{- if and $f.envoy (not (hasKey (dig "configMap" "data" dict $ext.sidecar) "envoy.yaml")) (not (contains "epp-fallbacks" (include "epp.envoy" .))) }}
  WARNING: the tag of inferenceExtension.sidecar.image does not name Envoy 1.37 or later, so a request that cannot connect is retried on the same pod. To try another, use such a tag; a digest may follow it.
{{- end }}
{{- if and $f.gkeGateway .Values.networkPolicy.enabled (not (contains "ipBlock" (toJson .Values.networkPolicy.trafficFrom))) }}
  WARNING: GKE's load balancer calls the picker from outside the cluster. Add its proxy-only subnet to networkPolicy.trafficFrom, as an ipBlock.
{{- end }}
{{- if ne ($ext.service.type | default "ClusterIP") "ClusterIP" }}
  WARNING: inferenceExtension.service.type {{ $ext.service.type }} opens all of the Service's ports, and ext_proc on {{ $ext.extProcPort }} has no authentication. Limit who can reach it with networkPolicy or a firewall.
{{- end }}
{{- $budget := .Values.podDisruptionBudget }}
{{- $replicas := ternary $ext.autoscaling.minReplicas $ext.replicas (not (empty $ext.autoscaling.enabled)) }}
{{- if and $budget.enabled $budget.minAvailable (or (eq (toString $budget.minAvailable) "100%") (ge (int $budget.minAvailable) (int $replicas))) }}
  WARNING: podDisruptionBudget.minAvailable leaves no replica to evict, so it blocks node drains. Lower it, or add a replica.
{{- end }}
{{- if and $f.monitored $f.metricsAuth (eq (include "epp.tokenAccount" .) $f.name) }}
  WARNING: Prometheus keeps the picker's own token, as upstream's chart gave it. For one that can only read metrics, unset inferenceExtension.monitoring.prometheus.auth.secretName.
{{- end }}
{{- end }}

{{/* A line for each value that is given and has no effect, with the fix. */}}
{{- define "epp.unusedValues" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- $pool := .Values.inferencePool }}
{{- $custom := pick (include "epp.flags" . | fromJson) "config-file" "config-text" }}
{{- if $pool.modelServerType }}
  inferencePool.modelServerType has no effect: the picker recognises each pod's engine from its metrics. Remove it.
{{- end }}
{{- if $ext.endpointsServer.modelServerType }}
  endpointsServer.modelServerType has no effect: the picker recognises each pod's engine from its metrics. Remove it.
{{- end }}
{{- if and $custom (or $ext.parser $pool.parser) }}
  inferencePool.parser has no effect on a custom config. Name the parser in that config.
{{- end }}
{{- if and (not $custom) (eq (toString ($ext.parser | default $pool.parser)) "passthrough-parser") }}
  inferencePool.parser has no effect: the built-in policy reads the gRPC APIs that it knows, and routes others on load. Remove it.
{{- end }}
{{- if ($ext.latencyPredictor).enabled }}
  {{- if or (ne $ext.pluginsConfigFile "default-plugins.yaml") (hasKey $ext.pluginsCustomConfig $ext.pluginsConfigFile) (pick $ext.flags "config-file" "config-text") }}
  inferenceExtension.latencyPredictor.enabled has no effect on a custom config. List predicted-latency-producer and its scorers in that config.
  {{- end }}
  {{- with omit $ext.latencyPredictor "enabled" }}
  inferenceExtension.latencyPredictor has no effect but for enabled: the picker predicts by itself, so no sidecar is started. Remove {{ keys . | sortAlpha | join ", " }}.
  {{- end }}
{{- end }}
{{- if $ext.parsers }}
  inferenceExtension.parsers has no effect: the built-in policy chooses a parser by the request's path. Name them in a custom config.
{{- end }}
{{- if ((.Values.router).tokenizer).enabled }}
  router.tokenizer has no effect: the picker estimates tokens, so no tokenizer is started. Remove it, or run one with inferenceExtension.extraContainers.
{{- end }}

{{- if $f.pool }}
  {{- range $key, $_ := pick $ext.endpointsServer "endpointSelector" "targetPorts" }}
    endpointsServer.{{ $key }} has no effect with an InferencePool. Remove it, or set inferenceExtension.endpointsServer.createInferencePool to false.
  {{- end }}
{{- else }}
  {{- if and (not .Values.router) (or $pool.modelServers.matchLabels $pool.targetPorts) }}
    inferencePool has no effect when no pool is created. Use inferenceExtension.endpointsServer.endpointSelector and .targetPorts.
  {{- end }}
  {{- if ne $ext.failureMode "FailOpen" }}
    inferenceExtension.failureMode has no effect when no pool is created. Remove it.
  {{- end }}
{{- end }}

{{- if not $f.sidecar }}
  {{- if and (not (hasKey $ext.sidecar "enabled")) (or (.Values.router).proxy (omit $ext.sidecar "name" "image" "imagePullPolicy" "resources" "securityContext" "envoy")) }}
    inferenceExtension.sidecar has no effect until inferenceExtension.sidecar.enabled is true. Set that if you have no Gateway.
  {{- end }}
{{- else }}
  {{- if and $ext.sidecar.failOpen (not (contains "proxy.failOpen" (toJson $ext.sidecar.configMap))) }}
    inferenceExtension.sidecar.failOpen has no effect: Envoy has nowhere to send a request that the picker has not routed. Remove it, and add a standby with inferenceExtension.replicas.
  {{- end }}
  {{- if hasKey $ext.sidecar "replicas" }}
    inferenceExtension.sidecar.replicas has no effect: each picker has one proxy. Use inferenceExtension.replicas.
  {{- end }}
{{- end }}

{{- if and $ext.sharedState.url (not $ext.sharedState.enabled) }}
  sharedState.url has no effect until inferenceExtension.sharedState.enabled is true.
{{- end }}
{{- if and $ext.autoscaling.enabled (ne (int $ext.replicas) 1) }}
  inferenceExtension.replicas has no effect under autoscaling. Use inferenceExtension.autoscaling.minReplicas.
{{- end }}

{{- $prometheus := $ext.monitoring.prometheus }}
{{- if not $f.monitored }}
  {{- range $key, $value := dict "relabelings" $prometheus.relabelings "metricRelabelings" $prometheus.metricRelabelings "auth.secretName" $prometheus.auth.secretName "extraLabels" (and (not ($prometheus.rules).enabled) $prometheus.extraLabels) }}
    {{- if $value }}
      inferenceExtension.monitoring.prometheus.{{ $key }} has no effect until inferenceExtension.monitoring.prometheus.enabled is true.
    {{- end }}
  {{- end }}
{{- else if and $f.gmp $prometheus.relabelings }}
  inferenceExtension.monitoring.prometheus.relabelings has no effect on a PodMonitoring. Use metricRelabelings.
{{- end }}
{{- if $ext.monitoring.secret }}
  inferenceExtension.monitoring.secret has no effect. Name the Secret in inferenceExtension.monitoring.prometheus.auth.secretName.
{{- end }}
{{- if .Values.gke }}
  gke.monitoringSecret names no Secret here. With provider gke, the chart makes its own token, in {{ $f.name }}-metrics-reader.
{{- end }}

{{- if ne $f.provider "istio" }}
  {{- range $path, $istio := dict "istio" .Values.istio "provider.istio" .Values.provider.istio }}
    {{- if or (($istio).destinationRule).host (($istio).destinationRule).trafficPolicy }}
      {{ $path }} has no effect until provider.name is istio.
    {{- end }}
  {{- end }}
  {{- if ne (.Values.clusterDomain | default "cluster.local") "cluster.local" }}
    clusterDomain has no effect: only Istio's DestinationRule names the domain. Remove it.
  {{- end }}
{{- end }}
{{- with .Values.experimentalHttpRoute }}
  {{- $timeout := and (not $f.gkeGateway) (ne (.requestTimeout | default "300s") "300s") }}
  {{- $gateway := or .inferenceGatewayNamespace (ne (.inferenceGatewayName | default "inference-gateway") "inference-gateway") }}
  {{- if and (not .enabled) (or .baseModel .headerMatches $timeout $gateway) }}
    experimentalHttpRoute has no effect until experimentalHttpRoute.enabled is true.
  {{- end }}
{{- end }}
{{- end }}
