{{- $f := include "epp.facts" . | fromJson }}
{{- $pool := dict "group" $f.poolGroup "kind" "InferencePool" "name" .Release.Name }}
{{- if eq $f.provider "istio" }}
{{- $rule := merge dict ((.Values.istio).destinationRule | default dict) ((.Values.provider.istio).destinationRule | default dict) }}
{{- /* The certificate is self-signed unless the operator brings one, with TLS settings to match. */}}
{{- $tls := ternary (dict "mode" "SIMPLE" "insecureSkipVerify" true) (dict "mode" "DISABLE") (not (empty $f.tls)) }}
{{- $policy := $rule.trafficPolicy | default dict }}
apiVersion: networking.istio.io/v1
kind: DestinationRule
{{ include "epp.metadata" (list . $f.name) }}
spec:
  host: {{ $rule.host | default (printf "%s.%s.svc.%s" $f.name .Release.Namespace (.Values.clusterDomain | default "cluster.local")) | quote }}
  trafficPolicy:
    {{- merge (dict "tls" ($policy.tls | default $tls)) $policy | toYaml | nindent 4 }}
{{- end }}

{{- if $f.gkeGateway }}
---
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
{{ include "epp.metadata" (list . .Release.Name) }}
spec:
  targetRef:
    {{- toYaml $pool | nindent 4 }}
  default:
    checkIntervalSec: 2
    timeoutSec: 2
    config:
      {{- if $f.h2c }}
      type: GRPC
      grpcHealthCheck: {portSpecification: USE_FIXED_PORT, port: {{ first $f.targetPorts }}}
      {{- else }}
      type: HTTP
      httpHealthCheck: {portSpecification: USE_FIXED_PORT, port: {{ first $f.targetPorts }}, requestPath: /health}
      {{- end }}
---
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
{{ include "epp.metadata" (list . (print .Release.Name "-epp")) }}
spec:
  targetRef: {group: "", kind: Service, name: {{ $f.name }}}
  default:
    checkIntervalSec: 1
    timeoutSec: 1
    healthyThreshold: 1
    unhealthyThreshold: 3
    config:
      type: GRPC
      grpcHealthCheck:
        portSpecification: USE_FIXED_PORT
        port: {{ $f.healthPort }}
        {{- if include "epp.selectsLeader" . }}
        # A leaving leader is unready, and is still the Service's only endpoint until the label has moved.
        grpcServiceName: liveness
        {{- end }}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
{{ include "epp.metadata" (list . .Release.Name) }}
spec:
  targetRef:
    {{- toYaml $pool | nindent 4 }}
  default:
    {{- /* A route's timeout of zero means none. The most that GKE takes stands for that. */}}
    timeoutSec: {{ .Values.experimentalHttpRoute.requestTimeout | default "300s" | include "epp.seconds" | int | default 2147483647 }}
    logging: {enabled: true}
{{- end }}

{{- with .Values.experimentalHttpRoute }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "epp.metadata" (list $ $.Release.Name) }}
spec:
  parentRefs:
    - name: {{ .inferenceGatewayName | default (print $.Release.Name "-inference-gateway") | quote }}
      {{- with .inferenceGatewayNamespace }}
      namespace: {{ quote . }}
      {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /}
          {{- $headers := deepCopy (.headerMatches | default dict) }}
          {{- with .baseModel }}{{ $_ := set $headers "X-Gateway-Base-Model-Name" . }}{{ end }}
          {{- with $headers }}
          headers:
            {{- range $name, $value := . }}
            - {type: Exact, name: {{ quote $name }}, value: {{ include "epp.text" $value | toJson }}}
            {{- end }}
          {{- end }}
      backendRefs:
        - {{ toJson $pool }}
      {{- /* GKE takes the timeout from the backend policy. */}}
      {{- if ne $f.provider "gke" }}
      timeouts:
        request: {{ quote .requestTimeout }}
      {{- end }}
{{- end }}
{{- end }}
