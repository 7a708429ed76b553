{{- range $folder := ternary (list "base" "dra") (list "base") .Values.dra.enabled }}
{{- $daemonSet := $.Files.Get (printf "files/%s/agent.yaml" $folder) | fromYaml }}
{{- $pod := $daemonSet.spec.template.spec }}
{{- $agent := first $pod.containers }}

{{- /* As dra/other-agent.yaml. */}}
{{- if and $.Values.dra.enabled (eq $folder "base") }}
  {{- $notDra := ($.Files.Get "files/dra/other-agent.yaml" | fromYamlArray | first).value }}
  {{- range $pod.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms }}
    {{- $_ := set . "matchExpressions" (append .matchExpressions $notDra) }}
  {{- end }}
{{- end }}

{{- /* As the component kubelet-dir. */}}
{{- range $pod.volumes }}
  {{- if eq .name "pod-resources" }}
    {{- $_ := set .hostPath "path" (print $.Values.kubelet.dir "/pod-resources" | clean) }}
  {{- else if eq .name "plugins-registry" }}
    {{- $_ := set .hostPath "path" (print $.Values.kubelet.dir "/plugins_registry" | clean) }}
  {{- else if eq .name "device-plugins" }}
    {{- $_ := set .hostPath "path" (clean $.Values.kubelet.devicePluginsDir) }}
  {{- end }}
{{- end }}

{{- /* As the overlay gpu-operator, and then the component driver-root. Each mounts the driver's parent folder. */}}
{{- $hostPath := "" }}
{{- $mountPath := "" }}
{{- if eq $.Values.driver.source "gpu-operator" }}
  {{- $patch := $.Files.Get "files/overlays/gpu-operator/agent.yaml" | fromYaml }}
  {{- range (first $patch.spec.template.spec.containers).env }}
    {{- include "reslice.setEnv" (list $agent (dict .name .value)) }}
  {{- end }}
  {{- $hostPath = "/run/nvidia" }}
  {{- $mountPath = "/run/nvidia" }}
{{- end }}
{{- with $.Values.driver.root }}
  {{- $hostPath = clean . | dir }}
  {{- $mountPath = "/driver-parent" }}
  {{- $env := dict "RESLICE_HOST_DRIVER_ROOT" (clean .) "RESLICE_DRIVER_ROOT" (print $mountPath "/" (base .)) }}
  {{- include "reslice.setEnv" (list $agent $env) }}
{{- end }}
{{- if $hostPath }}
  {{- $volume := dict "name" "driver" "hostPath" (dict "path" $hostPath "type" "DirectoryOrCreate") }}
  {{- $mount := dict "name" "driver" "mountPath" $mountPath "mountPropagation" "HostToContainer" }}
  {{- $_ := set $pod "volumes" (append $pod.volumes $volume) }}
  {{- $_ := set $agent "volumeMounts" (append $agent.volumeMounts $mount) }}
{{- end }}

{{- include "reslice.workload" (list $ $daemonSet $.Values.agent) }}
{{- end }}
