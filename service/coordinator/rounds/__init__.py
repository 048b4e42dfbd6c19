"""One round: its discipline, its length, who trains on what, and its commit.

It may use the coordinator's `block`, `outbox` and `control`.
"""
