"""The ledger of a federated job. An epoch is one round, in which each drawn site trains on its own data.

A position is the site's place in the spec × SEGMENT + the samples that the site has trained on before.
"""

import hashlib
from collections import Counter
from dataclasses import replace

from shoal.protocol.ledger.base import Ledger
from shoal.protocol.progress import Budget, Progress, SiteOrder, SiteProgress, Span
from shoal.protocol.spans import SEGMENT, count


class SiteLedger(Ledger):
    """Nothing is ever pending. A site begins each round where its last committed samples ended."""

    def __init__(self, budget: Budget, progress: Progress | None, order: SiteOrder) -> None:
        super().__init__(budget, progress)
        self._seed, self._federated = order.seed, order.federated
        self._numbers = {name: number for number, name in enumerate(order.federated.sites)}
        self._sites = dict(progress.sites) if progress else {}
        self._leased: Counter[int] = Counter()
        """By the site's number."""

    def enrol(self, site: str, size: int) -> None:
        """Notes how many samples a site has, which nobody knows before its first block has come."""
        if (known := self._sites.setdefault(site, SiteProgress(size)).size) != size:
            self.failure = f"The data set of site {site} has {size:,} samples, but had {known:,} before"

    # The job's size. With a fraction, the rounds to come count as rounds of the mean size.

    @property
    def total(self) -> int:
        missed = sum(site.missed for site in self._sites.values())
        return self.samples + missed + (self.epochs - self.committed_step) * self.epoch_size

    @property
    def epoch_size(self) -> int:
        if len(self._sites) < len(self._numbers):
            return 0
        return sum(map(self._share, self._sites)) * self._federated.sites_per_round // len(self._sites)

    @property
    def most_steps(self) -> int:
        """The steps that the largest site takes in a round."""
        largest = max((site.size for site in self._sites.values()), default=0)
        return self.budget.steps_per_epoch or (
            self._federated.local_epochs * -(-largest // self.budget.batch_size)
        )

    # Where the job stands. Its `global_step` counts rounds.

    @property
    def dealt_step(self) -> int:
        return self.committed_step

    @property
    def has_more(self) -> bool:
        return self.committed_step == self.epoch

    @property
    def done(self) -> bool:
        return self.epoch >= self.epochs

    @property
    def left_batches_out(self) -> bool:
        return any(site.missed for site in self._sites.values())

    # Dealing.

    def drawn(self) -> list[str]:
        """The sites of this epoch's round. A hash draws them, since no release of Python can change that."""

        def lot(site: str) -> bytes:
            return hashlib.sha256(f"{self._seed} {self.epoch} {site}".encode()).digest()

        return sorted(self._numbers, key=lot)[: self._federated.sites_per_round]

    def lease_round(self, site: str, most_steps: int) -> list[Span]:
        """The batches of a site's steps in this round."""
        number, batches = self._numbers[site], []
        start = number * SEGMENT + self._sites[site].trained
        for size in self._batch_sizes(site)[:most_steps]:
            batches.append((start, start := start + size))
        self._leased[number] += count(batches)
        self.leased += count(batches)
        return batches

    def give_back(self, spans: list[Span]) -> None:
        for start, end in spans:
            self._leased[start // SEGMENT] -= end - start
        self.leased -= count(spans)

    def commit(self, samples: int, global_step: int) -> None:
        if samples:
            self._end_round()
        super().commit(samples, global_step)

    def next_epoch(self) -> None:
        if self.has_more:  # The script broke out before any site had trained.
            self._end_round()
        self.committed_step = self.epoch + 1
        super().next_epoch()

    def progress(self) -> Progress:
        size = sum(site.size for site in self._sites.values())
        return replace(super().progress(), dataset_size=size, sites=dict(self._sites))

    def _end_round(self) -> None:
        for name in self.drawn():
            site, trained = self._sites[name], self._leased.pop(self._numbers[name], 0)
            missed = site.missed + self._share(name) - trained
            self._sites[name] = replace(site, trained=site.trained + trained, missed=missed)

    def _share(self, site: str) -> int:
        """The samples of a round that the site is drawn for."""
        steps, size = self.budget.steps_per_epoch, self._sites[site].size
        return steps * self.budget.batch_size if steps else self._federated.local_epochs * size

    def _batch_sizes(self, site: str) -> list[int]:
        batch_size = self.budget.batch_size
        if steps := self.budget.steps_per_epoch:
            return [batch_size] * steps
        full, rest = divmod(self._sites[site].size, batch_size)
        return ([batch_size] * full + [rest] * bool(rest)) * self._federated.local_epochs
