"""What a job would achieve at each size: its speed, its work left and its time left.

`forecast` puts the other three modules together. They may use `allocation` and the snapshot.
"""
