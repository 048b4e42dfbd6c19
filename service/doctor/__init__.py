"""Checks of what the service needs, which say what is wrong before a job has to.

It may use `runtime`, `settings` and `db`.
"""
