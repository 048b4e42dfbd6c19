# Amazon EKS: RDS, S3 through a role for service accounts, and A10G nodes. Replace every example name and number.
image:
  repository: registry.example.org/shoal

database:
  secret: {name: shoal-database}

storage:
  url: s3://example-training/shoal?region=eu-west-1

serviceAccounts:
  # The role must trust both accounts: shoal and shoal-head.
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/shoal

ray:
  # Pods reach the metadata service only if their node's hop limit is 2.
  spotNotices: aws
  workers:
    cpu: {minNodes: 0, maxNodes: 0}
    gpu: &a10g
      cpus: 44
      gpus: 4
      gpuType: A10G
      memoryGb: 170
      maxNodes: 2
      # Of one pod for an hour.
      price: 5.7
      # A notice comes two minutes ahead.
      drainSeconds: 90
      pod:
        nodeSelector: {node.kubernetes.io/instance-type: g5.12xlarge}
    gpu-spot:
      <<: *a10g
      spot: true
      maxNodes: 8
      price: 2.1

ingress:
  host: shoal.example.org
  className: alb
  annotations:
    alb.ingress.kubernetes.io/scheme: internal
    alb.ingress.kubernetes.io/target-type: ip
    alb.ingress.kubernetes.io/healthcheck-path: /readyz
    alb.ingress.kubernetes.io/listen-ports: '[{"HTTPS": 443}]'

tenants:
  - {name: vision, guarantee: {gpus: 4}, ceiling: {gpus: 32}}
  - {name: speech, guarantee: {gpus: 4}}
