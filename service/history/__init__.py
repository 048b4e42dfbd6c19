"""What jobs have recorded: events, metrics and logs, to read and in the end to delete.

It may use `identity` and `db`.
"""
