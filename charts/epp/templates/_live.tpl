{{/* What an upgrade has to know of the release that is running, which may come from another chart. */}}

{{/* The Deployment's selector, as JSON. It cannot be changed, so an installed one is kept. */}}
{{- define "epp.selector" -}}
{{- $pool := dig "createInferencePool" true .Values.inferenceExtension.endpointsServer }}
{{- $key := ternary "inferencepool" "epp" $pool }}
{{- if .Values.router }}{{ $key = ternary "llm-d-router-gateway" "llm-d-router-standalone" $pool }}{{ end }}
{{- dig "spec" "selector" "matchLabels" (dict $key (include "epp.name" .)) .Values.live.deployment | toJson }}
{{- end }}

{{/* "true" if a picker is serving. */}}
{{- define "epp.serving" -}}
{{- if dig "status" "readyReplicas" 0 .Values.live.deployment }}true{{ end }}
{{- end }}

{{/* "true" if the Service may select the leader's label: not while pickers are serving and none of them has it. */}}
{{- define "epp.selectsLeader" -}}
{{- $label := (include "epp.facts" . | fromJson).leaderLabel }}
{{- $selects := not (empty $label) }}
{{- if and $label (include "epp.serving" .) (not (hasKey (dig "spec" "selector" dict .Values.live.service) $label)) }}
  {{- /* Listed once, so that the Service and the notes agree. */}}
  {{- $_ := merge .Values.live (dict "pods" (.Values.live.pods | default (lookup "v1" "Pod" .Release.Namespace "").items)) }}
  {{- $selects = false }}
  {{- range .Values.live.pods }}
    {{- if and (eq (dig "labels" $label "" .metadata) "true") (not .metadata.deletionTimestamp) }}{{ $selects = true }}{{ end }}
  {{- end }}
{{- end }}
{{- if $selects }}true{{ end }}
{{- end }}

{{/*
The account whose token Prometheus' Secret holds already, or else the chart's reader. Kubernetes deletes a token
Secret that is moved to another account, and upstream's charts give it the picker's own.
*/}}
{{- define "epp.tokenAccount" -}}
{{- $account := print (include "epp.name" .) "-metrics-reader" }}
{{- with .Values.inferenceExtension.monitoring.prometheus.auth.secretName }}
  {{- $account = lookup "v1" "Secret" $.Release.Namespace . | dig "metadata" "annotations" "kubernetes.io/service-account.name" $account }}
{{- end }}
{{- $account }}
{{- end }}

{{/* The API version of an objective or a rewrite: of the two groups, the one that the cluster has. Takes (list $ kind). */}}
{{- define "epp.ruleApiVersion" -}}
{{- $root := first . }}
{{- $versions := list "inference.networking.x-k8s.io/v1alpha2" "llm-d.ai/v1alpha2" }}
{{- if $root.Values.router }}{{ $versions = reverse $versions }}{{ end }}
{{- $served := list }}
{{- range $version := $versions }}
  {{- if $root.Capabilities.APIVersions.Has (print $version "/" (last $)) }}{{ $served = append $served $version }}{{ end }}
{{- end }}
{{- first ($served | default $versions) }}
{{- end }}
