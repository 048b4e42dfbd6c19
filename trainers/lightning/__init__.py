"""Lets Lightning's `Trainer` resize live: `lightning.Trainer(strategy=ElasticStrategy())`.

Nothing else in Shoal imports this package, or Lightning. It reads best from `strategy.py` to `fit.py`.
"""

from shoal.trainers.lightning.strategy import ElasticStrategy

__all__ = ["ElasticStrategy"]
