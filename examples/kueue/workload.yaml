# A Workload as Kueue writes it while no node has its slices. reslice carves them before any pod exists.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Workload
metadata: {name: sweep, namespace: research}
spec:
  queueName: gpus
  podSets:
    - name: main
      count: 2
      template:
        spec:
          containers:
            - name: main
              image: busybox
              resources:
                limits: {nvidia.com/mig-1g.10gb: 1}
status:
  conditions:
    - type: QuotaReserved
      status: "False"
      reason: Pending
      message: >-
        couldn't assign flavors to pod set main: topology "racks" doesn't allow to fit any of 2 pod(s)
