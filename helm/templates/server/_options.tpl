{{- define "shoal.replicas" -}}
{{ kindIs "invalid" .Values.server.replicas | ternary (empty .Values.database.secret.name | ternary 1 2) .Values.server.replicas }}
{{- end -}}

{{/* What both of the control plane's containers need to talk to Ray, and to each other. */}}
{{- define "shoal.rayNodeOptions" -}}
{{- $token := .Values.ray.tokenSecret -}}
{{- if not .Values.ray.address -}}
  {{- $token = dict "name" (include "shoal.secretName" .) "key" "auth_token" -}}
{{- end -}}
env:
  - {name: HOME, value: /tmp}
  - {name: SHOAL_RAY, value: {{ include "shoal.rayAddress" . | quote }}}
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
  {{- if $token.name }}
  - {name: RAY_AUTH_MODE, value: token}
  - name: RAY_AUTH_TOKEN
    valueFrom:
      secretKeyRef: {{ toJson $token }}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: shared-memory, mountPath: /dev/shm}
{{- end -}}

{{- define "shoal.serverOptions" -}}
{{- $rayNode := include "shoal.rayNodeOptions" . | fromYaml -}}
{{- $database := .Values.database -}}
{{- $secret := include "shoal.secretName" . -}}
env:
  {{- toYaml $rayNode.env | nindent 2 }}
  - {name: SHOAL_HOME, value: /var/lib/shoal/home}
  - {name: SHOAL_HTTP_HOST, value: 0.0.0.0}
  - {name: SHOAL_HTTP_PORT, value: "8470"}
  - {name: SHOAL_LOG_FORMAT, value: json}
  - {name: SHOAL_STORAGE, value: {{ .Values.storage.url | default "/var/lib/shoal/storage" | quote }}}
  - name: SHOAL_ADMIN_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote $secret }}, key: admin_token}
  - name: SHOAL_METRICS_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote $secret }}, key: metrics_token}
  - name: SHOAL_SECRETS_KEY
    valueFrom:
      secretKeyRef: {name: {{ quote $secret }}, key: secrets_key}
  {{- if $database.secret.name }}
  - name: SHOAL_DATABASE
    valueFrom:
      secretKeyRef: {{ toJson $database.secret }}
  {{- end }}
  {{- if or .Values.publicUrl .Values.ingress.host }}
  - {name: SHOAL_PUBLIC_URL, value: {{ .Values.publicUrl | default (print "https://" .Values.ingress.host) | quote }}}
  {{- end }}
  {{- if .Values.oidc.issuer }}
  {{- with .Values.oidc }}
  - {name: SHOAL_OIDC_ISSUER, value: {{ quote .issuer }}}
  - {name: SHOAL_OIDC_CLIENT_ID, value: {{ quote .clientId }}}
  {{- if .clientSecret.name }}
  - name: SHOAL_OIDC_CLIENT_SECRET
    valueFrom:
      secretKeyRef: {{ toJson .clientSecret }}
  {{- end }}
  - {name: SHOAL_OIDC_GROUPS, value: {{ toJson .groups | quote }}}
  - {name: SHOAL_OIDC_GROUPS_CLAIM, value: {{ quote .groupsClaim }}}
  - {name: SHOAL_OIDC_USER_CLAIM, value: {{ quote .userClaim }}}
  - {name: SHOAL_OIDC_SCOPES, value: {{ quote .scopes }}}
  - {name: SHOAL_OIDC_ASK_CONSENT, value: {{ quote .askConsent }}}
  - {name: SHOAL_OIDC_RECHECK_S, value: {{ int .recheckSeconds | quote }}}
  - {name: SHOAL_OIDC_MAX_AGE_S, value: {{ int .maxAgeSeconds | quote }}}
  {{- end }}
  {{- end }}
  {{- with .Values.ray.spotNotices }}
  - {name: SHOAL_SPOT_NOTICES, value: {{ . }}}
  {{- end }}
  {{- if not .Values.ray.address }}
  - {name: SHOAL_POOLS, value: {{ include "shoal.pools" . | quote }}}
  {{- end }}
volumeMounts:
  {{- toYaml $rayNode.volumeMounts | nindent 2 }}
  - {name: home, mountPath: /var/lib/shoal/home}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: shared-memory, emptyDir: {medium: Memory}}
  {{- if $database.secret.name }}
  - {name: home, emptyDir: {}}
  {{- else }}
  - name: home
    persistentVolumeClaim: {claimName: {{ $database.volume.existingClaim | default (print (include "shoal.name" .) "-database") | quote }}}
  {{- end }}
{{- end -}}
