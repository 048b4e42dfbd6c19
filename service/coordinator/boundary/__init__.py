"""What happens between two rounds: joining, evaluating, saving, a change of leader, the end.

It may use the coordinator's `state`, `metrics` and `rounds`, and what those use.
"""
