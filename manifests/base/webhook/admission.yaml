# The agent gives a pod the devices and limits that these annotations name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-pod-annotations
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to the status can change metadata too.
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  matchConditions:
    - name: not-the-planner
      expression: request.userInfo.username != 'system:serviceaccount:reslice-system:reslice-planner'
  variables:
    - name: changed
      expression: >-
        ['reslice.dev/request', 'reslice.dev/assignment'].filter(key,
          object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
  validations:
    - expression: size(variables.changed) == 0
      reason: Forbidden
      messageExpression: "'only the planner of reslice may change the annotation ' + variables.changed[0]"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-pod-annotations
spec:
  policyName: reslice-pod-annotations
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-webhook-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: webhook
      expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-webhook'
  variables:
    # Each pair is a map as it would be, and as it is.
    - name: changed
      expression: >-
        [[dyn(object.metadata), dyn(oldObject.metadata)], [dyn(object.spec), dyn(oldObject.spec)],
          [dyn(object.metadata), dyn(oldObject.metadata)].map(m, m.?annotations.orValue({}))]
          .map(pair, pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key])
            + pair[1].filter(key, !(key in pair[0])))
  validations:
    # OpenShift writes its two annotations anew whenever a pod's spec changes.
    - expression: >-
        variables.changed[0].all(key, key in ['managedFields', 'generation', 'annotations'])
        && variables.changed[2].all(key,
          key in ['openshift.io/scc', 'security.openshift.io/validated-scc-subject-type'])
        && variables.changed[1].all(key, key == 'schedulingGates')
        && object.spec.?schedulingGates.orValue([]).map(gate, gate.name)
          == oldObject.spec.?schedulingGates.orValue([]).map(gate, gate.name)
            .filter(name, name != 'reslice.dev/placement')
      reason: Forbidden
      message: the webhook may only remove the gate reslice.dev/placement from a pod
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-webhook-pods
spec:
  policyName: reslice-webhook-pods
  validationActions: [Deny]
---
# With other rules, the webhook could read and rewrite any object of the cluster.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-webhook-configuration
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [mutatingwebhookconfigurations]
  matchConditions:
    - name: webhook
      expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-webhook'
  variables:
    - name: webhooks
      expression: "[dyn(object).webhooks, dyn(oldObject).webhooks]"
    # Each webhook as it would be, and as it is.
    - name: pairs
      expression: "[0, 1].filter(at, at < size(oldObject.webhooks)).map(at, variables.webhooks.map(all, all[at]))"
    - name: changed
      expression: >-
        [[[dyn(object.metadata), dyn(oldObject.metadata)]], variables.pairs,
          variables.pairs.map(pair, pair.map(webhook, webhook.clientConfig))]
          .map(pairs, pairs.map(pair,
            pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key])
            + pair[1].filter(key, !(key in pair[0]))))
  validations:
    - expression: >-
        size(variables.webhooks[0]) == size(variables.webhooks[1])
        && size(variables.webhooks[0]) == size(variables.pairs)
        && variables.changed[0][0].all(key, key in ['managedFields', 'generation'])
        && variables.changed[1].all(keys, keys.all(key, key == 'clientConfig'))
        && variables.changed[2].all(keys, keys.all(key, key == 'caBundle'))
      reason: Forbidden
      message: the webhook may change only the caBundle of its configuration
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-webhook-configuration
spec:
  policyName: reslice-webhook-configuration
  validationActions: [Deny]
