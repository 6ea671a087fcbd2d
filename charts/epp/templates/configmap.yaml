{{- $f := include "epp.facts" . | fromJson }}
apiVersion: v1
kind: ConfigMap
{{ include "epp.metadata" (list . $f.name) }}
{{- with include "epp.configFiles" . | fromJson }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with include "epp.sidecar.files" . | fromJson }}
---
apiVersion: v1
kind: ConfigMap
{{ include "epp.metadata" (list $ (include "epp.sidecar.configMap" $)) }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
