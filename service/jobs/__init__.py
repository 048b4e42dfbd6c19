"""Checking, submitting, listing and controlling jobs. It writes what is wanted, and runs nothing.

Of the service's folders, it may use `artifacts`, `tenants`, `identity` and `db`.
"""
