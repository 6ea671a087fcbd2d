{{- $f := include "epp.facts" . | fromJson }}
{{- $ext := .Values.inferenceExtension }}
{{- $state := $ext.sharedState }}
{{- if and $state.enabled (not $state.url) $state.valkey }}
{{- $name := print $f.name "-valkey" }}
{{- $selector := dict "app.kubernetes.io/name" $name }}
{{- $secret := (include "epp.store.secrets" . | fromJson).password }}
{{- $checksum := "" }}
{{- if not $state.passwordSecret.name }}
{{- $password := dig "data" $secret.key (randAlphaNum 32 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- $checksum = sha256sum $password }}
apiVersion: v1
kind: Secret
{{ include "epp.metadata" (list . $name) }}
data:
  {{ quote $secret.key }}: {{ quote $password }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "epp.metadata" (list . $name) }}
spec:
  replicas: 1
  # Two at once would split the pickers between them.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge dict $selector (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      {{- with $checksum }}
      annotations:
        checksum/password: {{ quote . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- toYaml $state.valkey.podSecurityContext | nindent 8 }}
      containers:
        - name: valkey
          image: {{ include "epp.fromRegistry" (list . $state.valkey.image) | quote }}
          # The password goes in as a hash and by standard input, so it needs no quoting and shows in no process list.
          command:
            - /bin/sh
            - -ec
            - |
              password=`cat "$0"`
              hash=`printf %s "$password" | tr -d '\r' | sha256sum | cut -c1-64`
              exec valkey-server "$@" - <<END
              user default on #$hash ~epp:* +@all -@dangerous
              save ""
              maxmemory 128mb
              END
            - /shared-state/password
          ports:
            - name: valkey
              containerPort: 6379
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            {{- toYaml $state.valkey.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: shared-state
              mountPath: /shared-state
              readOnly: true
      volumes:
        - {{ include "epp.store.volume" . | nindent 10 | trim }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with get $ext $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
---
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . $name) }}
spec:
  selector:
    {{- toYaml $selector | nindent 4 }}
  ports:
    - name: tcp-valkey
      port: 6379
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "epp.metadata" (list . $name) }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- toYaml $f.selector | nindent 14 }}
      ports:
        - port: 6379
{{- end }}
