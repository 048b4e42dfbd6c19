"""What a job would achieve at each size: its speed, its work left and its time left.

It may use `allocation` and the snapshot.
"""
