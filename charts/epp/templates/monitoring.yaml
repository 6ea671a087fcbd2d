{{- $f := include "epp.facts" . | fromJson }}
{{- $monitoring := .Values.inferenceExtension.monitoring }}
{{- $prometheus := $monitoring.prometheus }}
{{- $reader := print $f.name "-metrics-reader" }}
{{- $secret := $prometheus.auth.secretName | default $reader }}
{{- $account := $reader }}
{{- if and $f.monitored $f.metricsAuth }}{{ $account = include "epp.tokenAccount" . }}{{ end }}
{{- $extra := dict "labels" $prometheus.extraLabels }}
{{- if $f.metricsAuth }}
# An account that can only read metrics, so that no scraper holds the picker's own token.
apiVersion: v1
kind: ServiceAccount
{{ include "epp.metadata" (list . $reader) }}
---
{{ include "epp.clusterRole" (list . (printf "%s:%s:metrics" .Release.Namespace $f.name) $reader $account) }}
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
{{- end }}
{{- if and $f.monitored $f.metricsAuth }}
---
apiVersion: v1
kind: Secret
{{ include "epp.metadata" (list . $secret (dict "annotations" (dict "kubernetes.io/service-account.name" $account))) }}
type: kubernetes.io/service-account-token
{{- end }}

{{- if and $f.monitored (not $f.gmp) }}
---
# The main Service leads to the leader alone. This one lists the standbys too.
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . (print $f.name "-metrics") (dict "labels" (dict "app.kubernetes.io/component" "metrics"))) }}
spec:
  clusterIP: None
  selector:
    {{- toYaml $f.selector | nindent 4 }}
  ports:
    - name: http-metrics
      port: {{ $f.metricsPort }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "epp.metadata" (list . (print $f.name "-monitor") $extra) }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $f.name }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: http-metrics
      path: /metrics
      interval: {{ $monitoring.interval }}
      {{- if $f.metricsAuth }}
      authorization:
        credentials: {name: {{ quote $secret }}, key: token}
      {{- end }}
      {{- range $key := list "relabelings" "metricRelabelings" }}
      {{- with get $prometheus $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}

{{- if ($prometheus.rules).enabled }}
---
apiVersion: {{ ternary "monitoring.googleapis.com/v1" "monitoring.coreos.com/v1" $f.gmp }}
kind: {{ ternary "Rules" "PrometheusRule" $f.gmp }}
{{ include "epp.metadata" (list . $f.name $extra) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}

{{- if and $f.monitored $f.gmp }}
---
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
{{ include "epp.metadata" (list . .Release.Name $extra) }}
spec:
  selector:
    matchLabels:
      {{- toYaml $f.selector | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
      interval: {{ $monitoring.interval }}
      {{- with $prometheus.metricRelabelings }}
      metricRelabeling: {{ toJson . }}
      {{- end }}
{{- if $f.metricsAuth }}
      authorization:
        type: Bearer
        credentials:
          secret: {name: {{ quote $secret }}, key: token}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "epp.metadata" (list . $reader) }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ quote $secret }}]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "epp.metadata" (list . $reader) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $reader }}}
subjects:
  - kind: ServiceAccount
    name: collector
    namespace: {{ ternary "gke-gmp-system" "gmp-system" (not (empty (or (.Values.provider.gke).autopilot (($monitoring.provider).gmp).autopilot))) }}
{{- end }}
{{- end }}
