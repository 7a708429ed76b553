family: GB200-186GB
architecture: blackwell
models:
  - NVIDIA GB200
memoryMib: 189471
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.23gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 22528, multiprocessors: 18}
  - {name: 1g.23gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 22528, multiprocessors: 18}
  - {name: 1g.47gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 46592, multiprocessors: 32}
  - {name: 2g.47gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 46592, multiprocessors: 38}
  - {name: 3g.93gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9}
  - {name: 4g.93gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5}
  - {name: 7g.186gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: inferred
  boardMemory: real-output
notes:
  - 3g, 4g and 7g are documented but were not captured.
  - "Names vary by board: 1g.24gb, 3g.95gb, 4g.95gb and 7g.189gb also occur. Check a node's hardware annotation before you use the table."
sources:
  - https://github.com/NVIDIA/mig-parted/issues/227
  - https://github.com/NVIDIA/gpu-operator/pull/1303
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
  - https://github.com/GoogleCloudPlatform/container-engine-accelerators/blob/master/partition_gpu/partition_gpu.go
  - https://github.com/NVIDIA/k8s-test-infra/tree/3b2b865d91b1844baa9feeca2820d2fab65414c7/tests/e2e/go/assertions/nvidiasmi/testdata/hardware
