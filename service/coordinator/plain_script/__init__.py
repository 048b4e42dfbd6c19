"""A job whose script has no session: its curves, its progress, and when it is stopped.

Such a script takes no orders. Its supervisors pass on what it reports, and can only send it SIGTERM.
"""
