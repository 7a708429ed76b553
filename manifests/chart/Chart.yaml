apiVersion: v2
name: reslice
description: A Kubernetes operator that carves NVIDIA GPUs into the MIG slices that pending pods ask for
version: 0.1.0
appVersion: 0.1.0
kubeVersion: '>=1.30.0-0'
