"""What the service says about itself: its log, and its metrics for Prometheus.

It may use `cluster`, `identity` and `db`.
"""
