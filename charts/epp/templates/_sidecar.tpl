{{/* The sidecar's files by name, as JSON. */}}
{{- define "epp.sidecar.files" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $files := dict }}
{{- if $f.sidecar }}{{ $files = dig "configMap" "data" dict .Values.inferenceExtension.sidecar | deepCopy }}{{ end }}
{{- if and .Values.router (hasKey $files "envoy.yaml") }}{{ $_ := set $files "envoy.yaml" (tpl (get $files "envoy.yaml") .) }}{{ end }}
{{- if and $f.envoy (not (hasKey $files "envoy.yaml")) }}
  {{- $_ := set $files "envoy.yaml" (print (include "epp.envoy" .) "\n") }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* Upstream's fixed name allows one release to a namespace, so it is used only where the values mount it. */}}
{{- define "epp.sidecar.configMap" -}}
{{- $sidecar := .Values.inferenceExtension.sidecar }}
{{- $name := print (include "epp.name" .) "-sidecar" }}
{{- range $sidecar.volumes }}{{ if eq (dig "configMap" "name" "" .) "envoy" }}{{ $name = "envoy" }}{{ end }}{{ end }}
{{- dig "configMap" "name" "" $sidecar | default $name }}
{{- end }}

{{- define "epp.sidecar.volumes" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $volumes := list }}
{{- if $f.sidecar }}
  {{- $volumes = tpl (.Values.inferenceExtension.sidecar.volumes | default list | toYaml) . | fromYamlArray }}
{{- end }}
{{- $missing := $f.envoy }}
{{- range $volumes }}{{ if eq .name "config" }}{{ $missing = false }}{{ end }}{{ end }}
{{- if $missing }}
  {{- $volumes = append $volumes (dict "name" "config" "configMap" (dict "name" (include "epp.sidecar.configMap" .))) }}
{{- end }}
{{- toJson $volumes }}
{{- end }}

{{/*
A restartable init container: the kubelet starts it before the picker and stops it only after the
picker has exited, so it outlives every draining stream.
*/}}
{{- define "epp.sidecar.container" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $container := omit .Values.inferenceExtension.sidecar "enabled" "envoy" "configMap" "volumes" "proxyType" "mode" "replicas" "failOpen" "agentgateway" | deepCopy }}
{{- $_ := set $container "image" (include "epp.fromRegistry" (list . $container.image)) }}
{{- $_ = set $container "restartPolicy" "Always" }}
{{- if and $container.command (kindIs "string" $container.command) }}
  {{- $_ = set $container "command" (list $container.command) }}
{{- end }}
{{- with $container.args }}{{ $_ = set $container "args" (toStrings .) }}{{ end }}
{{- if $f.envoy }}
  {{- $defaults := include "epp.sidecar.envoyDefaults" .Values.inferenceExtension.sidecar.envoy | fromYaml }}
  {{- /* A configuration of the operator's own need not answer on the readiness port. */}}
  {{- if hasKey (dig "configMap" "data" dict .Values.inferenceExtension.sidecar) "envoy.yaml" }}
    {{- $defaults = omit $defaults "startupProbe" "livenessProbe" }}
  {{- end }}
  {{- range $key, $value := $defaults }}
    {{- if not (get $container $key) }}{{ $_ = set $container $key $value }}{{ end }}
  {{- end }}
{{- end }}
{{- range $key, $value := $container }}{{ if not $value }}{{ $_ = unset $container $key }}{{ end }}{{ end }}
{{- toYaml $container }}
{{- end }}

{{- define "epp.sidecar.envoyDefaults" -}}
command: [envoy]
args: [--config-path, /etc/envoy/envoy.yaml, --concurrency, "2", --disable-hot-restart, --log-level, warn]
ports:
  - {name: http, containerPort: {{ .port }}}
  - {name: envoy-stats, containerPort: {{ .readinessPort }}}
startupProbe:
  httpGet: {path: /ready, port: {{ .readinessPort }}}
  periodSeconds: 1
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /ready, port: {{ .readinessPort }}}
  periodSeconds: 10
  timeoutSeconds: 5
# A leader whose Envoy is not ready hands over to a standby.
readinessProbe:
  httpGet: {path: /ready, port: {{ .readinessPort }}}
  periodSeconds: 2
  timeoutSeconds: 2
volumeMounts:
  - {name: config, mountPath: /etc/envoy, readOnly: true}
{{- end }}
