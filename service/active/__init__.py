"""The rows of all that is unfinished, which the reconciler and the searches change during a turn.

It may use `jobs`, `tenants`, `telemetry` and `db`.
"""
