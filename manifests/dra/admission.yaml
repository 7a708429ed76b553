# These confine the rights of rbac.yaml. See docs/security.md.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-agent-pod-retries
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    # Each pair is a map as it would be, and as it is.
    - name: metadata
      expression: "[dyn(object.metadata), dyn(oldObject.metadata)]"
    - name: changed
      expression: >-
        [variables.metadata, variables.metadata.map(m, m.?annotations.orValue({}))].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key])
          + pair[1].filter(key, !(key in pair[0])))
  validations:
    - expression: variables.node != '' && oldObject.spec.?nodeName.orValue('') == variables.node
      reason: Forbidden
      message: the agent may change only the pods of its own node
    - expression: >-
        object.spec == oldObject.spec
        && variables.changed[0].all(key, key in ['annotations', 'managedFields'])
        && variables.changed[1].all(key, key == 'reslice.dev/prepare-again')
      reason: Forbidden
      message: the agent may change nothing of a pod but the annotation reslice.dev/prepare-again
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-agent-pod-retries
spec:
  policyName: reslice-agent-pod-retries
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-agent-slices
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    # The API server allows no change of driver, node or pool.
    - name: spec
      expression: "dyn(request.operation == 'DELETE' ? oldObject : object).spec"
  validations:
    - expression: >-
        variables.node != '' && variables.spec.?nodeName.orValue('') == variables.node
        && variables.spec.driver == 'gpu.nvidia.com'
        && variables.spec.pool.name.startsWith(variables.node + '/')
      reason: Forbidden
      message: the agent may write only the ResourceSlices of gpu.nvidia.com for its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-agent-slices
spec:
  policyName: reslice-agent-slices
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-planner-classes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [deviceclasses]}
  matchConditions:
    - name: planner
      expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-planner'
  validations:
    - expression: >-
        object.metadata.name.endsWith('.reslice.dev') && !has(object.spec.config)
        && dyn(object.spec).?extendedResourceName.orValue('nvidia.com/mig-').startsWith('nvidia.com/mig-')
      reason: Forbidden
      message: the planner may add only classes for the resource names of MIG profiles
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-planner-classes
spec:
  policyName: reslice-planner-classes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reslice-planner-claims
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims]}
  matchConditions:
    - name: planner
      expression: request.userInfo.username == 'system:serviceaccount:reslice-system:reslice-planner'
  variables:
    # As above. The API server itself allows no change of a claim's spec.
    - name: metadata
      expression: "[dyn(object.metadata), dyn(oldObject.metadata)]"
    - name: changed
      expression: >-
        [variables.metadata, variables.metadata.map(m, m.?annotations.orValue({}))].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key])
          + pair[1].filter(key, !(key in pair[0])))
  validations:
    - expression: >-
        variables.changed[0].all(key, key in ['annotations', 'managedFields'])
        && variables.changed[1].all(key, key == 'reslice.dev/pod-ended')
      reason: Forbidden
      message: the planner may change nothing of a claim but the annotation reslice.dev/pod-ended
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-planner-claims
spec:
  policyName: reslice-planner-claims
  validationActions: [Deny]
