"""All that a worker needs to carry on a job: saving, restoring, sending and comparing it.

It may use `step`.
"""
