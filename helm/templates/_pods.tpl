{{/*
What all pods have in common. The templates here take one dict:

  root       the chart's root
  component  server, head, worker or client
  pod        the component's own `pod` values, if it has any
  spot       whether the pod belongs on spot nodes
  chart      what the chart itself adds, in the form of `pod` values
*/}}

{{/* The chart's options, then those for every pod, then the component's. Lists are joined, and maps merged. */}}
{{- define "shoal.podOptions" -}}
{{- $layers := list (include "shoal.storageOptions" . | fromYaml) (include "shoal.marketOptions" . | fromYaml) -}}
{{- $options := dict -}}
{{- range concat $layers (list .chart .root.Values.pod (.pod | default dict)) -}}
  {{- range $key, $value := deepCopy . -}}
    {{- if kindIs "slice" $value -}}
      {{- $value = concat (get $options $key | default list) $value -}}
    {{- end -}}
    {{- $options = mergeOverwrite $options (dict $key $value) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $options -}}
{{- end -}}

{{/* Everyone but a client reaches the storage, at the same URL or path. */}}
{{- define "shoal.storageOptions" -}}
{{- $storage := .root.Values.storage -}}
{{- $name := include "shoal.name" .root -}}
{{- if ne .component "client" }}
{{- with $storage.secret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
{{- if not $storage.url }}
volumes:
  - name: storage
    persistentVolumeClaim: {claimName: {{ $storage.volume.existingClaim | default (print $name "-storage") | quote }}}
volumeMounts:
  - {name: storage, mountPath: /var/lib/shoal/storage}
{{- if eq $storage.volume.accessMode "ReadWriteOnce" }}
# Only one node can mount the volume. The first of these pods chooses which.
labels:
  shoal/storage: {{ $name }}
affinity:
  podAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels: {shoal/storage: {{ $name }}}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Keeps a pod on spot nodes or off them, by the labels that the clouds give those. */}}
{{- define "shoal.marketOptions" -}}
{{- $spotLabels := dict
  "eks.amazonaws.com/capacityType" "SPOT"
  "karpenter.sh/capacity-type" "spot"
  "cloud.google.com/gke-spot" "true"
  "kubernetes.azure.com/scalesetpriority" "spot"
-}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        {{- if .spot }}
        {{- range $key, $value := $spotLabels }}
        - matchExpressions:
            - {key: {{ $key }}, operator: In, values: [{{ quote $value }}]}
        {{- end }}
        {{- else }}
        - matchExpressions:
            {{- range $key, $value := $spotLabels }}
            - {key: {{ $key }}, operator: NotIn, values: [{{ quote $value }}]}
            {{- end }}
        {{- end }}
{{- if .spot }}
tolerations:
  - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
  - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
{{- end }}
{{- end -}}

{{- define "shoal.podMetadata" -}}
{{- $options := include "shoal.podOptions" . | fromYaml -}}
{{- $selector := include "shoal.selector" (list .root .component) | fromYaml -}}
{{- pick $options "labels" "annotations" | merge (dict "labels" $selector) | toYaml -}}
{{- end -}}

{{/* A pod's spec, but for its containers. */}}
{{- define "shoal.podSpec" -}}
{{- $options := include "shoal.podOptions" . | fromYaml -}}
{{- $isHead := eq .component "head" -}}
serviceAccountName: {{ $options.serviceAccountName | default (print (include "shoal.name" .root) (ternary "-head" "" $isHead)) | quote }}
{{- /* Only Ray's autoscaler talks to Kubernetes. */}}
automountServiceAccountToken: {{ $isHead }}
{{- /* Their variables would be named SHOAL_* and RAY_*, like settings. */}}
enableServiceLinks: false
securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{ pick $options "affinity" "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" "volumes" | toYaml }}
{{- end -}}

{{/* A container, but for its name, command, ports, probes and resources. */}}
{{- define "shoal.container" -}}
{{- $options := include "shoal.podOptions" . | fromYaml -}}
{{- $runsJobs := has .component (list "head" "worker") -}}
image: {{ ternary .root.Values.ray.image "" $runsJobs | default (include "shoal.image" .root) | quote }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
securityContext:
  {{- include "shoal.unprivileged" . | nindent 2 }}
  readOnlyRootFilesystem: {{ not $runsJobs }}
{{- /* Kubernetes refuses a variable that is named twice, so the last one wins here. */}}
{{- $env := list }}
{{- $seen := list }}
{{- range reverse $options.env }}
  {{- if not (has .name $seen) }}
    {{- $env = prepend $env . }}
    {{- $seen = append $seen .name }}
  {{- end }}
{{- end }}
{{ pick (set $options "env" $env) "env" "envFrom" "volumeMounts" | toYaml }}
{{- end -}}

{{- define "shoal.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]{{ if and (eq (toString .component) "worker") .root.Values.ray.allowPtrace }}, add: [SYS_PTRACE]{{ end }}}
{{- end -}}

{{/* A pod that runs a client's command as the admin. Takes the root, the `command`, and maybe a `configMap`. */}}
{{- define "shoal.clientPodSpec" -}}
{{- $pod := dict "root" .root "component" "client" "chart" (include "shoal.clientOptions" . | fromYaml) -}}
restartPolicy: Never
{{ include "shoal.podSpec" $pod }}
containers:
  - name: shoal
    {{- include "shoal.container" $pod | nindent 4 }}
    command: {{ toJson .command }}
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {cpu: "1", memory: 256Mi}
{{- end -}}

{{- define "shoal.clientPodMetadata" -}}
{{ include "shoal.podMetadata" (dict "root" . "component" "client" "chart" dict) }}
{{- end -}}

{{- define "shoal.clientOptions" -}}
env:
  - {name: SHOAL_URL, value: "http://{{ include "shoal.name" .root }}.{{ .root.Release.Namespace }}.svc:8470"}
  - name: SHOAL_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "shoal.secretName" .root | quote }}, key: admin_token}
{{- with .configMap }}
volumes:
  - {name: files, configMap: {name: {{ . }}}}
volumeMounts:
  - {name: files, mountPath: /etc/shoal}
{{- end }}
{{- end -}}
