"""Users, their roles and tokens, signing in, single sign-on, and the audit trail.

Of the service's folders, it may use `db`.
"""
