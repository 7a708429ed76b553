# Everything goes into the namespace reslice-system, wherever the release itself is kept.
createNamespace: true

image:
  # No image is published. Build it, push it, and name it here.
  repository: reslice
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: ""
  # Names of Secrets in reslice-system.
  pullSecrets: []

driver:
  # With host, the agent finds the driver and the toolkit on each node, the GPU Operator's too.
  # gpu-operator pins the Operator's driver container, and CDI.
  source: host
  # A driver's own folder on the host, if the agent would not find it.
  root: ""

kubelet:
  # The kubelet's --root-dir, which holds pod-resources/.
  dir: /var/lib/kubelet
  # --root-dir does not move this one. Only a kubelet in a container has it elsewhere.
  devicePluginsDir: /var/lib/kubelet/device-plugins

# Tables of allowed geometries, as file name: text. With none, edit the ConfigMap in the cluster.
geometries: {}

# Each `env` sets flags by their variables, such as RESLICE_DEVICE_LIST_STRATEGY: envvar.
planner:
  env: {}
  resources: {}
  nodeSelector: {}
  tolerations: []

agent:
  env: {}
  resources: {}
  nodeSelector: {}
  tolerations: []

# DRA on each node that has the label reslice.dev/backend=dra. See docs/dra.md.
dra:
  enabled: false

# Without it, the scheduler can preempt a pod before a slice is carved. See docs/install.md.
webhook:
  enabled: true
  # Certificates from cert-manager, and not the webhook's own.
  certManager: false
  env: {}
  resources: {}
  nodeSelector: {}
  tolerations: []

# PodMonitors and alert rules for the Prometheus Operator, and a dashboard for Grafana.
monitoring:
  enabled: false
