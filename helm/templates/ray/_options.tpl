{{/* The Ray labels of a worker group's nodes, by which the scheduler asks for more. Takes its name and values. */}}
{{- define "shoal.poolLabels" -}}
{{ merge (dict "shoal/pool" (first .)) ((last .).labels | default dict) | toJson }}
{{- end -}}

{{/* The worker groups, as the scheduler's pools. */}}
{{- define "shoal.pools" -}}
{{- $pools := list -}}
{{- range $name, $group := .Values.ray.workers -}}
  {{- if $group.maxNodes -}}
    {{- $pool := dict
      "name" $name
      "cpus" $group.cpus
      "gpus" (int $group.gpus)
      "memory_gb" $group.memoryGb
      "gpu_type" ($group.gpuType | default nil)
      "labels" (include "shoal.poolLabels" (list $name $group) | fromJson)
      "spot" ($group.spot | default false)
      "max_nodes" $group.maxNodes
    -}}
    {{- $pools = append $pools (merge $pool (pick $group "price")) -}}
  {{- end -}}
{{- end -}}
{{- toJson $pools -}}
{{- end -}}

{{/* Shoal puts nothing large in the object store, which leaves shared memory to the data loaders. */}}
{{- define "shoal.rayStartParams" -}}
object-store-memory: "104857600"
disable-usage-stats: "true"
include-log-monitor: "false"
{{- end -}}

{{- define "shoal.headOptions" -}}
annotations:
  # A lost head sends every job back to its last checkpoint, which no saving of a node is worth.
  cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
  karpenter.sh/do-not-disrupt: "true"
env:
  # Nothing can move off the head, so a drain would only delay its successor.
  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}
{{- end -}}

{{- define "shoal.drainSeconds" -}}
{{ .drainSeconds | default 30 }}
{{- end -}}

{{/* Takes the group's values. */}}
{{- define "shoal.workerOptions" -}}
env:
  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ include "shoal.drainSeconds" . | quote }}}
volumes:
  - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ .memoryGb }}Gi}}
volumeMounts:
  - {name: shared-memory, mountPath: /dev/shm}
{{- if .gpus }}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
{{- end }}
{{- end -}}
