"""A federated job's source of samples: the data set that this worker's site alone has."""

from collections.abc import Sequence
from typing import Any

from shoal.protocol.progress import Budget, SiteOrder
from shoal.protocol.spans import SEGMENT
from shoal.protocol.worker_settings import WorkerSettings
from shoal.trainers.data.source import OrderedDataset, SampleSource

MOST_STEPS = 100_000
"""In one round. Their samples must fit in one message."""


class SiteSamples(SampleSource):
    """It goes through the data set pass after pass. Nothing about its samples or their order is compared."""

    def __init__(self, own: SampleSource, order: SiteOrder) -> None:
        if not isinstance(own, OrderedDataset):
            raise TypeError(
                "A federated job needs a data set with __len__ and __getitem__, and a batch_size. "
                "It cannot train on a stream or with a batch_sampler"
            )
        self._own = own
        self.size, self.batch_size, self.order = own.size, own.batch_size, order

    def locate(self, seed: int, positions: Sequence[int]) -> list[Any]:
        return self._own.locate(seed, [position % SEGMENT for position in positions])

    def read(self, places: list[Any]) -> Any:
        return self._own.read(places)

    def fingerprint(self) -> None:
        """It would carry values of samples to other sites, and into checkpoints."""


def at_site(source: SampleSource, seed: int, settings: WorkerSettings | None) -> SampleSource:
    """The source itself, unless the job is federated."""
    if not (settings and settings.federated and settings.site):
        return source
    return SiteSamples(source, SiteOrder(settings.site, seed, settings.federated))


def check_site_budget(budget: Budget) -> None:
    if not isinstance(order := budget.order, SiteOrder):
        raise TypeError(
            "A federated job trains through a Loop. Hugging Face's Trainer and Lightning count their steps "
            "by the length of the data, which differs between sites"
        )
    if budget.unit != "epochs":
        raise ValueError(f"In a federated job an epoch is a round: give the Loop epochs, not {budget.unit}")
    passes = order.federated.local_epochs
    if budget.steps_per_epoch and passes > 1:
        raise ValueError("Give either the Loop's steps_per_epoch or the spec's federated.local_epochs")
    steps = budget.steps_per_epoch or passes * -(-budget.dataset_size // budget.batch_size)
    if steps > MOST_STEPS:
        raise ValueError(
            f"A round would take {steps:,} steps at site {order.site}, and may take {MOST_STEPS:,}. "
            "Give the Loop a steps_per_epoch within that, and more epochs"
        )
