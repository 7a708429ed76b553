{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if .Values.monitoring.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: reslice
  labels:
    app.kubernetes.io/name: reslice
  namespace: reslice-system
spec:
  groups:
  - name: reslice-planner
    rules:
    - alert: ResliceNoLeader
      annotations:
        description: Running pods are not affected. Read the planners' logs, or run `reslice doctor`.
        summary: No reslice planner leads, so nothing is carved.
      expr: absent(reslice_leader == 1)
      for: 5m
      labels:
        severity: critical
    - alert: ReslicePlannerStalled
      annotations:
        description: Its log names what it cannot list or watch.
        summary: The leading planner makes no plans.
      expr: max(reslice_plan_age_seconds) > 120
      for: 5m
      labels:
        severity: critical
    - alert: ResliceNodesTroubled
      annotations:
        description: '`reslice status` and the NodeProblem Events name the nodes and the causes.'
        summary: Managed nodes have a problem.
      expr: max(reslice_managed_nodes{state="troubled"}) > 0
      for: 15m
      labels:
        severity: warning
    - alert: ReslicePodsBlocked
      annotations:
        description: The reason is {{ "{{" }} $labels.reason }}. Run `reslice explain` on a pod with that Event.
        summary: Pods wait because of a fault, and not for room.
      expr: max by (reason) (reslice_waiting_pods{ reason=~"CarveFailed|SwitchFailed|SliceNotTaken|GeometryInvalid|NeedsReboot|NotTranslated"
        }) > 0
      for: 15m
      labels:
        severity: warning
    - alert: ResliceFragmented
      annotations:
        description: '`reslice explain` shows which pods are in the way.'
        summary: For an hour, pods have waited for room that is scattered, or nearly free.
      expr: max(reslice_waiting_pods{reason="Fragmented"}) > 0
      for: 1h
      labels:
        severity: info
    - alert: ResliceEvictsOften
      annotations:
        description: The Evicted Events say for which pods. A policy's `eviction` field turns it off.
        summary: reslice has evicted over 20 pods in an hour.
      expr: sum(increase(reslice_evictions_total[1h])) > 20
      labels:
        severity: warning
  - name: reslice-agent
    rules:
    - alert: ResliceAgentDown
      annotations:
        description: No pod that needs a GPU can start on {{ "{{" }} $labels.node }} while its agent is down.
        summary: A reslice agent does not answer.
      expr: max by (node) (up{job="reslice-agent"}) == 0
      for: 5m
      labels:
        severity: warning
    - alert: ResliceGpuUnhealthy
      annotations:
        description: '`reslice status` gives the cause for GPU {{ "{{" }} $labels.gpu }} of {{ "{{" }} $labels.node }}.'
        summary: A GPU has a fault, or cannot be read.
      expr: min by (node, gpu) (reslice_gpu_healthy) == 0
      for: 5m
      labels:
        severity: warning
    - alert: ResliceNvmlErrors
      annotations:
        description: The agent's log on {{ "{{" }} $labels.node }} has the errors of {{ "{{" }} $labels.call }}.
        summary: NVML calls keep failing.
      expr: sum by (node, call) (increase(reslice_nvml_errors_total[10m])) > 0
      for: 15m
      labels:
        severity: warning
    - alert: ResliceNvmlHangs
      annotations:
        description: Look for XID errors in the kernel log of {{ "{{" }} $labels.node }}.
        summary: The NVIDIA driver has not answered for a minute.
      expr: max by (node) (reslice_nvml_wait_seconds) > 60
      labels:
        severity: warning
    - alert: ResliceContainerOverAllowance
      annotations:
        description: Pods that share a device with {{ "{{" }} $labels.namespace }}/{{ "{{" }} $labels.pod }} may run out.
        summary: A container holds more of a shared GPU's memory than it asked for.
      expr: reslice_container_gpu_memory_bytes > reslice_container_gpu_memory_allowance_bytes
      for: 10m
      labels:
        severity: warning
{{- end }}
