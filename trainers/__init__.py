"""What runs inside a job: the loop, averaging, optimisers, checkpoints and recipes.

It may use `shoal.protocol` and `shoal.storage`, and never Ray, SQL or `shoal.service`.
Its folders are layers, listed in `pyproject.toml`: each imports only from those below it.
"""

from shoal.light_client import explaining_missing_packages

with explaining_missing_packages():
    from shoal.trainers.data.cache import cached
    from shoal.trainers.data.streams.shards import Shards
    from shoal.trainers.engine.evaluation.scores import Gather, Mean, Sum
    from shoal.trainers.loop import Loop, job_params
    from shoal.trainers.optim import LAMB, LARS
    from shoal.trainers.seeds import seed_what_is_unseeded

__all__ = ["LAMB", "LARS", "Gather", "Loop", "Mean", "Shards", "Sum", "cached", "job_params"]

seed_what_is_unseeded()
