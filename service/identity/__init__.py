"""Users, their roles and tokens, signing in, and the audit trail.

Of the service's folders, it may use `db`.
"""
