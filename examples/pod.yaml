# An ordinary pod. The resource name is all that reslice needs.
apiVersion: v1
kind: Pod
metadata:
  name: small-job
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, "600"]
      resources:
        limits:
          nvidia.com/mig-1g.10gb: 1
