{{/*
Rewrites .Values in place, once, so that the other templates see one spelling: GIE's, with no blank section.
It also reads what is installed into .Values.live, which stays empty under `helm template`.
*/}}
{{- define "epp.prepare" -}}
{{- if not (hasKey .Values "live") }}
  {{- include "epp.fillBlanks" . }}
  {{- include "epp.readRouter" . }}
  {{- include "epp.fillBlanks" . }}
  {{- include "epp.readFlags" . }}
  {{- $name := include "epp.name" . }}
  {{- $_ := set .Values "live" (dict
    "deployment" (lookup "apps/v1" "Deployment" .Release.Namespace $name)
    "service" (lookup "v1" "Service" .Release.Namespace $name)) }}
{{- end }}
{{- end }}

{{/* A key with nothing after it is null, and takes its default away. This makes it mean empty. */}}
{{- define "epp.fillBlanks" -}}
{{- $ext := .Values.inferenceExtension }}
{{- range $section := list $ext $ext.sidecar }}
  {{- range $key, $value := $section }}{{ if kindIs "invalid" $value }}{{ $_ := unset $section $key }}{{ end }}{{ end }}
{{- end }}
{{- range list "pluginsCustomConfig" "endpointsServer" "podLabels" "podAnnotations" "autoscaling" "service" "serviceAccount" }}
  {{- $_ := merge $ext (dict . dict) }}
{{- end }}
{{- $_ := merge $ext (dict "volumes" list "sharedState" (dict "passwordSecret" dict "caSecret" dict)) }}
{{- $_ = merge $ext.monitoring.prometheus (dict "extraLabels" dict) }}
{{- $_ = merge .Values.inferencePool (dict "modelServers" dict "targetPorts" list) }}
{{- end }}

{{/* Lays one map over another, as Helm does with values files: null removes a key. Takes (list under over). */}}
{{- define "epp.overlay" -}}
{{- $under := first . }}
{{- range $key, $value := last . }}
  {{- if kindIs "invalid" $value }}{{ $_ := unset $under $key }}
  {{- else if and (kindIs "map" $value) (kindIs "map" (get $under $key)) }}{{ include "epp.overlay" (list (get $under $key) $value) }}
  {{- else }}{{ $_ := set $under $key $value }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Moves llm-d's values to GIE's names. Where both are given, llm-d's win. */}}
{{- define "epp.readRouter" -}}
{{- $ext := .Values.inferenceExtension }}
{{- $pool := .Values.inferencePool }}
{{- with .Values.router }}
  {{- $router := deepCopy . }}
  {{- include "epp.overlay" (list $ext ($router.epp | default dict)) }}
  {{- include "epp.overlay" (list $ext (pick $router "metricsPort" "extraServicePorts" "monitoring" "tracing" "latencyPredictor")) }}
  {{- include "epp.overlay" (list $ext (pick ($router.inferencePool | default dict) "failureMode")) }}
  {{- include "epp.overlay" (list $.Values (pick $router "inferenceObjectives" "clusterDomain")) }}

  {{- $servers := $router.modelServers | default dict }}
  {{- include "epp.overlay" (list $pool.modelServers (pick $servers "matchLabels")) }}
  {{- include "epp.overlay" (list $pool (pick $servers "targetPorts" "targetPortNumber")) }}
  {{- with $servers.type }}{{ $_ := set $pool "modelServerType" . }}{{ end }}
  {{- with $servers.protocol }}{{ $_ := set $pool "modelServerProtocol" . }}{{ end }}
  {{- if not (dig "create" true ($router.inferencePool | default dict)) }}
    {{- $labels := list }}
    {{- range $key, $value := $pool.modelServers.matchLabels }}
      {{- $labels = append $labels (print $key "=" (include "epp.text" $value)) }}
    {{- end }}
    {{- $ports := include "epp.targetPorts" $ | fromJsonArray }}
    {{- $_ := set $ext "endpointsServer" (dict "createInferencePool" false "endpointSelector" (join "," $labels) "targetPorts" $ports) }}
  {{- end }}

  {{- $proxy := $router.proxy | default dict }}
  {{- include "epp.overlay" (list $ext.sidecar (($proxy.presets).envoy | default dict)) }}
  {{- include "epp.overlay" (list $ext.sidecar (omit $proxy "presets")) }}
{{- end }}

{{- with .Values.httpRoute }}
  {{- include "epp.overlay" (list $.Values.experimentalHttpRoute (omit . "create")) }}
  {{- if hasKey . "create" }}{{ $_ := set $.Values.experimentalHttpRoute "enabled" .create }}{{ end }}
{{- end }}
{{- end }}

{{/* Makes `flags` a map, since some of upstream's releases took a list, and takes the drain timeout from it. */}}
{{- define "epp.readFlags" -}}
{{- $ext := .Values.inferenceExtension }}
{{- $flags := dict }}
{{- range $key, $item := $ext.flags }}
  {{- if kindIs "map" $item }}{{ $_ := set $flags $item.name $item.value }}
  {{- else if not (kindIs "invalid" $item) }}{{ $_ := set $flags $key $item }}
  {{- end }}
{{- end }}
{{- if hasKey $flags "drain-timeout" }}
  {{- $_ := set $ext "drainTimeoutSeconds" (include "epp.seconds" (get $flags "drain-timeout") | int) }}
{{- end }}
{{- $_ := set $ext "flags" (omit $flags "drain-timeout") }}
{{- end }}

{{/* A duration such as 1m30s in whole seconds, rounded up. 0 if it is not one. */}}
{{- define "epp.seconds" -}}
{{- $part := `[0-9]+(\.[0-9]+)?(ms|h|m|s)` }}
{{- $seconds := 0.0 }}
{{- if regexMatch (printf "^(%s)+$" $part) (toString .) }}
  {{- range regexFindAll $part . -1 }}
    {{- $unit := get (dict "h" 3600 "m" 60 "s" 1 "ms" 0.001) (regexFind "[a-z]+" .) }}
    {{- $seconds = addf $seconds (mulf (regexFind "[0-9.]+" .) $unit) }}
  {{- end }}
{{- end }}
{{- ceil $seconds | int }}
{{- end }}

{{/* A Kubernetes quantity such as 8Gi or 500m, as a plain number. */}}
{{- define "epp.quantity" -}}
{{- $units := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := regexFind "[A-Za-z]+$" (toString .) }}
{{- mulf (toString . | trimSuffix $unit) (get $units $unit | default 1) }}
{{- end }}

{{/* A message with the values named as the operator writes them. Takes (list $ text). */}}
{{- define "epp.inOperatorsNames" -}}
{{- $text := last . }}
{{- if (first .).Values.router }}
  {{- range list
    (list "inferenceExtension.endpointsServer.createInferencePool" "router.inferencePool.create")
    (list "inferenceExtension.endpointsServer.endpointSelector" "router.modelServers.matchLabels")
    (list "inferenceExtension.failureMode" "router.inferencePool.failureMode")
    (list "inferenceExtension.latencyPredictor" "router.latencyPredictor")
    (list "inferenceExtension.monitoring" "router.monitoring")
    (list "inferenceExtension.sidecar" "router.proxy")
    (list "inferenceExtension." "router.epp.")
    (list "inferencePool.modelServers" "router.modelServers")
    (list "inferencePool.modelServerProtocol" "router.modelServers.protocol")
    (list "inferencePool.modelServerType" "router.modelServers.type")
    (list "inferencePool.parser" "router.epp.parser")
    (list "experimentalHttpRoute.enabled" "httpRoute.create")
    (list "experimentalHttpRoute" "httpRoute") }}
    {{- $text = replace (first .) (last .) $text }}
  {{- end }}
{{- end }}
{{- $text }}
{{- end }}

{{/* An envoy.yaml written for llm-d's chart is a template that may call these. */}}
{{- define "llm-d-router.proxy.extProcHost" }}127.0.0.1{{ end }}
{{- define "llm-d-router.proxy.extProcClusterType" }}STATIC{{ end }}
{{- define "llm-d-router.proxy.failOpen" }}{{ dig "failOpen" true .Values.inferenceExtension.sidecar }}{{ end }}
{{- define "llm-d-router.proxy.envoyExtProcTLSOptions" -}}
{{- if (include "epp.facts" . | fromJson).tls }}tls_options: {alpn_protocols: [h2]}{{ end }}
{{- end }}
{{- define "llm-d-router.proxy.envoyExtProcTransportSocket" -}}
{{- if (include "epp.facts" . | fromJson).tls }}
  {{- $context := dict "@type" "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext" -}}
  transport_socket: {{ dict "name" "envoy.transport_sockets.tls" "typed_config" $context | toJson }}
{{- end }}
{{- end }}
