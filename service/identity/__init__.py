"""Users, their roles and tokens, signing in, and the audit trail.

It may use `db`.
"""
