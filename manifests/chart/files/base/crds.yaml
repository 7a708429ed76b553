# Generated from reslice.model.policies by `make generate`.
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
  scope: Cluster
  names:
    kind: PartitionPolicy
    plural: partitionpolicies
    singular: partitionpolicy
    categories:
    - reslice
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Nodes
      type: integer
      jsonPath: .status.nodes
    - name: GPUs
      type: integer
      jsonPath: .status.gpus
    - name: MIG-Mode
      type: string
      jsonPath: .spec.migMode
    - name: Dry-Run
      type: boolean
      jsonPath: .spec.dryRun
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Says which GPUs reslice may carve into MIG slices. A node that
          no policy of either kind selects is only observed.
        properties:
          spec:
            description: What may be carved. Every field is optional.
            properties:
              nodeSelector:
                description: The nodes to manage; by default, every GPU node. Where
                  several policies select a node, the oldest applies.
                properties:
                  matchLabels:
                    description: Labels that a node must have.
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                      type: string
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be label keys
                      rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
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
                      - message: In and NotIn need values; Exists and DoesNotExist
                          take none
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                          && size(self.values) > 0)
                    maxItems: 64
                    type: array
                type: object
              gpus:
                description: The indices of the GPUs that may be changed; by default,
                  all. The others are still offered to pods as they are.
                items:
                  maximum: 63
                  minimum: 0
                  type: integer
                maxItems: 64
                minItems: 1
                type: array
                x-kubernetes-list-type: set
              dryRun:
                description: Report what would change, in Events and in this policy's
                  status, and change nothing.
                default: false
                type: boolean
              migMode:
                description: Keep chooses no new MIG mode, but turns MIG back on where
                  a reboot turned it off. Enable turns MIG on for each GPU once it
                  is idle. Auto turns it on and off, as pods ask.
                enum:
                - Keep
                - Enable
                - Auto
                type: string
                default: Keep
              keepReady:
                description: Idle slices to have ready on each node, by profile. Waiting
                  pods outrank them.
                additionalProperties:
                  maximum: 512
                  minimum: 0
                  type: integer
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: keys must be profile names such as 1g.10gb or 1g.10gb+me
                  rule: self.all(key, key.matches('^[1-9][0-9]?g[.][1-9][0-9]{0,3}gb([+]me|[+]me[.]all|[+]gfx|-me)?$'))
              ordered:
                description: Also decide which waiting pod goes next. This needs the
                  webhook, which gates GPU pods.
                default: false
                type: boolean
              eviction:
                description: Preempt evicts pods of lower priority to open a place.
                  Defragment also moves pods that have the annotation reslice.dev/movable.
                enum:
                - Never
                - Preempt
                - Defragment
                type: string
                default: Never
            type: object
            default: {}
          status:
            description: What the planner makes of the policy.
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              nodes:
                description: How many nodes this policy manages.
                type: integer
              gpus:
                description: How many GPUs with MIG support it covers on them.
                type: integer
              wouldChange:
                description: Under dryRun, the first changes that would be made.
                items:
                  type: string
                type: array
              conditions:
                description: Whether the policy works, and if not, why.
                items:
                  description: One aspect of the policy's state.
                  properties:
                    type:
                      description: The aspect, such as Ready or Overlapped.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one stable word.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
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
            type: object
        type: object
---
# Generated from reslice.model.sharing by `make generate`.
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
  scope: Cluster
  names:
    kind: SharingPolicy
    plural: sharingpolicies
    singular: sharingpolicy
    categories:
    - reslice
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Resource
      type: string
      jsonPath: .spec.resourceName
    - name: Replicas
      type: integer
      jsonPath: .spec.replicas
    - name: Share-MiB
      type: integer
      jsonPath: .spec.shareMiB
    - name: Placement
      type: string
      jsonPath: .spec.placement
      priority: 1
    - name: Enforcement
      type: string
      jsonPath: .spec.enforcement
      priority: 1
    - name: Nodes
      type: integer
      jsonPath: .status.nodes
    - name: Devices
      type: integer
      jsonPath: .status.devices
    - name: Shares
      type: integer
      jsonPath: .status.shares
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Says which GPUs or MIG slices several pods may use at once. Shares
          isolate nothing.
        properties:
          spec:
            description: 'What to share, and in which unit: replicas or shareMiB.'
            properties:
              resourceName:
                description: What pods ask for.
                default: nvidia.com/gpu.shared
                maxLength: 128
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: must not be in kubernetes.io, start with 'requests.' or
                    be nvidia.com/mig-none; use a name such as nvidia.com/gpu-shared
                  rule: '!self.matches(''kubernetes[.]io/|^requests[.]|^nvidia[.]com/mig-none$'')'
              replicas:
                description: Time slices per device. A container that asks for several
                  gets as many different devices.
                maximum: 16777216
                minimum: 1
                type: integer
              shareMiB:
                description: The memory of one share. A device has as many shares
                  as fit.
                maximum: 16777216
                minimum: 1
                type: integer
              reservedMiB:
                description: Memory of each device that belongs to no share.
                maximum: 16777216
                minimum: 0
                type: integer
              placement:
                description: Spread prefers the emptiest device, and Pack the fullest
                  that has room.
                enum:
                - Spread
                - Pack
                type: string
                default: Spread
              allowSplitting:
                description: Whether a container's shares of memory may lie on several
                  devices, if none has room for all.
                default: false
                type: boolean
              enforcement:
                description: Report posts an Event when a container exceeds its memory
                  allowance. Kill also ends its processes.
                enum:
                - Report
                - Kill
                type: string
                default: Report
              gracePeriodSeconds:
                description: For how long a container may exceed its allowance before
                  Kill applies.
                default: 30
                maximum: 86400
                minimum: 0
                type: integer
              allowOvercommit:
                description: Whether a pod may raise its allowance with the annotation
                  reslice.dev/gpu-memory-limit.
                default: false
                type: boolean
              nodeSelector:
                description: The nodes on which to share; by default, every GPU node.
                properties:
                  matchLabels:
                    description: Labels that a node must have.
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                      type: string
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be label keys
                      rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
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
                      - message: In and NotIn need values; Exists and DoesNotExist
                          take none
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                          && size(self.values) > 0)
                    maxItems: 64
                    type: array
                type: object
              devices:
                description: What to share; by default, every GPU whose MIG mode is
                  off. A device must match every field that is set. Where several
                  policies select a device, the oldest applies.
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
                    description: NVML's name or the gpu.product label. Case, spaces,
                      hyphens and a leading NVIDIA do not matter.
                    items:
                      maxLength: 96
                      minLength: 1
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                  uuids:
                    description: UUIDs of GPUs. Those of slices do not last, so select
                      slices by profile.
                    items:
                      maxLength: 96
                      pattern: ^GPU-
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                  profiles:
                    description: Share the slices of these MIG profiles, instead of
                      whole GPUs.
                    items:
                      maxLength: 32
                      pattern: ^[1-9][0-9]?g[.][1-9][0-9]{0,3}gb([+]me|[+]me[.]all|[+]gfx|-me)?$
                      type: string
                    maxItems: 32
                    minItems: 1
                    type: array
                type: object
            type: object
            x-kubernetes-validations:
            - message: set either replicas or shareMiB
              rule: has(self.replicas) != has(self.shareMiB)
          status:
            description: What the planner makes of the policy.
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              nodes:
                description: On how many nodes this policy applies.
                type: integer
              devices:
                description: How many GPUs or slices it shares on them.
                type: integer
              shares:
                description: How many shares those have in all.
                type: integer
              conditions:
                description: Whether the policy works, and if not, why.
                items:
                  description: One aspect of the policy's state.
                  properties:
                    type:
                      description: The aspect, such as Ready or Overlapped.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one stable word.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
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
            type: object
        required:
        - spec
        type: object
