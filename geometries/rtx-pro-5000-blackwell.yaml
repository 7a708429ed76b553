family: RTX-PRO-5000-Blackwell
architecture: blackwell
models:
  - NVIDIA RTX PRO 5000 Blackwell
memoryMib: 48935
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles: []
evidence:
  names: unknown
  ids: unknown
  profileMemory: unknown
  placements: unknown
  boardMemory: real-output
notes:
  - NVIDIA's guide gives conflicting profiles, so none are listed. The agent reads them from NVML.
sources:
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-gpus.html
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-mig-profiles.html
