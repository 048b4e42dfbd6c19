"""Checks of what the service needs, which say what is wrong before a job has to.

Of the service's folders, it may use `runtime` and `db`.
"""
