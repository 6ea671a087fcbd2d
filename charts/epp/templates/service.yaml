{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- $http := $f.envoy }}
{{- $events := $f.kvEventsPort }}
{{- range $ext.extraServicePorts }}
  {{- if eq (int .port) (int $events) }}{{ $events = 0 }}{{ end }}
  {{- if or (eq (toString .name) "http") (eq (int .port) (int $ext.sidecar.envoy.port)) }}{{ $http = false }}{{ end }}
{{- end }}
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . $f.name (pick $ext.service "annotations" "labels")) }}
spec:
  {{- with omit $ext.service "annotations" "labels" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  selector:
    {{- toYaml $f.selector | nindent 4 }}
  {{- if include "epp.selectsLeader" . }}
    {{ quote $f.leaderLabel }}: "true"
  # The label alone decides. Otherwise a leader would leave the Service the moment its pod is deleted,
  # before it knows, and before a standby could take its place.
  publishNotReadyAddresses: true
  {{- end }}
  ports:
    - name: grpc-ext-proc
      port: {{ $ext.extProcPort }}
      targetPort: {{ $f.grpcPort }}
      {{- if .Values.router }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
    - name: http-metrics
      port: {{ $ext.metricsPort }}
      targetPort: {{ $f.metricsPort }}
    {{- if $http }}
    - name: http
      port: {{ $ext.sidecar.envoy.port }}
    {{- end }}
    {{- with $events }}
    - name: tcp-kv-events
      port: {{ . }}
    {{- end }}
    {{- with $ext.extraServicePorts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
