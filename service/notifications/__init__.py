"""Tenants' webhooks, and the sending of the notifications that `db/notifying.py` has queued for them.

Of the service's folders, it may use `identity` and `db`.
"""
