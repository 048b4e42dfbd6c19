# The defaults are a trial: SQLite, a volume and CPU workers, all on one node. See docs/guides/kubernetes.md.

# Built from the Dockerfile. No image is published.
image:
  repository: shoal
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A Secret of your own with admin_token, metrics_token, secrets_key and, for the chart's Ray cluster, auth_token.
# Without one, the chart generates them once.
existingSecret: ""

database:
  # The Secret that holds a PostgreSQL URL. Without one, SQLite is kept on `volume`.
  secret:
    name: ""
    key: url
  volume:
    existingClaim: ""
    storageClass: ""
    size: 10Gi

storage:
  # s3://bucket/path, with ?region= or ?endpoint= if need be. Without it, files are kept on `volume`.
  url: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, the pods' own identity is used.
  secret: ""
  volume:
    existingClaim: ""
    storageClass: ""
    size: 50Gi
    # ReadWriteOnce keeps the control plane and all of Ray on one node. ReadWriteMany lets them spread.
    accessMode: ReadWriteOnce

# The list that `shoal tenants apply` takes. It is applied after every install and upgrade. Each entry has
# a name, and may have guarantee, ceiling, weight, user_ceiling, max_priority, storage_quota_gb,
# delete_after_days and members.
tenants: []

# The address at which users reach the server. Defaults to https:// and `ingress.host`.
publicUrl: ""

# Single sign-on: see docs/guides/single-sign-on.md. It is on if there is an issuer.
oidc:
  issuer: ""
  clientId: ""
  # The Secret that holds the client's secret. A public client has none.
  clientSecret:
    name: ""
    key: client_secret
  # Each entry has a group, and either a tenant and a role, or `cluster_admin: true`.
  groups: []
  groupsClaim: groups
  userClaim: email
  scopes: openid profile email offline_access
  askConsent: true
  # How often a user's groups are read again, and how long they count if that fails.
  recheckSeconds: 300
  maxAgeSeconds: 43200

# The control plane.
server:
  # Defaults to 2 on PostgreSQL. SQLite allows only 1.
  replicas: null
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}
  # Of the container that makes the pod a Ray node.
  rayNodeResources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 1Gi}
  pod: {}

ray:
  # HOST:PORT of an existing cluster's head. The chart then makes no RayCluster.
  address: ""
  # The Secret with the existing cluster's token, if it has one.
  tokenSecret:
    name: ""
    key: auth_token
  # aws, gcp or azure: also poll that cloud's metadata service for spot notices.
  spotNotices: ""
  # The head's and workers' image, if jobs need more packages than `image` has. Build it FROM that one.
  image: ""
  # Gives the workers' pods SYS_PTRACE, for `shoal stacks` on nodes whose kernel.yama.ptrace_scope is 1 or 2.
  # Only root can use a capability, so podSecurityContext must have runAsUser: 0 and runAsNonRoot: false.
  allowPtrace: false
  # How long a worker's pod may stay without blocks.
  idleTimeoutSeconds: 300
  # How long a worker's pod may stay pending once the scheduler no longer wants it.
  pendingTimeoutSeconds: 60
  head:
    # Each running job's coordinator takes about 150 MB of this.
    resources:
      requests: {cpu: 500m, memory: 4Gi}
      limits: {memory: 4Gi}
    pod: {}
  # Each group is one kind of Ray node, and one of the scheduler's pools. Add your own under any name.
  # Give each a `price`, which is what a pod costs an hour, to have the scheduler buy by it.
  workers:
    cpu:
      cpus: 2
      memoryGb: 6
      minNodes: 1
      maxNodes: 1
    gpu:
      cpus: 6
      gpus: 1
      memoryGb: 24
      maxNodes: 0
    gpu-spot:
      cpus: 6
      gpus: 1
      memoryGb: 24
      spot: true
      maxNodes: 0

# For every pod. `server.pod`, `ray.head.pod` and a worker group's `pod` add to it: lists are joined, and maps
# merged. It takes labels, annotations, nodeSelector, affinity, tolerations, priorityClassName,
# runtimeClassName, serviceAccountName, env, envFrom, volumes and volumeMounts, as Kubernetes spells them.
pod: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

serviceAccounts:
  # For both of the chart's accounts, such as a cloud role that may use the bucket.
  annotations: {}

service:
  type: ClusterIP
  annotations: {}

ingress:
  # There is an Ingress if this is set.
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  # With `ray.address`: that cluster's nodes, as a NetworkPolicy's peers. They connect to the control plane.
  rayPeers: []

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}

# Alerts for the series that `serviceMonitor` collects. Needs the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap with Grafana's dashboard.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
