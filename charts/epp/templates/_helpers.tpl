{{/* Upstream's name, so that a release of its chart can be upgraded to this one. */}}
{{- define "epp.name" -}}
{{ .Values.fullnameOverride | default (printf "%s-epp" (.Release.Name | lower | trunc 40)) }}
{{- end }}

{{- define "epp.labels" -}}
{{- $labels := dict
  "app.kubernetes.io/name" (include "epp.name" .)
  "app.kubernetes.io/instance" .Release.Name
  "app.kubernetes.io/version" .Chart.AppVersion
  "app.kubernetes.io/managed-by" .Release.Service }}
{{- merge $labels (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* The metadata of a namespaced object. Takes (list $ name), and optionally a map of further labels and annotations. */}}
{{- define "epp.metadata" -}}
{{- $root := first . }}
{{- $extra := index (append . dict) 2 -}}
metadata:
  name: {{ index . 1 | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- merge dict ($extra.labels | default dict) (include "epp.labels" $root | fromYaml) | toYaml | nindent 4 }}
  {{- with $extra.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* A value as a flag spells it. Helm reads numbers as floats, and would print 1e+06. */}}
{{- define "epp.text" -}}
{{- if kindIs "string" . }}{{ . }}
{{- else if kindIs "slice" . }}{{ join "," . }}
{{- else }}{{ toJson . }}
{{- end }}
{{- end }}

{{/* A switch that may be a boolean or any of Go's spellings of one: "true" or nothing. */}}
{{- define "epp.on" -}}
{{- if not (has (toString . | lower) (list "false" "f" "0")) }}true{{ end }}
{{- end }}

{{/* The picker's flags by name, as JSON: what the values imply, then inferenceExtension.flags. */}}
{{- define "epp.flags" -}}
{{- $ext := .Values.inferenceExtension }}
{{- $flags := dict "zap-encoder" "json" "grpc-port" $ext.extProcPort "grpc-health-port" ($ext.grpcHealthPort | default 9003) "admin-port" 9004 "metrics-port" $ext.metricsPort }}
{{- $_ := set $flags "drain-timeout" (printf "%ds" (int $ext.drainTimeoutSeconds)) }}
{{- $_ = set $flags "metrics-endpoint-auth" $ext.monitoring.prometheus.auth.enabled }}
{{- $_ = set $flags "ha-enable-leader-election" (and $ext.leaderElection.enabled (not $ext.sharedState.enabled)) }}
{{- if $ext.sharedState.enabled }}
  {{- $_ = set $flags "shared-state-url" ($ext.sharedState.url | default (printf "redis://%s-valkey:6379" (include "epp.name" .))) }}
  {{- range $file, $_ := include "epp.store.secrets" . | fromJson }}
    {{- $_ := set $flags (printf "shared-state-%s-file" $file) (print "/shared-state/" $file) }}
  {{- end }}
{{- end }}

{{- if dig "createInferencePool" true $ext.endpointsServer }}
  {{- $_ = set $flags "pool-name" .Release.Name }}
  {{- $_ = set $flags "pool-namespace" .Release.Namespace }}
  {{- $_ = set $flags "pool-group" (dir .Values.inferencePool.apiVersion) }}
{{- else }}
  {{- $_ = set $flags "endpoint-selector" $ext.endpointsServer.endpointSelector }}
  {{- $_ = set $flags "endpoint-target-ports" ($ext.endpointsServer.targetPorts | default 8000) }}
{{- end }}
{{- if hasKey (include "epp.configFiles" . | fromJson) $ext.pluginsConfigFile }}
  {{- $_ = set $flags "config-file" (print "/config/" $ext.pluginsConfigFile) }}
{{- end }}

{{- $scheme := $ext.modelServerMetricsScheme | default $ext.metricsDataSource.scheme }}
{{- $path := $ext.modelServerMetricsPath | default $ext.metricsDataSource.path }}
{{- if ne $scheme "http" }}{{ $_ = set $flags "model-server-metrics-scheme" $scheme }}{{ end }}
{{- if ne $path "/metrics" }}{{ $_ = set $flags "model-server-metrics-path" $path }}{{ end }}
{{- if not (and $ext.metricsDataSource.insecureSkipVerify (dig "modelServerMetricsHttpsInsecureSkipVerify" true $ext)) }}
  {{- $_ = set $flags "model-server-metrics-https-insecure-skip-verify" false }}
{{- end }}
{{- if dig "enabled" false ($ext.tracing | default dict) }}{{ $_ = set $flags "tracing" true }}{{ end }}
{{- if $ext.requestLog }}{{ $_ = set $flags "request-log" "-" }}{{ end }}
{{- if hasKey $ext "logVerbosity" }}{{ $_ = set $flags "v" $ext.logVerbosity }}{{ end }}
{{- if hasKey $ext "enablePprof" }}{{ $_ = set $flags "enable-pprof" $ext.enablePprof }}{{ end }}
{{- if .Values.router }}{{ $_ = set $flags "metric-names" "gie,llm-d" }}{{ end }}

{{- if hasKey $ext.flags "config-text" }}{{ $_ = unset $flags "config-file" }}{{ end }}
{{- range $name, $value := $ext.flags }}{{ $_ = set $flags $name $value }}{{ end }}
{{- if include "epp.on" (get $flags "ha-enable-leader-election") }}
  {{- $_ = set $flags "ha-leader-label" (get $flags "ha-leader-label" | default (print (include "epp.name" .) "-leader")) }}
  {{- if eq (lower .Values.provider.name) "gke" }}
    {{- /* GKE's load balancer needs time to take in the new leader. With a sidecar it is not in the path. */}}
    {{- if not (include "epp.hasSidecar" .) }}{{ $_ = set $flags "ha-leader-overlap" (dig "ha-leader-overlap" "20s" $flags) }}{{ end }}
  {{- end }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{/* The files under /config by name, as JSON. llm-d's chart has a policy for bodies of any format, under this name. */}}
{{- define "epp.configFiles" -}}
{{- $ext := .Values.inferenceExtension }}
{{- $files := deepCopy $ext.pluginsCustomConfig }}
{{- if eq $ext.pluginsConfigFile "payload-agnostic.yaml" }}
  {{- $_ := merge $files (dict $ext.pluginsConfigFile (.Files.Get "files/payload-agnostic.yaml")) }}
{{- end }}
{{- if and ($ext.latencyPredictor).enabled (eq $ext.pluginsConfigFile "default-plugins.yaml") }}
  {{- $_ := merge $files (dict $ext.pluginsConfigFile (.Files.Get "files/latency-predictor.yaml")) }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* inferenceExtension.env as a list, in JSON. Some of upstream's releases took a map. */}}
{{- define "epp.givenEnv" -}}
{{- $env := list }}
{{- range $key, $item := .Values.inferenceExtension.env }}
  {{- $env = append $env (ternary $item (dict "name" $key "value" (include "epp.text" $item)) (kindIs "map" $item)) }}
{{- end }}
{{- toJson $env }}
{{- end }}

{{/* "true" if the pod has a sidecar. */}}
{{- define "epp.hasSidecar" -}}
{{- with .Values.inferenceExtension }}{{ if dig "enabled" (not (empty .endpointsServer)) .sidecar }}true{{ end }}{{ end }}
{{- end }}

{{/* The pool's ports, as a JSON list. */}}
{{- define "epp.targetPorts" -}}
{{- $pool := .Values.inferencePool }}
{{- $ports := list }}
{{- range $pool.targetPorts }}{{ $ports = append $ports (int .number) }}{{ end }}
{{- if or (not $ports) (and (hasSuffix "v1alpha2" $pool.apiVersion) $pool.targetPortNumber) }}
  {{- $ports = list ($pool.targetPortNumber | default 8000 | int) }}
{{- end }}
{{- toJson $ports }}
{{- end }}

{{/* What the templates need to know, as JSON. It is read from the flags, so that the objects follow an overridden one. */}}
{{- define "epp.facts" -}}
{{- include "epp.prepare" . }}
{{- $ext := .Values.inferenceExtension }}
{{- $name := include "epp.name" . }}
{{- $flags := include "epp.flags" . | fromJson }}
{{- $sidecar := eq (include "epp.hasSidecar" .) "true" }}
{{- $envoy := and $sidecar (contains "envoy" $ext.sidecar.image) }}
{{- $pool := dig "createInferencePool" true $ext.endpointsServer }}
{{- $provider := lower .Values.provider.name }}
{{- $gmp := eq (($ext.monitoring.provider).name | default (ternary "gmp" "" (eq $provider "gke")) | lower) "gmp" }}
{{- $election := printf "epp-%s-%s" .Release.Namespace (get $flags "pool-name" | default $name) }}
{{- dict
  "name" $name
  "pool" $pool
  "poolGroup" (dir .Values.inferencePool.apiVersion)
  "alpha" (hasSuffix "v1alpha2" .Values.inferencePool.apiVersion)
  "targetPorts" (include "epp.targetPorts" . | fromJsonArray)
  "h2c" (eq .Values.inferencePool.modelServerProtocol "grpc")
  "selector" (include "epp.selector" . | fromJson)
  "leaderLabel" (get $flags "ha-leader-label")
  "lease" (print $election ".gateway-api-inference-extension.sigs.k8s.io")
  "llmdLease" (print $election ".llm-d.ai")
  "tls" (include "epp.on" (dig "secure-serving" true $flags))
  "metricsAuth" (include "epp.on" (get $flags "metrics-endpoint-auth"))
  "monitored" (not (empty (or $ext.monitoring.prometheus.enabled (and $gmp (or ($ext.monitoring.gke).enabled .Values.gke)))))
  "gmp" $gmp
  "grpcPort" (get $flags "grpc-port" | int)
  "healthPort" (get $flags "grpc-health-port" | int)
  "metricsPort" (get $flags "metrics-port" | int)
  "kvEventsPort" (get $flags "kv-events-listen-port" | int)
  "sidecar" $sidecar
  "envoy" $envoy
  "provider" $provider
  "gkeGateway" (and (eq $provider "gke") $pool (not $envoy))
  | toJson }}
{{- end }}

{{/* The name and key of each Secret that the store needs, by its file's name, as JSON. */}}
{{- define "epp.store.secrets" -}}
{{- $state := .Values.inferenceExtension.sharedState }}
{{- $secrets := dict }}
{{- with $state.passwordSecret.name | default (ternary (print (include "epp.name" .) "-valkey") "" (empty $state.url)) }}
  {{- $_ := set $secrets "password" (dict "name" . "key" ($state.passwordSecret.key | default "password")) }}
{{- end }}
{{- with $state.caSecret.name }}
  {{- $_ := set $secrets "ca" (dict "name" . "key" ($state.caSecret.key | default "ca.crt")) }}
{{- end }}
{{- toJson (ternary $secrets dict (not (empty $state.enabled))) }}
{{- end }}

{{/* Those files. The kubelet keeps them current, and the picker reads them for each connection. */}}
{{- define "epp.store.volume" -}}
name: shared-state
projected:
  sources:
    {{- range $file, $secret := include "epp.store.secrets" . | fromJson }}
    - secret:
        name: {{ quote $secret.name }}
        items: [{key: {{ quote $secret.key }}, path: {{ $file }}}]
    {{- end }}
{{- end }}

{{/* "true" if an image's name begins with a registry's host. */}}
{{- define "epp.hasRegistry" -}}
{{- if regexMatch `^(localhost|[^/]*[.:][^/]*)/` . }}true{{ end }}
{{- end }}

{{/* An image, under global.imageRegistry unless it names a registry itself. Takes (list $ image). */}}
{{- define "epp.fromRegistry" -}}
{{- if not (include "epp.hasRegistry" (last .)) }}{{ with ((first .).Values.global).imageRegistry }}{{ trimSuffix "/" . }}/{{ end }}{{ end }}
{{- last . }}
{{- end }}

{{- define "epp.image" -}}
{{- with .Values.inferenceExtension.image }}
{{- $name := list (.hub | default .registry) (.name | default .repository) | compact | join "/" }}
{{- $name = include "epp.fromRegistry" (list $ $name) }}
{{- /* A released chart is annotated with the registry that its image was pushed to. */}}
{{- if eq $name "epp" }}{{ with $.Chart.Annotations.imageRegistry }}{{ $name = print . "/epp" }}{{ end }}{{ end }}
{{- $name }}:{{ include "epp.text" (.tag | default $.Chart.AppVersion) }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{/* A binding, then its ClusterRole up to the rules. Takes (list $ name serviceAccount...). */}}
{{- define "epp.clusterRole" -}}
{{- $root := first . }}
{{- $metadata := dict "name" (index . 1) "labels" (include "epp.labels" $root | fromYaml) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $metadata.name }}}
subjects:
  {{- range slice . 2 | uniq }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ quote $root.Release.Namespace }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- toYaml $metadata | nindent 2 }}
{{- end }}
