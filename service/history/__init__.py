"""What jobs have recorded: events, metrics and logs, to read and in the end to delete.

Of the service's folders, it may use `identity` and `db`.
"""
