# No GPU has this profile. `kubectl describe pod typo` shows the nearest real name.
apiVersion: v1
kind: Pod
metadata:
  name: typo
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, "600"]
      resources:
        limits:
          nvidia.com/mig-3g.41gb: 1
