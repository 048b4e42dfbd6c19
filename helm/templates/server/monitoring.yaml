{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "shoal.metadata" (list . "") | fromYaml | merge (pick .Values.serviceMonitor "labels") | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shoal
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  endpoints:
    - port: http
      path: /metrics
      authorization:
        credentials: {name: {{ include "shoal.secretName" . | quote }}, key: metrics_token}
{{- end }}
{{- if (.Values.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "shoal.metadata" (list . "") | fromYaml | merge (pick .Values.prometheusRule "labels") | toYaml | nindent 2 }}
spec:
  groups:
    - name: shoal
      rules:
        - alert: ShoalAutoscalerDown
          expr: max(shoal_autoscaler_up{namespace="{{ .Release.Namespace }}", service="{{ include "shoal.name" . }}"}) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Ray's autoscaler is not at work, so no node will be added or given back.
            description: Run `shoal doctor`. KubeRay does not restart a dead autoscaler until the head's pod is deleted.
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shoal.metadata" (list . "-dashboard") | fromYaml | merge (pick .Values.dashboard "labels") | toYaml | nindent 2 }}
data:
  shoal.json: {{ .Files.Get "dashboards/shoal.json" | quote }}
{{- end }}
