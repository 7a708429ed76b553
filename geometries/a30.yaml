family: A30
architecture: ampere
models:
  - NVIDIA A30
  - A30
memoryMib: 24576
modeChangeNeedsReset: true
modeSurvivesReboot: true
profiles:
  - {name: 1g.6gb, size: 1, starts: [0, 1, 2, 3], limit: 4, enum: 0, id: 14, memoryMib: 5952, multiprocessors: 14}
  - {name: 1g.6gb+me, size: 1, starts: [0, 1, 2, 3], limit: 1, enum: 7, id: 21, memoryMib: 5952, multiprocessors: 14}
  - {name: 2g.12gb, size: 2, starts: [0, 2], limit: 2, enum: 1, id: 5, memoryMib: 11968, multiprocessors: 28}
  - {name: 2g.12gb+me, size: 2, starts: [0, 2], limit: 1, enum: 8, id: 6, memoryMib: 11968, multiprocessors: 28}
  - {name: 4g.24gb, size: 4, starts: [0], limit: 1, enum: 3, id: 0, memoryMib: 24000, multiprocessors: 56}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: real-output
  boardMemory: real-output
notes:
  - Figures are driver 535's. The cited capture lacks 2g.12gb+me and has 23.50 GiB for 4g.24gb.
  - Driver 460 reported other profiles, on a grid of 8.
  - Some drivers misreport the instance limits.
sources:
  - https://github.com/Summer-Lo/Docker_configuration/blob/4233c7bdcdc5eb24a64c8564d9ab4341ffd58360/000-MIG/README.md
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-mig-profiles.html
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
