apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: reslice-placeholder
value: 1000000000
preemptionPolicy: Never
description: >-
  For the pods with which reslice reserves idle slices before it destroys them.
  They go first in the scheduler's queue, evict nothing and never start.
