{{- $ray := .Values.ray }}
{{- if not $ray.address }}
{{- $head := dict "root" . "component" "head" "pod" $ray.head.pod "chart" (include "shoal.headOptions" . | fromYaml) }}
{{- $live := dict }}
{{- if .Release.IsUpgrade }}
  {{- range lookup "ray.io/v1" "RayCluster" .Release.Namespace (include "shoal.name" .) | dig "spec" "workerGroupSpecs" list }}
    {{- $_ := set $live .groupName . }}
  {{- end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata: {{- include "shoal.metadata" (list . "") | nindent 2 }}
spec:
  rayVersion: {{ index .Chart.Annotations "shoal/ray-version" | quote }}
  # A change here reaches only new pods, so that no upgrade interrupts a job.
  upgradeStrategy: {type: None}
  authOptions:
    mode: token
    secretName: {{ include "shoal.secretName" . | quote }}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ int $ray.idleTimeoutSeconds }}
    env:
      # Otherwise a pod that is no longer wanted stays pending for an hour, and a machine may be bought for it.
      - {name: RAY_AUTOSCALER_PENDING_NODE_IDLE_TIMEOUT_S, value: {{ dig "pendingTimeoutSeconds" 60 $ray | int | quote }}}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    securityContext: {{- include "shoal.unprivileged" . | nindent 6 }}
    resources:
      requests: {cpu: 100m, memory: 512Mi}
      limits: {cpu: 500m, memory: 1Gi}
  headGroupSpec:
    rayStartParams:
      {{- include "shoal.rayStartParams" . | nindent 6 }}
      num-cpus: "0"
      num-gpus: "0"
      include-dashboard: "false"
    template:
      metadata: {{- include "shoal.podMetadata" $head | nindent 8 }}
      spec:
        {{- include "shoal.podSpec" $head | nindent 8 }}
        containers:
          - name: ray
            {{- include "shoal.container" $head | nindent 12 }}
            ports:
              - {name: gcs-server, containerPort: 6379, protocol: TCP}
            resources: {{- toYaml $ray.head.resources | nindent 14 }}
  workerGroupSpecs:
    {{- range $name, $group := $ray.workers }}
    {{- $chart := include "shoal.workerOptions" $group | fromYaml }}
    {{- $worker := dict "root" $ "component" "worker" "pod" $group.pod "spot" $group.spot "chart" $chart }}
    {{- $resources := dict "cpu" (int $group.cpus | toString) "memory" (printf "%dGi" (int $group.memoryGb)) }}
    {{- with $group.gpus }}
      {{- $_ := set $resources "nvidia.com/gpu" (int . | toString) }}
    {{- end }}
    {{- $resources = merge $resources ($group.resources | default dict) }}
    - groupName: {{ quote $name }}
      minReplicas: {{ int $group.minNodes }}
      maxReplicas: {{ int $group.maxNodes }}
      {{- /*
      The autoscaler writes to this list too, and Kubernetes treats it as one value. With what the autoscaler
      has set, and with the API server's defaults spelled out, a list that is otherwise the same is no change.
      */}}
      {{- pick (get $live $name | default (dict "replicas" (int $group.minNodes))) "replicas" "scaleStrategy" | toYaml | nindent 6 }}
      numOfHosts: 1
      priority: 0
      labels:
        {{- include "shoal.poolLabels" (list $name $group) | fromJson | toYaml | nindent 8 }}
        ray.io/market-type: {{ ternary "spot" "on-demand" ($group.spot | default false) }}
        {{- with $group.gpuType }}
        ray.io/accelerator-type: {{ quote . }}
        {{- end }}
      rayStartParams:
        {{- include "shoal.rayStartParams" . | nindent 8 }}
        num-cpus: {{ int $group.cpus | quote }}
        num-gpus: {{ int $group.gpus | quote }}
      template:
        metadata: {{- include "shoal.podMetadata" $worker | nindent 10 }}
        spec:
          {{- include "shoal.podSpec" $worker | nindent 10 }}
          # Then the pod's first process is one that reaps the orphans of jobs, which `ray start` does not.
          shareProcessNamespace: true
          # Ray drains for its whole time, and needs a little more to stop.
          terminationGracePeriodSeconds: {{ include "shoal.drainSeconds" $group | add 15 }}
          containers:
            - name: ray
              {{- include "shoal.container" $worker | nindent 14 }}
              resources:
                requests: {{- toYaml $resources | nindent 18 }}
                limits: {{- toYaml $resources | nindent 18 }}
    {{- end }}
{{- end }}
