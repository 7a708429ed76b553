family: GH200-96GB
architecture: hopper
models:
  - NVIDIA GH200 480GB
  - NVIDIA GH200 120GB
memoryMib: 97871
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.12gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 11264, multiprocessors: 16}
  - {name: 1g.12gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 11264, multiprocessors: 16}
  - {name: 1g.24gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 23552, multiprocessors: 26}
  - {name: 2g.24gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 23552, multiprocessors: 32}
  - {name: 3g.48gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9, memoryMib: 47616, multiprocessors: 60}
  - {name: 4g.48gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5, memoryMib: 47616, multiprocessors: 64}
  - {name: 7g.96gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0, memoryMib: 95232, multiprocessors: 132}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: inferred
  boardMemory: real-output
notes:
  - The 480GB and 120GB of the model names are not the GPU's memory.
sources:
  - https://github.com/kf-cuanschutz/NVIDIA_Grace_Hopper_benchmarking_logs_/blob/main/Daily_installs_loggings/Lessons_learned_from_the_slurm_MIG_installation_July_27th_.md
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
