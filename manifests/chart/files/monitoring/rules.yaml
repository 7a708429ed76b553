apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: reslice
  namespace: reslice-system
  labels: {app.kubernetes.io/name: reslice}
spec:
  groups:
    - name: reslice-planner
      rules:
        - alert: ResliceNoLeader
          expr: absent(reslice_leader == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No reslice planner leads, so nothing is carved.
            description: Running pods are not affected. Read the planners' logs, or run `reslice doctor`.
        - alert: ReslicePlannerStalled
          expr: max(reslice_plan_age_seconds) > 120
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The leading planner makes no plans.
            description: Its log names what it cannot list or watch.
        - alert: ResliceNodesTroubled
          expr: max(reslice_managed_nodes{state="troubled"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Managed nodes have a problem.
            description: "`reslice status` and the NodeProblem Events name the nodes and the causes."
        - alert: ReslicePodsBlocked
          expr: >-
            max by (reason) (reslice_waiting_pods{
            reason=~"CarveFailed|SwitchFailed|SliceNotTaken|GeometryInvalid|NeedsReboot|NotTranslated"
            }) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Pods wait because of a fault, and not for room.
            description: The reason is {{ $labels.reason }}. Run `reslice explain` on a pod with that Event.
        - alert: ResliceFragmented
          expr: max(reslice_waiting_pods{reason="Fragmented"}) > 0
          for: 1h
          labels: {severity: info}
          annotations:
            summary: For an hour, pods have waited for room that is scattered, or nearly free.
            description: "`reslice explain` shows which pods are in the way."
        - alert: ResliceEvictsOften
          expr: sum(increase(reslice_evictions_total[1h])) > 20
          labels: {severity: warning}
          annotations:
            summary: reslice has evicted over 20 pods in an hour.
            description: The Evicted Events say for which pods. A policy's `eviction` field turns it off.
    - name: reslice-agent
      rules:
        - alert: ResliceAgentDown
          expr: max by (node) (up{job="reslice-agent"}) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A reslice agent does not answer.
            description: No pod that needs a GPU can start on {{ $labels.node }} while its agent is down.
        - alert: ResliceGpuUnhealthy
          expr: min by (node, gpu) (reslice_gpu_healthy) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A GPU has a fault, or cannot be read.
            description: "`reslice status` gives the cause for GPU {{ $labels.gpu }} of {{ $labels.node }}."
        - alert: ResliceNvmlErrors
          expr: sum by (node, call) (increase(reslice_nvml_errors_total[10m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: NVML calls keep failing.
            description: The agent's log on {{ $labels.node }} has the errors of {{ $labels.call }}.
        - alert: ResliceNvmlHangs
          expr: max by (node) (reslice_nvml_wait_seconds) > 60
          labels: {severity: warning}
          annotations:
            summary: The NVIDIA driver has not answered for a minute.
            description: Look for XID errors in the kernel log of {{ $labels.node }}.
        - alert: ResliceContainerOverAllowance
          expr: reslice_container_gpu_memory_bytes > reslice_container_gpu_memory_allowance_bytes
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A container holds more of a shared GPU's memory than it asked for.
            description: Pods that share a device with {{ $labels.namespace }}/{{ $labels.pod }} may run out.
