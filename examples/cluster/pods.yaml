# Four pods that run, and four that wait: reslice explain finetune -f examples/cluster
apiVersion: v1
kind: Pod
metadata: {name: notebook, namespace: research}
spec:
  nodeName: hopper
  containers:
    - {name: main, image: ubuntu, resources: {limits: {nvidia.com/mig-1g.10gb: 1}}}
---
apiVersion: v1
kind: Pod
metadata: {name: api, namespace: serving}
spec:
  nodeName: hopper
  containers:
    - {name: main, image: ubuntu, resources: {limits: {nvidia.com/mig-2g.20gb: 1}}}
---
apiVersion: v1
kind: Pod
metadata: {name: embed, namespace: serving}
spec:
  nodeName: hopper
  containers:
    - {name: main, image: ubuntu, resources: {limits: {nvidia.com/mig-1g.10gb: 1}}}
---
apiVersion: v1
kind: Pod
metadata: {name: speech, namespace: serving}
spec:
  nodeName: ampere
  containers:
    - {name: main, image: ubuntu, resources: {limits: {nvidia.com/mig-1g.6gb: 1}}}
---
apiVersion: v1
kind: Pod
metadata: {name: train, namespace: research}
spec:
  containers:
    - {name: main, image: ubuntu, resources: {limits: {nvidia.com/mig-3g.40gb: 1}}}
---
apiVersion: v1
kind: Pod
metadata: {name: finetune, namespace: research}
spec:
  containers:
    - {name: main, image: ubuntu, resources: {limits: {nvidia.com/mig-4g.40gb: 1}}}
---
apiVersion: v1
kind: Pod
metadata: {name: rank, namespace: serving}
spec:
  containers:
    - {name: main, image: ubuntu, resources: {limits: {nvidia.com/mig-2g.20gb: 1}}}
---
apiVersion: v1
kind: Pod
metadata: {name: ocr, namespace: serving}
spec:
  containers:
    - {name: main, image: ubuntu, resources: {limits: {nvidia.com/mig-2g.12gb: 1}}}
