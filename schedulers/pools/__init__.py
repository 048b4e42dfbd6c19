"""The autoscaler's pools: how each has behaved, what its nodes cost a job, and which nodes to ask for.

`schedulers/autoscaling.py` decides how many workers are worth buying, and this package where to buy them.
"""
