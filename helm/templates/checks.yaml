{{- /* The mistakes that values.schema.json cannot explain. */ -}}
{{- $ray := .Values.ray -}}
{{- $storage := .Values.storage -}}
{{- if and (gt (int .Values.server.replicas) 1) (not .Values.database.secret.name) -}}
  {{- fail "SQLite allows one replica. Set database.secret.name to use PostgreSQL, or server.replicas to 1." -}}
{{- end -}}
{{- if contains "@" $storage.url -}}
  {{- fail "storage.url must hold no keys. Put them in a Secret, and name it in storage.secret." -}}
{{- end -}}
{{- if and .Values.oidc.issuer (not (and .Values.oidc.clientId (or .Values.publicUrl .Values.ingress.host))) -}}
  {{- fail "Single sign-on needs oidc.clientId, and publicUrl or ingress.host." -}}
{{- end -}}
{{- if le (int .Values.oidc.maxAgeSeconds) (int .Values.oidc.recheckSeconds) -}}
  {{- fail "oidc.maxAgeSeconds must be longer than oidc.recheckSeconds." -}}
{{- end -}}
{{- if and $ray.allowPtrace (or (ne (toString .Values.podSecurityContext.runAsUser) "0") .Values.podSecurityContext.runAsNonRoot) -}}
  {{- fail "Only root can use the capability that ray.allowPtrace gives. Set podSecurityContext.runAsUser to 0 and runAsNonRoot to false, or set kernel.yama.ptrace_scope to 0 on the nodes instead." -}}
{{- end -}}
{{- if $ray.address -}}
  {{- if not (or $storage.url $storage.volume.existingClaim) -}}
    {{- fail "The nodes at ray.address must reach the storage too. Set storage.url, or storage.volume.existingClaim to a claim that they mount at /var/lib/shoal/storage." -}}
  {{- end -}}
  {{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.rayPeers) -}}
    {{- fail "The nodes at ray.address must reach the control plane. List them in networkPolicy.rayPeers, or set networkPolicy.enabled to false." -}}
  {{- end -}}
{{- else -}}
  {{- if and .Values.pod.serviceAccountName (not $ray.head.pod.serviceAccountName) -}}
    {{- fail "The head's service account may change the RayCluster, so jobs must not share it. Name another in ray.head.pod.serviceAccountName." -}}
  {{- end -}}
  {{- $room := 0 -}}
  {{- range $name, $group := $ray.workers -}}
    {{- if gt (int $group.minNodes) (int $group.maxNodes) -}}
      {{- fail (printf "ray.workers.%s has minNodes %d, which is above its maxNodes." $name (int $group.minNodes)) -}}
    {{- end -}}
    {{- if and $group.spot $group.maxNodes (not $storage.url) (eq $storage.volume.accessMode "ReadWriteOnce") -}}
      {{- fail (printf "ray.workers.%s runs on spot nodes, which cannot share a ReadWriteOnce volume with the head. Set storage.url, or storage.volume.accessMode to ReadWriteMany." $name) -}}
    {{- end -}}
    {{- $room = add $room $group.maxNodes -}}
  {{- end -}}
  {{- if not $room -}}
    {{- fail "No job could run: give a group in ray.workers a maxNodes above 0." -}}
  {{- end -}}
{{- end -}}
