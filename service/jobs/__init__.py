"""Checking, submitting, listing and controlling jobs. It writes what is wanted, and runs nothing.

It may use `artifacts`, `tenants`, `identity` and `db`.
"""
