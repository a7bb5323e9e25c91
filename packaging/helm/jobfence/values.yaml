# Built from the Dockerfile. Its program runs on the node, whose glibc must be no older than the build image's.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

nodeSelector:
  jobfence/gpus: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
resources:
  requests: {cpu: 10m, memory: 64Mi}
hostNetwork: false

# On the node, for the program and its journal. It must not be mounted noexec.
directory: /var/lib/jobfence
kubeletDir: /var/lib/kubelet
# More of jobfence's configuration, as dotted TOML keys such as `gpu.mps = false`.
config: ""

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
