{{- range list "gpu" "slice" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: jobfence-{{ . }}
spec:
  selectors:
    - cel:
        expression: device.driver == "jobfence" && device.attributes["jobfence"].type == "{{ . }}"
{{- end }}
