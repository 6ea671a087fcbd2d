{{- $f := include "epp.facts" . | fromJson }}
{{- $envoy := .Values.inferenceExtension.sidecar.envoy }}
{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "epp.metadata" (list . $f.name) }}
spec:
  {{- if hasKey .Values.podDisruptionBudget "minAvailable" }}
  minAvailable: {{ .Values.podDisruptionBudget.minAvailable }}
  {{- else }}
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- toYaml $f.selector | nindent 6 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "epp.metadata" (list . $f.name) }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $f.selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- toYaml .Values.networkPolicy.trafficFrom | nindent 8 }}
      ports:
        - port: {{ ternary $envoy.port $f.grpcPort $f.envoy }}
        {{- range .Values.inferenceExtension.extraServicePorts }}
        - {port: {{ .targetPort | default .port }}, protocol: {{ .protocol | default "TCP" }}}
        {{- end }}
    - from:
        {{- toYaml .Values.networkPolicy.metricsFrom | nindent 8 }}
      ports:
        - port: {{ $f.metricsPort }}
        {{- if $f.envoy }}
        - port: {{ $envoy.readinessPort }}
        {{- end }}
    {{- with $f.kvEventsPort }}
    # Whoever can publish KV events can change routing, so only the model servers may.
    - from:
        {{- if $f.pool }}
        - podSelector:
            matchLabels:
              {{- range $key, $value := $.Values.inferencePool.modelServers.matchLabels }}
              {{ quote $key }}: {{ include "epp.text" $value | quote }}
              {{- end }}
        {{- else }}
        - podSelector: {}
        {{- end }}
      ports:
        - port: {{ . }}
    {{- end }}
    {{- if $f.gkeGateway }}
    # Google's health checks come from outside the cluster.
    - from:
        - ipBlock: {cidr: 35.191.0.0/16}
        - ipBlock: {cidr: 130.211.0.0/22}
        - ipBlock: {cidr: "2600:2d00:1:b029::/64"}
      ports:
        - port: {{ $f.healthPort }}
    {{- end }}
{{- end }}
