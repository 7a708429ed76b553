# The agent has its metrics port in the base.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reslice-planner
  namespace: reslice-system
spec:
  template:
    spec:
      containers:
        - name: planner
          env:
            - {name: RESLICE_METRICS_ADDRESS, value: ":8082"}
          ports:
            - {name: metrics, containerPort: 8082}
