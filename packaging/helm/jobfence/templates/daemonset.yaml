apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: jobfence
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: jobfence}
  template:
    metadata:
      labels: {app.kubernetes.io/name: jobfence}
    spec:
      serviceAccountName: jobfence
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      # NVML and the container runtime speak of the node's pids.
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: jobfence
          image: {{ required "set image to one built from the Dockerfile" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          securityContext: {privileged: true}
          resources: {{ toJson .Values.resources }}
          ports:
            - {name: metrics, containerPort: 9759}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: DIRECTORY, value: {{ quote .Values.directory }}}
            - {name: KUBELET_DIR, value: {{ quote .Values.kubeletDir }}}
            - {name: CONFIG, value: {{ quote .Values.config }}}
            # For `kubectl exec`.
            - {name: JOBFENCE_SOCKET, value: /proc/1/root/run/jobfence/api.sock}
          command: [sh, -ec, {{ .Files.Get "start" | quote }}]
          volumeMounts:
            - {name: directory, mountPath: /node}
            - {name: account, mountPath: /account, readOnly: true}
      volumes:
        - name: directory
          hostPath: {path: {{ quote .Values.directory }}, type: DirectoryOrCreate}
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
