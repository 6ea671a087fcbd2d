{{- $name := print .Release.Name "-epp" }}
{{- $selector := dict .Values.selector $name | toJson }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {{ $selector }}}
  template:
    metadata: {labels: {{ $selector }}}
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: 130
      containers:
        - {name: epp, image: go-picker}
        {{- if .Values.proxy }}
        - {name: envoy-proxy, image: envoy}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}}
spec:
  selector: {{ $selector }}
  ports: [{name: grpc-ext-proc, port: 9002}, {name: http-metrics, port: 9090}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}}
---
apiVersion: v1
kind: Secret
metadata:
  name: scraper
  annotations: {kubernetes.io/service-account.name: {{ $name }}}
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-sa}
rules:
  - {apiGroups: ["", inference.networking.k8s.io], resources: [pods, inferencepools], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-sa}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-sa}
subjects: [{kind: ServiceAccount, name: {{ $name }}}]
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {name: {{ .Release.Name }}}
spec:
  selector: {matchLabels: {app: vllm}}
  targetPorts: [{number: 8000}]
  endpointPickerRef: {name: {{ $name }}, port: {number: 9002}}
