{{/* RBAC cannot narrow `patch` to some pods or some fields, and the whole of it could swap a model server's image. */}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $name := printf "%s.%s" $f.name .Release.Namespace }}
{{- $key := keys $f.selector | first }}
{{- if and $f.leaderLabel .Values.inferenceExtension.leaderElection.restrictPatches (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "epp.labels" . | nindent 4 }}
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ quote .Release.Namespace }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: by-the-picker
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $f.name }}'
  variables:
    - name: ours
      expression: "['{{ $f.leaderLabel }}', 'controller.kubernetes.io/pod-deletion-cost']"
  validations:
    - message: the picker may patch only its own replicas
      expression: oldObject.metadata.?labels[?'{{ $key }}'].orValue('') == '{{ get $f.selector $key }}'
    - message: the picker may change only its leader label
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        {{- range list "labels" "annotations" }}
        && object.metadata.?{{ . }}.orValue({}).all(k, k in variables.ours || oldObject.metadata.?{{ . }}[?k].hasValue())
        && oldObject.metadata.?{{ . }}.orValue({}).all(k, k in variables.ours || object.metadata.?{{ . }}[?k] == oldObject.metadata.?{{ . }}[?k])
        {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "epp.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
