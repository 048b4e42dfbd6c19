"""Tenants: their quotas, usage and secrets.

It may use `identity` and `db`.
"""
