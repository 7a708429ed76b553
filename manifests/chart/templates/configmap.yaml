{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if .Values.monitoring.enabled }}
---
apiVersion: v1
data:
  reslice.json: |
    {
      "uid": "reslice",
      "title": "reslice",
      "tags": ["gpu", "mig"],
      "schemaVersion": 39,
      "refresh": "30s",
      "time": {"from": "now-6h", "to": "now"},
      "templating": {"list": [{"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"}]},
      "panels": [
        {
          "id": 1, "type": "stat", "title": "Leading planners",
          "gridPos": {"x": 0, "y": 0, "w": 4, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "color": {"mode": "fixed", "fixedColor": "text"}}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "sum(reslice_leader)", "instant": true}
          ]
        },
        {
          "id": 2, "type": "stat", "title": "Managed nodes",
          "gridPos": {"x": 4, "y": 0, "w": 4, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "color": {"mode": "fixed", "fixedColor": "text"}}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "sum(max by (state) (reslice_managed_nodes))", "instant": true}
          ]
        },
        {
          "id": 3, "type": "stat", "title": "Nodes with a problem",
          "gridPos": {"x": 8, "y": 0, "w": 4, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "color": {"mode": "fixed", "fixedColor": "text"}}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "max(reslice_managed_nodes{state=\"troubled\"})", "instant": true}
          ]
        },
        {
          "id": 4, "type": "stat", "title": "Unhealthy GPUs",
          "gridPos": {"x": 12, "y": 0, "w": 4, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "color": {"mode": "fixed", "fixedColor": "text"}}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "sum(1 - reslice_gpu_healthy)", "instant": true}
          ]
        },
        {
          "id": 5, "type": "stat", "title": "Waiting pods",
          "gridPos": {"x": 16, "y": 0, "w": 4, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "color": {"mode": "fixed", "fixedColor": "text"}}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "sum(max by (reason) (reslice_waiting_pods))", "instant": true}
          ]
        },
        {
          "id": 6, "type": "stat", "title": "MIG compute in use",
          "gridPos": {"x": 20, "y": 0, "w": 4, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "percentunit", "color": {"mode": "fixed", "fixedColor": "text"}}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "max(reslice_mig_compute_slices{state=\"held\"}) / sum(max by (state) (reslice_mig_compute_slices))", "instant": true}
          ]
        },
        {
          "id": 7, "type": "timeseries", "title": "Slices by profile and state",
          "gridPos": {"x": 0, "y": 4, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "max by (profile, state) (reslice_slices)", "legendFormat": "{{ "{{" }}profile}} {{ "{{" }}state}}"}
          ]
        },
        {
          "id": 8, "type": "timeseries", "title": "Waiting pods by reason",
          "gridPos": {"x": 8, "y": 4, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "max by (reason) (reslice_waiting_pods) > 0", "legendFormat": "{{ "{{" }}reason}}"}
          ]
        },
        {
          "id": 9, "type": "timeseries", "title": "Time from pending to bound",
          "gridPos": {"x": 16, "y": 4, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "s", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "histogram_quantile(0.5, sum by (le) (rate(reslice_pod_wait_seconds_bucket[$__rate_interval])))", "legendFormat": "median"},
            {"refId": "B", "expr": "histogram_quantile(0.95, sum by (le) (rate(reslice_pod_wait_seconds_bucket[$__rate_interval])))", "legendFormat": "95th percentile"}
          ]
        },
        {
          "id": 10, "type": "timeseries", "title": "MIG compute slices: held, available, lost to fragmentation",
          "gridPos": {"x": 0, "y": 12, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "max by (state) (reslice_mig_compute_slices)", "legendFormat": "{{ "{{" }}state}}"}
          ]
        },
        {
          "id": 11, "type": "timeseries", "title": "Plan duration",
          "gridPos": {"x": 8, "y": 12, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "s", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "histogram_quantile(0.5, sum by (le) (rate(reslice_plan_duration_seconds_bucket[$__rate_interval])))", "legendFormat": "median"},
            {"refId": "B", "expr": "histogram_quantile(0.95, sum by (le) (rate(reslice_plan_duration_seconds_bucket[$__rate_interval])))", "legendFormat": "95th percentile"}
          ]
        },
        {
          "id": 12, "type": "timeseries", "title": "Evictions in the last hour",
          "gridPos": {"x": 16, "y": 12, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "none", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "sum by (cause) (increase(reslice_evictions_total[1h]))", "legendFormat": "{{ "{{" }}cause}}"}
          ]
        },
        {
          "id": 13, "type": "timeseries", "title": "NVML calls",
          "gridPos": {"x": 0, "y": 20, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "ops", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "sum by (call) (rate(reslice_nvml_calls_total[$__rate_interval]))", "legendFormat": "{{ "{{" }}call}}"}
          ]
        },
        {
          "id": 14, "type": "timeseries", "title": "NVML errors",
          "gridPos": {"x": 8, "y": 20, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "ops", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "sum by (call) (rate(reslice_nvml_errors_total[$__rate_interval]))", "legendFormat": "{{ "{{" }}call}}"}
          ]
        },
        {
          "id": 15, "type": "timeseries", "title": "Longest wait for NVML, top 10 nodes",
          "gridPos": {"x": 16, "y": 20, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "s", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "topk(10, max by (node) (reslice_nvml_wait_seconds))", "legendFormat": "{{ "{{" }}node}}"}
          ]
        },
        {
          "id": 16, "type": "timeseries", "title": "GPU memory, top 10 containers",
          "gridPos": {"x": 0, "y": 28, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "bytes", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "topk(10, sum by (namespace, pod, container) (reslice_container_gpu_memory_bytes))", "legendFormat": "{{ "{{" }}namespace}}/{{ "{{" }}pod}} {{ "{{" }}container}}"}
          ]
        },
        {
          "id": 17, "type": "timeseries", "title": "Use of the memory allowance, top 10 containers",
          "gridPos": {"x": 8, "y": 28, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "percentunit", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "topk(10, reslice_container_gpu_memory_bytes / reslice_container_gpu_memory_allowance_bytes)", "legendFormat": "{{ "{{" }}namespace}}/{{ "{{" }}pod}} {{ "{{" }}container}}"}
          ]
        },
        {
          "id": 18, "type": "timeseries", "title": "Planner memory",
          "gridPos": {"x": 16, "y": 28, "w": 8, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"},
          "fieldConfig": {"defaults": {"unit": "bytes", "min": 0}, "overrides": []},
          "targets": [
            {"refId": "A", "expr": "process_resident_memory_bytes{job=\"reslice-planner\"}", "legendFormat": "{{ "{{" }}instance}}"}
          ]
        }
      ]
    }
kind: ConfigMap
metadata:
  name: reslice-dashboard
  labels:
    grafana_dashboard: '1'
  namespace: reslice-system
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: reslice-geometries
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  namespace: reslice-system
{{- with .Values.geometries }}
data: {{ toJson . }}
{{- end }}
