{{- $f := include "epp.facts" . | fromJson }}
{{- $reviews := printf "%s:%s:reviews" .Release.Namespace $f.name }}
apiVersion: v1
kind: ServiceAccount
{{ include "epp.metadata" (list . $f.name .Values.inferenceExtension.serviceAccount) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "epp.metadata" (list . $f.name) }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  {{- if $f.pool }}
  - apiGroups: [{{ $f.poolGroup }}]
    resources: [inferencepools]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.x-k8s.io]
    resources: [inferencemodels, inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
  - apiGroups: [llm-d.ai]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
  {{- end }}
  {{- if $f.leaderLabel }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $f.lease }}]
    # Where owner references are guarded, as on OpenShift, giving the Lease an owner takes `delete`.
    verbs: [get, update, delete]
  {{- if hasPrefix "llm-d-router" (keys $f.selector | first) }}
  # During an upgrade from llm-d's chart, its leader exits if it cannot renew its own Lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $f.llmdLease }}]
    verbs: [get, update]
  {{- end }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "epp.metadata" (list . $f.name) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $f.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $f.name }}, namespace: {{ quote .Release.Namespace }}}
{{- if $f.metricsAuth }}
---
{{ include "epp.clusterRole" (list . $reviews $f.name) }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
{{- end }}
