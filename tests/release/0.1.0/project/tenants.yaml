version: 1
tenants:
  - name: vision
    guarantee: {cpus: 1}
    ceiling: {cpus: 16, gpus: 8}
    weight: 2
    members:
      lead@example.org: admin
      researcher@example.org: member
  - name: speech
