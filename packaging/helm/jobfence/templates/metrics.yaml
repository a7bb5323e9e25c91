apiVersion: v1
kind: Service
metadata:
  name: jobfence
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: jobfence}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: jobfence}
  ports:
    - {name: metrics, port: 9759, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: jobfence
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: jobfence}
  endpoints:
    - port: metrics
{{- end }}
