{{- /* Generated from the kustomize manifests by `make generate`. */}}
---
apiVersion: scheduling.k8s.io/v1
description: For the pods with which reslice reserves idle slices before it destroys them. They go first
  in the scheduler's queue, evict nothing and never start.
kind: PriorityClass
metadata:
  name: reslice-placeholder
preemptionPolicy: Never
value: 1000000000
