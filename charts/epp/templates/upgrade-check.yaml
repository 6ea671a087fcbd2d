{{/*
Running pickers ignore a config that they cannot load, so a typo would deploy and stop only the next pod. This hook
checks a changed config with the new image, before Helm changes anything else.
*/}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- $file := get (include "epp.flags" . | fromJson) "config-file" | toString }}
{{- $files := include "epp.configFiles" . | fromJson }}
{{- $mode := $ext.upgradeCheck | default "auto" }}
{{- $check := eq $mode "always" }}
{{- if and (eq $mode "auto") (include "epp.serving" .) }}
  {{- $check = ne (lookup "v1" "ConfigMap" .Release.Namespace $f.name | dig "data" (base $file) "") (get $files (base $file)) }}
{{- end }}
{{- if and $check (hasKey $files (base $file)) }}
{{- $name := print $f.name "-check" }}
{{- $hook := dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ConfigMap
{{ include "epp.metadata" (list . $name (dict "annotations" $hook)) }}
data:
  {{- toYaml $files | nindent 2 }}
---
{{- /* A plugin may need the picker's variables and files. Those that this upgrade creates do not exist yet. */}}
{{- $env := include "epp.givenEnv" . | fromJsonArray }}
{{- $volumes := deepCopy $ext.volumes }}
{{- $sources := list }}
{{- range $env }}{{ $sources = concat $sources (list (.valueFrom).secretKeyRef (.valueFrom).configMapKeyRef) }}{{ end }}
{{- range $volumes }}{{ $sources = concat $sources (list .secret .configMap) }}{{ end }}
{{- range compact $sources }}{{ $_ := set . "optional" true }}{{ end }}
{{- $_ := merge $hook (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed") }}
apiVersion: batch/v1
kind: Job
{{ include "epp.metadata" (list . $name (dict "annotations" $hook)) }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      # A mesh's sidecar would keep the pod from ending.
      labels:
        {{- merge (dict "sidecar.istio.io/inject" "false") (omit $ext.podLabels (keys $f.selector | first)) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        linkerd.io/inject: disabled
    spec:
      restartPolicy: Never
      {{- if lookup "v1" "ServiceAccount" .Release.Namespace $f.name }}
      # For the pull secrets that a platform may have attached to it.
      serviceAccountName: {{ $f.name }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- toYaml $ext.podSecurityContext | nindent 8 }}
      {{- with $ext.initContainers }}
      initContainers:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: check
          image: {{ include "epp.image" . | quote }}
          imagePullPolicy: {{ $ext.image.pullPolicy }}
          args: [check-config, {{ quote $file }}]
          env: {{ toJson $env }}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            {{- toYaml $ext.securityContext | nindent 12 }}
          volumeMounts:
            - {name: plugins-config-volume, mountPath: /config, readOnly: true}
            {{- with $ext.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: plugins-config-volume, configMap: {name: {{ $name }}}}
        {{- with $volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with get $ext $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with ($ext.affinity).nodeAffinity }}
      affinity: {nodeAffinity: {{ toJson . }}}
      {{- end }}
{{- end }}
