family: A100-80GB
architecture: ampere
models:
  - NVIDIA A100-SXM4-80GB
  - NVIDIA A100 80GB PCIe
  - NVIDIA PG509-210
memoryMib: 81920
modeChangeNeedsReset: true
modeSurvivesReboot: true
profiles:
  - {name: 1g.10gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 9728, multiprocessors: 14}
  - {name: 1g.10gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 9728, multiprocessors: 14}
  - {name: 1g.20gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 19968, multiprocessors: 14}
  - {name: 2g.20gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 19968, multiprocessors: 28}
  - {name: 3g.40gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9, memoryMib: 40192, multiprocessors: 42}
  - {name: 4g.40gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5, memoryMib: 40192, multiprocessors: 56}
  - {name: 7g.80gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0, memoryMib: 80640, multiprocessors: 98}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: real-output
  boardMemory: real-output
notes:
  - Figures are driver 550's. The placements of 1g.20gb are borrowed from the 40 GB board.
  - nos spells the largest profile 7g.79gb; tables may too.
sources:
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-mig-profiles.html
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
  - https://github.com/GoogleCloudPlatform/container-engine-accelerators/blob/master/partition_gpu/partition_gpu.go
  - https://github.com/Project-HAMi/HAMi/pull/1847
