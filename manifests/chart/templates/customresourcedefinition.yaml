{{- /* Generated from the kustomize manifests by `make generate`. */}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: partitionpolicies.reslice.dev
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: reslice.dev
  names:
    categories:
    - reslice
    kind: PartitionPolicy
    plural: partitionpolicies
    singular: partitionpolicy
  scope: Cluster
  versions:
  - name: v1alpha1
    additionalPrinterColumns:
    - name: Nodes
      jsonPath: .status.nodes
      type: integer
    - name: GPUs
      jsonPath: .status.gpus
      type: integer
    - name: MIG-Mode
      jsonPath: .spec.migMode
      type: string
    - name: Dry-Run
      jsonPath: .spec.dryRun
      type: boolean
    - name: Ready
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      type: string
    - name: Reason
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      type: string
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
    - name: Message
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
      type: string
    schema:
      openAPIV3Schema:
        description: Says which GPUs reslice may carve into MIG slices. A node that no policy of either
          kind selects is only observed.
        properties:
          spec:
            default: {}
            description: What may be carved. Every field is optional.
            properties:
              dryRun:
                default: false
                description: Report what would change, in Events and in this policy's status, and change
                  nothing.
                type: boolean
              eviction:
                default: Never
                description: Preempt evicts pods of lower priority to open a place. Defragment also moves
                  pods that have the annotation reslice.dev/movable.
                enum:
                - Never
                - Preempt
                - Defragment
                type: string
              gpus:
                description: The indices of the GPUs that may be changed; by default, all. The others
                  are still offered to pods as they are.
                items:
                  maximum: 63
                  minimum: 0
                  type: integer
                maxItems: 64
                minItems: 1
                type: array
                x-kubernetes-list-type: set
              keepReady:
                additionalProperties:
                  maximum: 512
                  minimum: 0
                  type: integer
                description: Idle slices to have ready on each node, by profile. Waiting pods outrank
                  them.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: keys must be profile names such as 1g.10gb or 1g.10gb+me
                  rule: self.all(key, key.matches('^[1-9][0-9]?g[.][1-9][0-9]{0,3}gb([+]me|[+]me[.]all|[+]gfx|-me)?$'))
              migMode:
                default: Keep
                description: Keep chooses no new MIG mode, but turns MIG back on where a reboot turned
                  it off. Enable turns MIG on for each GPU once it is idle. Auto turns it on and off,
                  as pods ask.
                enum:
                - Keep
                - Enable
                - Auto
                type: string
              nodeSelector:
                description: The nodes to manage; by default, every GPU node. Where several policies select
                  a node, the oldest applies.
                properties:
                  matchExpressions:
                    description: Conditions that a node's labels must all meet.
                    items:
                      description: A condition on one label.
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 317
                          pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                          type: string
                        operator:
                          description: How the label relates to the values.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                            type: string
                          maxItems: 1024
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values; Exists and DoesNotExist take none
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values)
                          > 0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                      type: string
                    description: Labels that a node must have.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be label keys
                      rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                type: object
              ordered:
                default: false
                description: Also decide which waiting pod goes next. This needs the webhook, which gates
                  GPU pods.
                type: boolean
            type: object
          status:
            description: What the planner makes of the policy.
            properties:
              conditions:
                description: Whether the policy works, and if not, why.
                items:
                  description: One aspect of the policy's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    reason:
                      description: The cause, as one stable word.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    type:
                      description: The aspect, such as Ready or Overlapped.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              gpus:
                description: How many GPUs with MIG support it covers on them.
                type: integer
              nodes:
                description: How many nodes this policy manages.
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              wouldChange:
                description: Under dryRun, the first changes that would be made.
                items:
                  type: string
                type: array
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sharingpolicies.reslice.dev
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: reslice.dev
  names:
    categories:
    - reslice
    kind: SharingPolicy
    plural: sharingpolicies
    singular: sharingpolicy
  scope: Cluster
  versions:
  - name: v1alpha1
    additionalPrinterColumns:
    - name: Resource
      jsonPath: .spec.resourceName
      type: string
    - name: Replicas
      jsonPath: .spec.replicas
      type: integer
    - name: Share-MiB
      jsonPath: .spec.shareMiB
      type: integer
    - name: Placement
      jsonPath: .spec.placement
      priority: 1
      type: string
    - name: Enforcement
      jsonPath: .spec.enforcement
      priority: 1
      type: string
    - name: Nodes
      jsonPath: .status.nodes
      type: integer
    - name: Devices
      jsonPath: .status.devices
      type: integer
    - name: Shares
      jsonPath: .status.shares
      type: integer
    - name: Ready
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      type: string
    - name: Reason
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      type: string
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
    - name: Message
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
      type: string
    schema:
      openAPIV3Schema:
        description: Says which GPUs or MIG slices several pods may use at once. Shares isolate nothing.
        properties:
          spec:
            description: 'What to share, and in which unit: replicas or shareMiB.'
            properties:
              allowOvercommit:
                default: false
                description: Whether a pod may raise its allowance with the annotation reslice.dev/gpu-memory-limit.
                type: boolean
              allowSplitting:
                default: false
                description: Whether a container's shares of memory may lie on several devices, if none
                  has room for all.
                type: boolean
              devices:
                description: What to share; by default, every GPU whose MIG mode is off. A device must
                  match every field that is set. Where several policies select a device, the oldest applies.
                properties:
                  gpus:
                    description: GPU indices.
                    items:
                      maximum: 63
                      minimum: 0
                      type: integer
                    maxItems: 64
                    minItems: 1
                    type: array
                  models:
                    description: NVML's name or the gpu.product label. Case, spaces, hyphens and a leading
                      NVIDIA do not matter.
                    items:
                      maxLength: 96
                      minLength: 1
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                  profiles:
                    description: Share the slices of these MIG profiles, instead of whole GPUs.
                    items:
                      maxLength: 32
                      pattern: ^[1-9][0-9]?g[.][1-9][0-9]{0,3}gb([+]me|[+]me[.]all|[+]gfx|-me)?$
                      type: string
                    maxItems: 32
                    minItems: 1
                    type: array
                  uuids:
                    description: UUIDs of GPUs. Those of slices do not last, so select slices by profile.
                    items:
                      maxLength: 96
                      pattern: ^GPU-
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                type: object
              enforcement:
                default: Report
                description: Report posts an Event when a container exceeds its memory allowance. Kill
                  also ends its processes.
                enum:
                - Report
                - Kill
                type: string
              gracePeriodSeconds:
                default: 30
                description: For how long a container may exceed its allowance before Kill applies.
                maximum: 86400
                minimum: 0
                type: integer
              nodeSelector:
                description: The nodes on which to share; by default, every GPU node.
                properties:
                  matchExpressions:
                    description: Conditions that a node's labels must all meet.
                    items:
                      description: A condition on one label.
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 317
                          pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                          type: string
                        operator:
                          description: How the label relates to the values.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                            type: string
                          maxItems: 1024
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values; Exists and DoesNotExist take none
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values)
                          > 0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                      type: string
                    description: Labels that a node must have.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be label keys
                      rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                type: object
              placement:
                default: Spread
                description: Spread prefers the emptiest device, and Pack the fullest that has room.
                enum:
                - Spread
                - Pack
                type: string
              replicas:
                description: Time slices per device. A container that asks for several gets as many different
                  devices.
                maximum: 16777216
                minimum: 1
                type: integer
              reservedMiB:
                description: Memory of each device that belongs to no share.
                maximum: 16777216
                minimum: 0
                type: integer
              resourceName:
                default: nvidia.com/gpu.shared
                description: What pods ask for.
                maxLength: 128
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: must not be in kubernetes.io, start with 'requests.' or be nvidia.com/mig-none;
                    use a name such as nvidia.com/gpu-shared
                  rule: '!self.matches(''kubernetes[.]io/|^requests[.]|^nvidia[.]com/mig-none$'')'
              shareMiB:
                description: The memory of one share. A device has as many shares as fit.
                maximum: 16777216
                minimum: 1
                type: integer
            type: object
            x-kubernetes-validations:
            - message: set either replicas or shareMiB
              rule: has(self.replicas) != has(self.shareMiB)
          status:
            description: What the planner makes of the policy.
            properties:
              conditions:
                description: Whether the policy works, and if not, why.
                items:
                  description: One aspect of the policy's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    reason:
                      description: The cause, as one stable word.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    type:
                      description: The aspect, such as Ready or Overlapped.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              devices:
                description: How many GPUs or slices it shares on them.
                type: integer
              nodes:
                description: On how many nodes this policy applies.
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              shares:
                description: How many shares those have in all.
                type: integer
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
