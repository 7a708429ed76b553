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
