"""Takes a stint's exact steps without the coordinator, by giving itself the orders that it would get."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget
from shoal.protocol.stints import StintSteps, place_in
from shoal.trainers.engine.round_trainer import Answer, RoundTrainer
from shoal.trainers.engine.script import LoopEvent, MicroBatch
from shoal.trainers.sync.counts import Ballot

_PROGRESS_EVERY_S = 0.5

Train = Callable[[m.Train, Answer], Iterator[MicroBatch | LoopEvent]]


@dataclass
class _Account:
    """What the steps that have been taken add up to."""

    samples: int = 0
    seconds: defaultdict[m.Activity, float] = field(default_factory=lambda: defaultdict(float))
    sent_bytes: int = 0
    last_loss: float | None = None
    untold_loss: float = 0
    untold_weight: float = 0
    told_at: float = field(default_factory=time.monotonic)

    def add(self, work: m.Trained, exchanged: m.Exchanged, result: Ballot) -> None:
        self.samples += work.samples
        for activity, spent_s in work.seconds.items():
            self.seconds[activity] += spent_s
        self.sent_bytes += exchanged.sent_bytes
        self.last_loss = result.loss
        self.untold_loss += result.loss_sum
        self.untold_weight += result.loss_weight

    def tell(self, steps: int) -> m.Stepped:
        stepped = m.Stepped(steps, self.untold_loss, self.untold_weight)
        self.untold_loss, self.untold_weight, self.told_at = 0, 0, time.monotonic()
        return stepped


@dataclass
class StintTaker:
    trainer: RoundTrainer
    budget: Budget
    wants_end: bool = False
    _reported: set[str] = field(default_factory=set)
    """Both say what has happened since the last vote."""

    def note_report(self, report: m.Report) -> None:
        self._reported.update(report.values)
        self.wants_end |= report.weights_held

    def take(self, stint: m.Stint, train: Train) -> Iterator[MicroBatch | LoopEvent]:
        """Returns in a step that has been trained, but not committed."""
        trainer, block, stopwatch = self.trainer, self.trainer.exchanger.block, self.trainer.clock.stopwatch
        steps, account = StintSteps(stint, self.budget), _Account()
        place = place_in(stint.membership, block.name, block.rank)
        works: list[m.Trained] = []
        trainer.exchanger.kept.wanted = True
        for step in range(len(stint.batches)):
            stopwatch.switch("compute")
            yield from train(order := steps.train(step, place, stint.membership), works.append)
            stopwatch.switch("global_averaging")
            work = works.pop()
            ballot = Ballot.of(work, ends=self._must_end(stint, step, work))
            exchanged, result = trainer.exact_step.vote(order, stint.round, ballot)
            # Every block has added to this step's sum, and so has taken the steps before it.
            due = result.ends or time.monotonic() - account.told_at >= _PROGRESS_EVERY_S
            if exchanged and step and due and not (place or block.rank):
                trainer.coordinator.send(account.tell(step))
            if result.ends:
                break
            assert exchanged is not None
            trainer.commit(steps.commit(step, work.rates, result.loss))
            account.add(work, exchanged, result)
        trainer.exchanger.kept.wanted = False
        before = m.Trained(account.samples, dict(account.seconds))
        trainer.coordinator.send(
            m.StintEnded(step, before, account.sent_bytes, account.last_loss, work, exchanged)
        )

    def _must_end(self, stint: m.Stint, step: int, work: m.Trained) -> bool:
        """Whether the coordinator has to see this step before another is trained."""
        wanted = self.wants_end or not self._reported.isdisjoint(stint.watched)
        self.wants_end, self._reported = False, set()
        return (
            step + 1 == len(stint.batches)
            or self.trainer.coordinator.ended_stint == stint.round
            or self.trainer.accumulator.skipping
            or not work.samples
            or wanted
        )
