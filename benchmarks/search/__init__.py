"""The benchmark of searches: what early stopping saves, and the time beside Ray Tune over stock Ray Train.

`__main__` runs the searches. `trial/` holds the scripts that the trials run.
"""
