{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- $poolRef := dict "group" $f.poolGroup "kind" "InferencePool" "name" .Release.Name }}
{{- $labels := dict }}
{{- range $key, $value := .Values.inferencePool.modelServers.matchLabels }}
  {{- $_ := set $labels $key (include "epp.text" $value) }}
{{- end }}
{{- if $f.pool }}
apiVersion: {{ .Values.inferencePool.apiVersion }}
kind: InferencePool
{{ include "epp.metadata" (list . .Release.Name) }}
spec:
  {{- if $f.alpha }}
  selector:
    {{- toYaml $labels | nindent 4 }}
  targetPortNumber: {{ first $f.targetPorts }}
  extensionRef:
    name: {{ $f.name }}
    portNumber: {{ $ext.extProcPort }}
    failureMode: {{ $ext.failureMode }}
  {{- else }}
  selector:
    matchLabels:
      {{- toYaml $labels | nindent 6 }}
  targetPorts:
    {{- range $f.targetPorts }}
    - number: {{ . }}
    {{- end }}
  {{- if $f.h2c }}
  appProtocol: kubernetes.io/h2c
  {{- end }}
  endpointPickerRef:
    name: {{ $f.name }}
    port:
      number: {{ $ext.extProcPort }}
    failureMode: {{ $ext.failureMode }}
  {{- end }}
{{- end }}
{{- range .Values.inferenceObjectives }}
---
apiVersion: {{ include "epp.ruleApiVersion" (list $ "InferenceObjective") }}
kind: InferenceObjective
{{ include "epp.metadata" (list $ .name) }}
spec:
  priority: {{ int .priority }}
  poolRef:
    {{- toYaml $poolRef | nindent 4 }}
{{- end }}
{{- range .Values.inferenceModelRewrites }}
{{- range .rules }}{{ range .targets }}{{ if hasKey . "weight" }}{{ $_ := set . "weight" (int .weight) }}{{ end }}{{ end }}{{ end }}
---
apiVersion: {{ include "epp.ruleApiVersion" (list $ "InferenceModelRewrite") }}
kind: InferenceModelRewrite
{{ include "epp.metadata" (list $ .name) }}
spec:
  {{- dict "poolRef" $poolRef "rules" .rules | toYaml | nindent 2 }}
{{- end }}
{{- range .Values.inferenceModels }}
{{- range .targetModels }}{{ if hasKey . "weight" }}{{ $_ := set . "weight" (int .weight) }}{{ end }}{{ end }}
---
apiVersion: inference.networking.x-k8s.io/v1alpha2
kind: InferenceModel
{{ include "epp.metadata" (list $ .name) }}
spec:
  {{- merge (omit . "name") (dict "modelName" .name "poolRef" $poolRef) | toYaml | nindent 2 }}
{{- end }}
