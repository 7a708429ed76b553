family: B200-180GB
architecture: blackwell
models:
  - NVIDIA B200
memoryMib: 183359
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.23gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 20992, multiprocessors: 18}
  - {name: 1g.23gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 20992, multiprocessors: 18}
  - {name: 1g.45gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 45312, multiprocessors: 30}
  - {name: 2g.45gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 45312, multiprocessors: 36}
  - {name: 3g.90gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9}
  - {name: 4g.90gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5}
  - {name: 7g.180gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: inferred
  boardMemory: real-output
notes:
  - 3g, 4g and 7g are documented but were not captured.
  - One older capture has 22.00 GiB for 1g.23gb.
sources:
  - https://github.com/NVIDIA/gpu-operator/pull/1351
  - https://github.com/NVIDIA/gpu-operator/pull/1242
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-mig-profiles.html
  - https://github.com/GoogleCloudPlatform/container-engine-accelerators/blob/master/partition_gpu/partition_gpu.go
  - https://github.com/NVIDIA/k8s-test-infra/tree/3b2b865d91b1844baa9feeca2820d2fab65414c7/tests/e2e/go/assertions/nvidiasmi/testdata/hardware
