"""What the service says about itself: its log, and its metrics for Prometheus.

Of the service's folders, it may use `identity` and `db`.
"""
