family: H100-NVL-94GB
architecture: hopper
models:
  - NVIDIA H100 NVL
  - NVIDIA H800 NVL
memoryMib: 95830
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.12gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 11008, multiprocessors: 16}
  - {name: 1g.12gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 11008, multiprocessors: 16}
  - {name: 1g.24gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 22144, multiprocessors: 26}
  - {name: 2g.24gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 22144, multiprocessors: 32}
  - {name: 3g.47gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9, memoryMib: 47488, multiprocessors: 60}
  - {name: 4g.47gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5, memoryMib: 47488, multiprocessors: 64}
  - {name: 7g.94gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0, memoryMib: 95360, multiprocessors: 132}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: inferred
  boardMemory: real-output
notes:
  - The names 1g.11gb, 2g.22gb and 3g.44gb, found in old configurations, are wrong.
  - There is no capture of the H800 NVL; NVIDIA groups it with this board.
sources:
  - https://github.com/NVIDIA/gpu-operator/pull/903
  - https://github.com/NVIDIA/mig-parted/pull/101
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
