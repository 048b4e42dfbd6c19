"""What jobs keep in storage: uploads, checkpoints, outputs and registered models.

It may use `identity` and `db`.
"""
