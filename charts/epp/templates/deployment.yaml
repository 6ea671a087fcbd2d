{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- $storeSecrets := include "epp.store.secrets" . | fromJson }}
{{- $ownTmp := true }}
{{- range $ext.volumeMounts }}{{ if eq (clean .mountPath) "/tmp" }}{{ $ownTmp = false }}{{ end }}{{ end }}
apiVersion: apps/v1
kind: Deployment
{{ include "epp.metadata" (list . $f.name) }}
spec:
  {{- if not $ext.autoscaling.enabled }}
  replicas: {{ $ext.replicas }}
  {{- end }}
  {{- with $ext.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  # Standbys are ready too, so a pod stops only when its replacement can take over.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- toYaml $f.selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $mode := dict "inference.networking.k8s.io/igw-mode" (ternary "standalone" "inferencepool" (or $f.envoy (not $f.pool))) }}
        {{- merge dict $f.selector $mode $ext.podLabels (include "epp.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations:
        {{- /* The picker follows its config file. The sidecar reads its own once, so a change must roll the pod. */}}
        {{- $checksum := include "epp.sidecar.files" . | sha256sum }}
        {{- merge (dict "checksum/sidecar" $checksum) $ext.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $f.name }}
      terminationGracePeriodSeconds: {{ add $ext.drainTimeoutSeconds 10 }}
      # A Service named like one of the picker's variables (GRPC_PORT) would set it.
      enableServiceLinks: false
      securityContext:
        {{- toYaml $ext.podSecurityContext | nindent 8 }}
      {{- if or $f.sidecar $ext.initContainers }}
      initContainers:
        {{- with $ext.initContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if $f.sidecar }}
        - {{ include "epp.sidecar.container" . | nindent 10 | trim }}
        {{- end }}
      {{- end }}
      containers:
        - name: epp
          image: {{ include "epp.image" . | quote }}
          imagePullPolicy: {{ $ext.image.pullPolicy }}
          args:
            {{- range $name, $value := include "epp.flags" . | fromJson }}
            - {{ printf "--%s=%s" $name (include "epp.text" $value) | toJson }}
            {{- end }}
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            {{- if dig "enabled" false ($ext.tracing | default dict) }}
            {{- $sampling := $ext.tracing.sampling | default dict }}
            - name: OTEL_TRACES_EXPORTER
              value: otlp
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: {{ $ext.tracing.otelExporterEndpoint | toJson }}
            - name: OTEL_TRACES_SAMPLER
              value: {{ dig "sampler" "parentbased_traceidratio" $sampling | toJson }}
            - name: OTEL_TRACES_SAMPLER_ARG
              value: {{ dig "samplerArg" "0.1" $sampling | include "epp.text" | toJson }}
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: k8s.namespace.name=$(NAMESPACE),k8s.pod.name=$(POD_NAME)
            {{- end }}
            {{- range include "epp.givenEnv" . | fromJsonArray }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - name: grpc
              containerPort: {{ $f.grpcPort }}
            - name: grpc-health
              containerPort: {{ $f.healthPort }}
            - name: metrics
              containerPort: {{ $f.metricsPort }}
            {{- with $f.kvEventsPort }}
            - name: kv-events
              containerPort: {{ . }}
            {{- end }}
            {{- with $ext.extraContainerPorts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- range $name, $probe := include "epp.probes" $f.healthPort | fromYaml }}
          {{- $given := get $ext $name | default dict }}
          {{- if pick $given "exec" "httpGet" "tcpSocket" }}{{ $_ := unset $probe "grpc" }}{{ end }}
          {{- include "epp.overlay" (list $probe $given) }}
          {{- dict $name $probe | toYaml | nindent 10 }}
          {{- end }}
          resources:
            {{- toYaml $ext.resources | nindent 12 }}
          securityContext:
            {{- toYaml $ext.securityContext | nindent 12 }}
          volumeMounts:
            - name: plugins-config-volume
              mountPath: /config
              readOnly: true
            {{- if $ownTmp }}
            - name: epp-tmp
              mountPath: /tmp
            {{- end }}
            {{- if $storeSecrets }}
            - name: shared-state
              mountPath: /shared-state
              readOnly: true
            {{- end }}
            {{- with $ext.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with $ext.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: plugins-config-volume
          configMap:
            name: {{ $f.name }}
        {{- if $ownTmp }}
        # In memory, because the self-signed key passes through it.
        - name: epp-tmp
          emptyDir:
            medium: Memory
            sizeLimit: 16Mi
        {{- end }}
        {{- if $storeSecrets }}
        - {{ include "epp.store.volume" . | nindent 10 | trim }}
        {{- end }}
        {{- with concat $ext.volumes (include "epp.sidecar.volumes" . | fromJsonArray) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        {{- range $ext.topologySpreadConstraints | default (list (dict "topologyKey" "kubernetes.io/hostname")) }}
        {{- $constraint := merge (deepCopy .) (dict "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway") }}
        {{- $_ := set $constraint "labelSelector" (.labelSelector | default (dict "matchLabels" $f.selector)) }}
        - {{ toYaml $constraint | nindent 10 | trim }}
        {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
      {{- with get $ext $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}

{{- /* The picker's probes by name. Takes its health port. */}}
{{- define "epp.probes" -}}
startupProbe: {grpc: {port: {{ . }}, service: liveness}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 120}
livenessProbe: {grpc: {port: {{ . }}, service: liveness}, periodSeconds: 10, timeoutSeconds: 5}
readinessProbe: {grpc: {port: {{ . }}, service: readiness}, periodSeconds: 2, timeoutSeconds: 2}
{{- end }}
