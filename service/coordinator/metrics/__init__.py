"""What workers report, as curves, and the rules that stop a job by them.

It may use `rounds` and what that uses.
"""
