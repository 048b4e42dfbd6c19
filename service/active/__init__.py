"""The database rows of unfinished jobs, searches and blocks, as one turn of the reconciler changes them.

Of the service's folders, it may use `jobs`, `tenants`, `telemetry` and `db`.
"""
