"""What jobs keep in storage: uploads, checkpoints, outputs and registered models.

Of the service's folders, it may use `identity` and `db`.
"""
