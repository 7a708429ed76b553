{{- /* Generated from the kustomize manifests by `make generate`. */}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-agent-events
spec:
  failurePolicy: Fail
  matchConditions:
  - name: agent
    expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-agent'
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      resources:
      - events
  validations:
  - expression: variables.node != ''
    message: the agent's token names no node; it needs the token of a pod on that node
    reason: Forbidden
  - expression: variables.events.all(event, event.?involvedObject.?kind.orValue('') == 'Pod')
    message: the agent may write only Events about pods
    reason: Forbidden
  - expression: variables.events.all(event, event.?source.?host.orValue('') == variables.node)
    messageExpression: '''the agent may write only Events whose source.host is '' + variables.node'
    reason: Forbidden
  variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
  - name: events
    expression: 'request.operation == ''CREATE'' ? [dyn(object)] : [dyn(object), dyn(oldObject)]'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-agent-node
spec:
  failurePolicy: Fail
  matchConditions:
  - name: agent
    expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-agent'
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - UPDATE
      resources:
      - nodes
      - nodes/status
  validations:
  - expression: variables.node != ''
    message: the agent's token names no node; it needs the token of a pod on that node
    reason: Forbidden
  - expression: object.metadata.name == variables.node
    messageExpression: '''the agent of '' + variables.node + '' may change only its own Node'''
    reason: Forbidden
  - expression: size(variables.foreignFields) == 0
    messageExpression: '''the agent may not change '' + variables.foreignFields[0]'
    reason: Forbidden
  - expression: size(variables.foreignAnnotations) == 0
    messageExpression: '''the agent may not change the annotation '' + variables.foreignAnnotations[0]'
    reason: Forbidden
  - expression: size(variables.foreignLabels) == 0
    messageExpression: '''the agent may not make this change to the label '' + variables.foreignLabels[0]'
    reason: Forbidden
  - expression: size(variables.foreignResources) == 0
    messageExpression: '''the agent may not change the resource '' + variables.foreignResources[0]'
    reason: Forbidden
  variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
  - name: metadata
    expression: '[dyn(object.metadata), dyn(oldObject.metadata)]'
  - name: status
    expression: '[dyn(object.status), dyn(oldObject.status)]'
  - name: annotations
    expression: variables.metadata.map(m, m.?annotations.orValue({}))
  - name: labels
    expression: variables.metadata.map(m, m.?labels.orValue({}))
  - name: counts
    expression: '[''capacity'', ''allocatable''].map(field, variables.status.map(s, s[?field].orValue({})))'
  - name: changed
    expression: |-
      ([variables.metadata, variables.status, variables.annotations] + variables.counts

        + [variables.labels]).map(pair,
        pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key])
        + pair[1].filter(key, !(key in pair[0])))
  - name: foreignFields
    expression: |-
      variables.changed[0].filter(key, !(key in ['annotations', 'labels', 'managedFields']))

        .map(key, 'metadata.' + key)
      + variables.changed[1].filter(key, !(key in ['capacity', 'allocatable']))

        .map(key, 'status.' + key)
      + (object.spec == oldObject.spec ? [] : ['spec'])
  - name: foreignAnnotations
    expression: |-
      variables.changed[2].filter(key,

        key != 'reslice.dev/hardware' && !key.startsWith('reslice.dev/status-'))
  - name: foreignLabels
    expression: |-
      variables.changed[5].filter(key,

        !(key in ['dcgm-exporter', 'dcgm', 'nvsm']
            .map(client, 'nvidia.com/gpu.deploy.' + client))
        || !variables.labels.all(labels, key in labels && labels[key] in ['true', 'paused-by-reslice']))
  - name: sharedResources
    expression: variables.annotations[1][?'reslice.dev/spec-shared-resources'].orValue('').split(',')
  - name: foreignResources
    expression: |-
      (variables.changed[3] + variables.changed[4]).filter(name,

        name != 'nvidia.com/gpu' && !name.startsWith('nvidia.com/mig-')
        && !(name.contains('/') && name in variables.sharedResources))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-agent-own-pods
spec:
  failurePolicy: Fail
  matchConditions:
  - name: agent
    expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-agent'
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      - DELETE
      resources:
      - pods
  validations:
  - expression: variables.node != ''
    message: the agent's token names no node; it needs the token of a pod on that node
    reason: Forbidden
  - expression: '''reslice.dev/placeholder'' in variables.pod.metadata.?labels.orValue({})'
    message: the agent may create and delete only pods with the label reslice.dev/placeholder
    reason: Forbidden
  - expression: |-
      variables.pod.spec.?affinity.orValue({}) == {'nodeAffinity': {

        'requiredDuringSchedulingIgnoredDuringExecution': {'nodeSelectorTerms': [{'matchFields': [
          {'key': dyn('metadata.name'), 'operator': dyn('In'), 'values': dyn([variables.node])}
        ]}]}}}
      && variables.pod.metadata.?ownerReferences.orValue([]).all(owner,

        [owner.apiVersion, owner.kind, owner.name] == ['v1', 'Node', variables.node]
        && size(owner) == 4)
    messageExpression: '''the agent of '' + variables.node + '' may create and delete only pods whose
      affinity and owner name that Node alone'''
    reason: Forbidden
  variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
  - name: pod
    expression: 'dyn(request.operation == ''CREATE'' ? object : oldObject)'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-agent-placeholder-shape
spec:
  failurePolicy: Fail
  matchConditions:
  - name: agent
    expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-agent'
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      resources:
      - pods
  validations:
  - expression: |-
      variables.fixedContext.all(key,

        key in variables.context && variables.context[key] == variables.fixedContext[key])
      && variables.context.?runAsUser.orValue(1) != 0 && variables.podContext.?seccompProfile.?type.orValue('RuntimeDefault') == 'RuntimeDefault'
    message: a placeholder has the fixed, unprivileged securityContext
    reason: Forbidden
  - expression: size(variables.extras) == 0
    messageExpression: '''a placeholder may not have '' + variables.extras[0]'
    reason: Forbidden
  - expression: variables.metadata.name.startsWith('reslice-placeholder-')
    message: a placeholder's name starts with reslice-placeholder-
    reason: Forbidden
  - expression: size(variables.spec.containers) == 1 && size(variables.devices) > 0
    message: a placeholder has one container, which asks for GPUs, slices or shares
    reason: Forbidden
  - expression: variables.spec.?serviceAccountName.orValue('default') == 'default' && !variables.spec.?automountServiceAccountToken.orValue(true)
    message: a placeholder has the ServiceAccount default, and no token
    reason: Forbidden
  - expression: |-
      variables.spec.?volumes.orValue([]) == [{'name': dyn('absent'),

        'configMap': dyn({'name': dyn('reslice-never-create-this'), 'defaultMode': dyn(420)})}]
      && variables.container.?volumeMounts.orValue([]) == [{'name': 'absent', 'mountPath': '/absent'}]
    message: a placeholder mounts only the missing ConfigMap reslice-never-create-this, so that it cannot
      start
    reason: Forbidden
  - expression: variables.spec.?priorityClassName.orValue('') == 'reslice-placeholder' && variables.spec.?preemptionPolicy.orValue('')
      == 'Never'
    message: a placeholder has the PriorityClass reslice-placeholder, and preempts no pod
    reason: Forbidden
  - expression: variables.spec.restartPolicy == 'Never' && variables.spec.terminationGracePeriodSeconds
      <= 30
    message: a placeholder is never restarted, and ends within 30 s of its deletion
    reason: Forbidden
  variables:
  - name: alsoAllowed
    expression: '[''annotation kubernetes.io/limit-ranger'']'
  - name: addedByPlatforms
    expression: |-
      ['annotation openshift.io/scc', 'annotation security.openshift.io/validated-scc-subject-type',

        'annotation seccomp.security.alpha.kubernetes.io/pod',
        'spec.securityContext.fsGroup', 'spec.securityContext.supplementalGroups',
        'spec.securityContext.seLinuxOptions.level', 'container.securityContext.runAsUser',
        'label yunikorn.apache.org/app-id', 'label applicationId',
        'label queue', 'label disableStateAware',
        'annotation yunikorn.apache.org/user.info', 'annotation yunikorn.apache.org/allow-preemption']
  - name: metadata
    expression: dyn(object.metadata)
  - name: spec
    expression: dyn(object.spec)
  - name: container
    expression: variables.spec.containers[0]
  - name: podContext
    expression: variables.spec.?securityContext.orValue({})
  - name: context
    expression: variables.container.?securityContext.orValue({})
  - name: fixedContext
    expression: |-
      {'allowPrivilegeEscalation': dyn(false), 'capabilities': dyn({'drop': ['ALL']}),

        'readOnlyRootFilesystem': dyn(true), 'runAsNonRoot': dyn(true),
        'seccompProfile': dyn({'type': 'RuntimeDefault'})}
  - name: resources
    expression: |-
      ['limits', 'requests'].map(field,

        variables.container.resources[?field].orValue({}).map(name, name))
  - name: devices
    expression: variables.resources[0].filter(name, name.contains('/') && !name.contains('kubernetes.io/'))
  - name: extras
    expression: |-
      (variables.metadata.filter(key, !(key in [

          'name', 'generateName', 'namespace', 'labels', 'annotations', 'ownerReferences',
          'uid', 'creationTimestamp', 'generation', 'managedFields'
        ])).map(key, 'metadata.' + key)
      + variables.metadata.?labels.orValue({}).filter(key, key != 'reslice.dev/placeholder')

        .map(key, 'label ' + key)
      + variables.metadata.?annotations.orValue({}).map(key, 'annotation ' + key) + variables.spec.filter(key, !(key in [

          'affinity', 'tolerations', 'priorityClassName', 'restartPolicy', 'volumes',
          'activeDeadlineSeconds', 'terminationGracePeriodSeconds', 'enableServiceLinks',
          'automountServiceAccountToken', 'imagePullSecrets', 'containers',
          'dnsPolicy', 'schedulerName', 'securityContext', 'serviceAccount', 'serviceAccountName',
          'priority', 'preemptionPolicy', 'nodeSelector', 'runtimeClassName', 'overhead'
        ])).map(key, 'spec.' + key)
      + variables.podContext.filter(key, !(key in ['seLinuxOptions', 'seccompProfile']))

        .map(key, 'spec.securityContext.' + key)
      + variables.podContext.?seLinuxOptions.orValue({})

        .map(key, 'spec.securityContext.seLinuxOptions.' + key)
      + variables.context.filter(key, !(key in variables.fixedContext))

        .map(key, 'container.securityContext.' + key)
      + variables.spec.?imagePullSecrets.orValue([]).map(secret, secret.?name.orValue(''))

        .filter(name, name != 'reslice_cannot_exist').map(name, 'pull secret ' + name)
      + variables.container.filter(key, !(key in [

          'name', 'image', 'imagePullPolicy', 'resources', 'volumeMounts', 'securityContext',
          'terminationMessagePath', 'terminationMessagePolicy', 'resizePolicy'
        ])).map(key, 'container.' + key)
      + (variables.resources[0] + variables.resources[1]).filter(name,

          !(name in ['cpu', 'memory', 'ephemeral-storage'])
          && !(name in variables.devices)).map(name, 'resource ' + name)
      ).filter(extra, !(extra in variables.alsoAllowed) && !(extra in variables.addedByPlatforms))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-never-create-this
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: reslice-system
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      resourceNames:
      - reslice-never-create-this
      resources:
      - configmaps
  validations:
  - expression: 'false'
    message: this ConfigMap is missing on purpose, so that reslice's placeholder pods cannot start
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-planner-pods
spec:
  failurePolicy: Fail
  matchConditions:
  - name: planner
    expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-planner'
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - UPDATE
      resources:
      - pods
  validations:
  - expression: size(variables.foreignFields) == 0
    messageExpression: '''the planner may not change spec.'' + variables.foreignFields[0]'
    reason: Forbidden
  - expression: variables.otherGates[0] == variables.otherGates[1]
    message: the planner may remove no gate but reslice.dev/placement
    reason: Forbidden
  variables:
  - name: specs
    expression: '[dyn(object.spec), dyn(oldObject.spec)]'
  - name: foreignFields
    expression: |-
      (variables.specs[0].filter(key,

          !(key in variables.specs[1]) || variables.specs[0][key] != variables.specs[1][key])
        + variables.specs[1].filter(key, !(key in variables.specs[0]))
      ).filter(key, !(key in ['schedulingGates', 'affinity']))
  - name: otherGates
    expression: |-
      variables.specs.map(spec,

        spec.?schedulingGates.orValue([]).filter(gate, gate.name != 'reslice.dev/placement'))
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-pod-annotations
spec:
  failurePolicy: Fail
  matchConditions:
  - name: not-the-planner
    expression: request.userInfo.username != 'system:serviceaccount:reslice-system:reslice-planner'
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - UPDATE
      resources:
      - pods
      - pods/status
  validations:
  - expression: size(variables.changed) == 0
    messageExpression: '''only the planner of reslice may change the annotation '' + variables.changed[0]'
    reason: Forbidden
  variables:
  - name: changed
    expression: |-
      ['reslice.dev/request', 'reslice.dev/assignment'].filter(key,

        object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
{{- end }}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-webhook-configuration
spec:
  failurePolicy: Fail
  matchConditions:
  - name: webhook
    expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-webhook'
  matchConstraints:
    resourceRules:
    - apiGroups:
      - admissionregistration.k8s.io
      apiVersions:
      - v1
      operations:
      - UPDATE
      resources:
      - mutatingwebhookconfigurations
  validations:
  - expression: variables.webhooks.all(all, size(all) == 1) && variables.changed[0].all(key, key in ['managedFields',
      'generation']) && variables.changed[1].all(key, key == 'clientConfig') && variables.changed[2].all(key,
      key == 'caBundle')
    message: the webhook may change only the caBundle of its configuration
    reason: Forbidden
  variables:
  - name: webhooks
    expression: '[dyn(object).webhooks, dyn(oldObject).webhooks]'
  - name: changed
    expression: |-
      [[dyn(object.metadata), dyn(oldObject.metadata)], variables.webhooks.map(all, all[0]),

        variables.webhooks.map(all, all[0].clientConfig)]
        .map(pair, pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key])
          + pair[1].filter(key, !(key in pair[0])))
{{- end }}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-webhook-pods
spec:
  failurePolicy: Fail
  matchConditions:
  - name: webhook
    expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-webhook'
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - UPDATE
      resources:
      - pods
  validations:
  - expression: |-
      variables.changed[0].all(key, key in ['managedFields', 'generation', 'annotations']) && variables.changed[2].all(key,

        key in ['openshift.io/scc', 'security.openshift.io/validated-scc-subject-type'])
      && variables.changed[1].all(key, key == 'schedulingGates') && object.spec.?schedulingGates.orValue([]).map(gate, gate.name)

        == oldObject.spec.?schedulingGates.orValue([]).map(gate, gate.name)
          .filter(name, name != 'reslice.dev/placement')
    message: the webhook may only remove the gate reslice.dev/placement from a pod
    reason: Forbidden
  variables:
  - name: changed
    expression: |-
      [[dyn(object.metadata), dyn(oldObject.metadata)], [dyn(object.spec), dyn(oldObject.spec)],

        [dyn(object.metadata), dyn(oldObject.metadata)].map(m, m.?annotations.orValue({}))]
        .map(pair, pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key])
          + pair[1].filter(key, !(key in pair[0])))
{{- end }}
