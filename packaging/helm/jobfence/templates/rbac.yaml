apiVersion: v1
kind: ServiceAccount
metadata:
  name: jobfence
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: jobfence
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: jobfence
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: jobfence}
subjects:
  - {kind: ServiceAccount, name: jobfence, namespace: {{ .Release.Namespace }}}
