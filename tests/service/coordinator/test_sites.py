"""Federated jobs under seeded schedules of faults: the real coordinator and ledger, among modelled blocks."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget, SiteOrder
from shoal.protocol.spans import SEGMENT
from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.attempt import Attempt
from shoal.service.coordinator.block import WorkerHandle
from shoal.spec import Federated
from shoal.sync_spec import Sync
from tests.support.simulated_job import ModelBlock, SimulatedJob


class SiteBlock(ModelBlock):
    def receive(self, rank, message):
        if isinstance(message, m.Train):
            sites = [one.site for one in self.job.blocks if one.name in message.membership.blocks]
            assert sorted(sites) == list(range(len(self.job.sizes))), "a round needs one block at each site"
            dealt = {start // SEGMENT for step in message.steps for start, _ in step}
            assert dealt <= {self.site}, "a block was dealt another site's samples"
            assert set(message.global_steps) == {message.epoch}
        super().receive(rank, message)


class SimulatedSites(SimulatedJob):
    """A sample is its epoch and its position, which tells its site."""

    def __init__(self, seed):
        self.sizes = []
        super().__init__(seed)
        rng = self.random
        self.sizes = [rng.randint(1, 12) for _ in range(rng.randint(1, 4))]
        steps = rng.choice([None, 1, 3])
        self.federated = Federated(
            sites=[str(site) for site in range(len(self.sizes))],
            fraction=rng.choice([1, 0.5, 0.1]),
            local_epochs=1 if steps else rng.randint(1, 2),
        )
        self.budget = Budget(0, rng.randint(1, 5), self.budget.epochs, "epochs", steps)
        self.shares = [self.budget.epoch_size or self.federated.local_epochs * size for size in self.sizes]
        # The modelled blocks check the job's progress against these bounds, and `tick` tops up to no minimum.
        self.size, self.steps_per_epoch, self.minimum = sum(self.shares), 2, 0
        settings = self.attempt._settings
        spec = settings.spec.model_copy(update={"federated": self.federated, "sync": Sync()})
        settings = settings.model_copy(update={"spec": spec})
        self.attempt = Attempt(settings, lambda: self.now, self.sealing.append, ignore)
        self.add_block()

    def sample_at(self, epoch, position):
        return epoch, position

    def add_block(self, site=None):
        """Without a site, it may well be a second block at one."""
        if not self.sizes:
            return
        block = SiteBlock(self, f"b{len(self.blocks)}", self.random.randint(1, 2))
        block.site = self.random.randrange(len(self.sizes)) if site is None else site
        self.blocks.append(block)
        order = SiteOrder(str(block.site), 7, self.federated)
        budget = replace(self.budget, dataset_size=self.sizes[block.site], order=order)
        for rank in range(block.size):
            send = partial(block.receive, rank)
            self.attempt.supervisor_called(s.Supervising("", block.name, rank, block.size, 0), send, ignore)
            worker = WorkerHandle(0, send, partial(setattr, block, "cut_off", True))
            self.attempt.worker_called(m.Hello("", block.name, rank, block.size, 0, budget), worker)

    def tick(self):
        status = super().tick()
        blocks = zip(self.blocks, status.blocks, strict=True)
        held = {block.site for block, seen in blocks if seen.state not in ("ending", "ended")}
        if (vacant := set(range(len(self.sizes))) - held) and not (status.training.finishing or status.error):
            self.add_block(min(vacant))
        return status


def ignore(*_):
    pass


def check(seed):
    """Returns what happened to the job."""
    job = SimulatedSites(seed)
    status = job.run()
    if status.outcome == "failed":
        assert 1 in job.exit_codes, status.error
        return "gave up"
    weights = max(job.finals, key=lambda final: final.membership).anchor
    assert status.training.samples == weights.total()
    for site in range(len(job.sizes)):
        places = [at % SEGMENT for _, at in sorted(weights.elements()) if at // SEGMENT == site]
        assert places == list(range(len(places))), "a site did not carry on from its place"
    for manifest in job.sealed:
        stored = Counter({int(name): site.trained for name, site in manifest.progress.sites.items()})
        assert stored == Counter(at // SEGMENT for _, at in job.files[manifest.name].elements())

    parts = Counter((epoch, at // SEGMENT) for epoch, at in weights.elements())
    assert all(samples == job.shares[site] for (_, site), samples in parts.items())
    sites_by_epoch = Counter(epoch for epoch, _ in parts)
    assert sorted(sites_by_epoch) == list(range(len(sites_by_epoch))), "a round counted without any site"
    assert all(sites <= job.federated.sites_per_round for sites in sites_by_epoch.values())
    whole = set(sites_by_epoch.values()) <= {job.federated.sites_per_round}
    assert whole or any("averaged without it" in event.message for event in status.records.events)
    if status.conclusion.startswith("Stopped early"):
        return "stopped"
    assert len(sites_by_epoch) == job.budget.epochs
    assert ("spent its budget" in status.conclusion) == whole
    return "whole" if whole else "lost a site"


@pytest.mark.slow
def test_each_site_trains_on_its_own_samples_once_and_in_order_whatever_happens():
    outcomes = set()
    for seed in range(200):
        try:
            outcomes.add(check(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert outcomes == {"gave up", "stopped", "whole", "lost a site"}
