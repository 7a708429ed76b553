family: H200-141GB
architecture: hopper
models:
  - NVIDIA H200
  - NVIDIA H200 NVL
memoryMib: 143771
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.18gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 16384, multiprocessors: 16}
  - {name: 1g.18gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 16384, multiprocessors: 16}
  - {name: 1g.35gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 33024, multiprocessors: 26}
  - {name: 2g.35gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 33024, multiprocessors: 32}
  - {name: 3g.71gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9, memoryMib: 71168, multiprocessors: 60}
  - {name: 4g.71gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5, memoryMib: 71168, multiprocessors: 64}
  - {name: 7g.141gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: inferred
  boardMemory: real-output
notes:
  - 7g.141gb is documented but was not captured.
sources:
  - https://github.com/NVIDIA/mig-parted/issues/120
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-mig-profiles.html
  - https://github.com/GoogleCloudPlatform/container-engine-accelerators/blob/master/partition_gpu/partition_gpu.go
