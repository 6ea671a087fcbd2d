{{/* Renders nothing. Refuses values that the schema cannot judge, or could not explain, and upgrades that would cut traffic. */}}
{{- with print (include "epp.checkValues" .) (include "epp.checkUpgrade" .) | trim }}
  {{- fail (include "epp.inOperatorsNames" (list $ (regexReplaceAll `\n\s+` . "\n"))) }}
{{- end }}

{{- /* A line for each complaint. */}}
{{- define "epp.checkValues" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- $pool := .Values.inferencePool }}
{{- $given := $ext.flags }}
{{- $custom := pick (include "epp.flags" . | fromJson) "config-file" "config-text" }}

{{- if regexMatch "gateway-api-inference-extension/epp:|llm-d-(inference-scheduler|router-endpoint-picker)(-dev)?:" (include "epp.image" .) }}
  {{ printf "inferenceExtension.image: %s is the Go picker, which does not take this chart's flags. Set its registry, repository and tag to this project's image." (include "epp.image" .) }}
{{- end }}
{{- if and $ext.image.hub $ext.image.registry }}
  inferenceExtension.image has both hub and registry. Remove hub and name, which are from an older chart.
{{- end }}

{{- if and $f.pool (not $pool.modelServers.matchLabels) }}
  inferencePool.modelServers.matchLabels is required, as in --set inferencePool.modelServers.matchLabels.app=vllm
{{- end }}
{{- if and $f.alpha (gt (len $pool.targetPorts) 1) }}
  inferencePool.targetPorts: a v1alpha2 pool has one port. Use inferencePool.apiVersion inference.networking.k8s.io/v1 for several.
{{- end }}
{{- if not $f.pool }}
  {{- if not $ext.endpointsServer.endpointSelector }}
    inferenceExtension.endpointsServer.endpointSelector is required when there is no InferencePool, as in app=vllm
  {{- end }}
  {{- if or .Values.inferenceObjectives .Values.inferenceModels .Values.inferenceModelRewrites .Values.experimentalHttpRoute.enabled }}
    inferenceObjectives, inferenceModels, inferenceModelRewrites and experimentalHttpRoute refer to an InferencePool. Remove them, or set inferenceExtension.endpointsServer.createInferencePool to true.
  {{- end }}
{{- end }}

{{- if not $custom }}
  {{- if ne $ext.pluginsConfigFile "default-plugins.yaml" }}
    {{ printf "inferenceExtension.pluginsConfigFile: %s is not a key of inferenceExtension.pluginsCustomConfig. Add its text there, or unset it for the built-in policy." $ext.pluginsConfigFile }}
  {{- end }}
  {{- $parser := $ext.parser | default $pool.parser | default "openai-parser" }}
  {{- $grpcParsers := ternary (list "vllmgrpc-parser" "vertexai-parser" "passthrough-parser") list $f.h2c }}
  {{- if not (has $parser (append $grpcParsers "openai-parser")) }}
    {{ printf "inferencePool.parser: the built-in policy chooses a parser by the request's path. Unset it, or name %s in inferenceExtension.pluginsCustomConfig." $parser }}
  {{- end }}
{{- end }}

{{- $state := $ext.sharedState }}
{{- if hasKey $given "shared-state-url" }}
  inferenceExtension.flags.shared-state-url: set inferenceExtension.sharedState.enabled and .url instead, so that the Service selects every replica.
{{- end }}
{{- if $state.enabled }}
  {{- /* The URL is never quoted, since it may hold a password. */}}
  {{- if and $state.url (not (regexMatch `^rediss?://([^:/@?#\s]+@)?([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[0-9]*)?$` $state.url)) }}
    inferenceExtension.sharedState.url must be redis://[USER@]HOST[:PORT][/DB], or rediss:// for TLS. Put a password in a Secret, and name that in sharedState.passwordSecret.
  {{- end }}
  {{- if and (contains "@" ($state.url | default "")) (not $state.passwordSecret.name) }}
    inferenceExtension.sharedState.url names a user, so sharedState.passwordSecret.name is required.
  {{- end }}
  {{- if and $state.caSecret.name (not (hasPrefix "rediss://" ($state.url | default ""))) }}
    inferenceExtension.sharedState.caSecret needs a sharedState.url that starts with rediss://.
  {{- end }}
  {{- if not (or $state.url $state.valkey) }}
    inferenceExtension.sharedState needs a url, or the chart's defaults for sharedState.valkey. Upgrade with --reset-then-reuse-values, not --reuse-values.
  {{- end }}
  {{- if $f.leaderLabel }}
    inferenceExtension.flags: with sharedState every replica is active. Remove ha-enable-leader-election and ha-leader-label.
  {{- end }}
{{- end }}
{{- if $ext.autoscaling.enabled }}
  {{- if not $state.enabled }}
    inferenceExtension.autoscaling needs inferenceExtension.sharedState.enabled. Without it, more replicas only stand by.
  {{- end }}
  {{- if gt (int $ext.autoscaling.minReplicas) (int $ext.autoscaling.maxReplicas) }}
    inferenceExtension.autoscaling.minReplicas is above maxReplicas.
  {{- end }}
{{- end }}

{{- range $old := list "grpcPort" "grpcHealthPort" "metricsPort" "secureServing" "poolName" "poolNamespace" "configFile" "configText" }}
  {{- if hasKey $given $old }}
    {{ printf "inferenceExtension.flags.%s: write %s, so that the chart's other objects follow it." $old (kebabcase $old) }}
  {{- end }}
{{- end }}
{{- if ne (get $given "pool-namespace" | default .Release.Namespace | toString) .Release.Namespace }}
  inferenceExtension.flags.pool-namespace: the picker may read only its own namespace. Install the chart in the pool's.
{{- end }}
{{- if and (hasKey $given "metrics-cert-dir") $f.monitored }}
  inferenceExtension.flags.metrics-cert-dir: the chart's monitors scrape over HTTP. Turn them off, and write one with your tlsConfig.
{{- end }}
{{- if not (int $ext.drainTimeoutSeconds) }}
  inferenceExtension.flags.drain-timeout must be a duration above zero, such as 120s or 5m.
{{- end }}
{{- if or (not $ext.sidecar.envoy.responseBodies) $ext.sidecar.envoy.stripControlHeaders }}
  {{- if or (not $f.envoy) (hasKey (dig "configMap" "data" dict $ext.sidecar) "envoy.yaml") }}
    inferenceExtension.sidecar.envoy applies to the chart's own Envoy configuration. Set inferenceExtension.sidecar.enabled to true and give no envoy.yaml, or make the change in your own proxy.
  {{- end }}
{{- end }}
{{- if $f.sidecar }}
  {{- if eq ($ext.sidecar.mode | default "" | lower) "service" }}
    inferenceExtension.sidecar.mode: this chart runs its proxy only in the picker's pod. Set it to sidecar and call the Service {{ $f.name }}, or keep llm-d's chart and change its image.
  {{- end }}
  {{- if eq ($ext.sidecar.proxyType | default "" | lower) "agentgateway" }}
    inferenceExtension.sidecar.proxyType: this chart configures only Envoy. Set it to envoy, or keep llm-d's chart and change its image.
  {{- end }}
{{- end }}
{{- if and (eq $f.provider "gke") ((.Values.provider.gke).preferredBackends).enabled }}
  provider.gke.preferredBackends: this chart's standbys take over by election. Turn it off and set inferenceExtension.replicas to 2, or keep llm-d's chart and change its image.
{{- end }}

{{- /* The API server would refuse these, after Helm has changed the other objects. */}}
{{- if and (eq ($ext.service.type | default "ClusterIP") "ClusterIP") (omit $ext.service "type" "annotations" "labels") }}
  inferenceExtension.service: {{ omit $ext.service "type" "annotations" "labels" | keys | sortAlpha | join ", " }} needs type LoadBalancer.
{{- end }}
{{- range $path, $resources := dict "resources" $ext.resources "sidecar.resources" (and $f.sidecar $ext.sidecar.resources | default dict) }}
  {{- range $name, $limit := ($resources).limits }}
    {{- $request := get ($resources.requests | default dict) $name }}
    {{- if and $request $limit (gt (include "epp.quantity" $request | float64) (include "epp.quantity" $limit | float64)) }}
      inferenceExtension.{{ $path }}: the request for {{ $name }}, {{ $request }}, is above the limit of {{ $limit }}. Set both.
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "epp.checkUpgrade" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- /* Upstream's standalone charts run their proxy by default, so values written for them do not ask for it. */}}
{{- if and (not $f.sidecar) (not (hasKey $ext.sidecar "enabled")) }}
  {{- $ours := dig "spec" "template" "metadata" "annotations" "checksum/sidecar" "" .Values.live.deployment }}
  {{- range dig "spec" "template" "spec" "containers" list .Values.live.deployment }}
    {{- if and (not $ours) (regexMatch "envoy|agentgateway" (print .name .image)) }}
      The installed release has a proxy, {{ .name }}, that these values would remove. Set inferenceExtension.sidecar.enabled to true to keep one, or to false.
    {{- end }}
  {{- end }}
{{- end }}
{{- if dig "spec" "selector" "statefulset.kubernetes.io/pod-name" "" .Values.live.service }}
  The installed release uses provider.gke.preferredBackends, and Helm would delete its StatefulSet before a new picker is ready. Install this chart as a new release, and move the route to it.
{{- else if and .Values.live.deployment (lookup "v1" "Service" .Release.Namespace (print (trimSuffix "-epp" $f.name) "-proxy") | dig "spec" "selector" "llm-d-router-proxy" "") }}
  The installed release runs its proxy as a Service of its own, which Helm would delete. Install this chart as a new release, and move the clients to it.
{{- end }}
{{- if and $f.monitored $f.metricsAuth (not (has (include "epp.tokenAccount" .) (list $f.name (print $f.name "-metrics-reader")))) }}
  inferenceExtension.monitoring.prometheus.auth.secretName: that Secret holds the token of the account {{ include "epp.tokenAccount" . }}. Choose another name, or unset it.
{{- end }}
{{- end }}
