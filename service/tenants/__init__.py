"""Tenants: their quotas, usage and secrets.

Of the service's folders, it may use `identity` and `db`.
"""
