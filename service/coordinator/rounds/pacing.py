"""Plans each round, and measures how fast rounds go."""

import math
from collections import defaultdict
from dataclasses import replace

from shoal.protocol.ledger import Ledger
from shoal.protocol.messages import Activity, Membership, RoundPlan
from shoal.protocol.progress import BatchOrder, Budget
from shoal.service.coordinator.control import StepTiming
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.rounds.discipline import Round
from shoal.service.coordinator.rounds.noise import NoiseScale, efficiency
from shoal.service.coordinator.rounds.periods import Periods
from shoal.service.coordinator.rounds.stints import Taken
from shoal.service.coordinator.rounds.stragglers import Stragglers
from shoal.spec import JobSpec

_TIMING_EVERY_S = 2.0
_NOISE_EVERY_STEPS = 8
_TRIAL_ROUNDS = 8
"""`auto` measures a stint's last step only, so it first gets this many rounds of one step."""


class Pacing:
    def __init__(self, spec: JobSpec, budget: Budget, outbox: Outbox) -> None:
        self._spec = spec
        self._outbox = outbox
        self.min_workers = spec.size.min
        self.samples_per_s: float | None = None
        self.time_s: defaultdict[str, float] = defaultdict(float)
        self.sent_bytes = 0
        self._periods = Periods(spec.sync, budget)
        self._stragglers = Stragglers()
        self._setting: tuple[Membership, int, str] | None = None
        self._since = 0.0
        self._samples, self._elapsed_s, self._compute_s = 0, 0.0, 0.0
        self._noise = NoiseScale()
        self._steps_since_noise = 0
        self._rounds_alike = 0

    @property
    def noise_scale(self) -> float | None:
        return self._noise.value

    def plan(self, ledger: Ledger, wanted_batch_size: int | None, *, may_fragment: bool = True) -> RoundPlan:
        adaptive = self._adapts_batch(ledger)
        batch_size, counted = self._batch(ledger.budget.batch_size, wanted_batch_size if adaptive else None)
        plan = self._periods.plan(batch_size, may_fragment=may_fragment)
        return replace(
            RoundPlan(batch_size) if self._warming_up(ledger) else plan,
            noise_scale=self.noise_scale,
            measure_noise=adaptive and self._steps_since_noise >= _NOISE_EVERY_STEPS,
            speeds=self._stragglers.speeds if self._balances(ledger) else {},
            largest_pass=-(-batch_size // self.min_workers),
            efficiency=counted,
        )

    def _batch(self, base: int, wanted: int | None) -> tuple[int, float]:
        """The batch to train at, and what each of its samples counts."""
        if not ((bounds := self._spec.adaptive_batch) and bounds.effective_samples):
            return wanted or base, 1.0
        # A new attempt is still asked for the last one's batch, but cannot yet tell what that is worth.
        if not wanted or wanted <= base or (noise_scale := self.noise_scale) is None:
            return base, 1.0
        return wanted, efficiency(wanted, base, noise_scale)

    def _adapts_batch(self, ledger: Ledger) -> bool:
        return self._spec.adaptive_batch is not None and not isinstance(ledger.budget.order, BatchOrder)

    def steps_alike(self, ledger: Ledger, most: int) -> int:
        """How many exact steps may be dealt at once. No plan that a job repeats may depend on that."""
        sync, budget = self._spec.sync, ledger.budget
        if self._setting is None:  # The first step pays for cold caches, and is not timed.
            most = 1
        elif self._warming_up(ledger):
            most = most if budget.samples else 1  # Scouting further ahead would move an estimated total.
        elif sync.qsr_alpha or (sync.auto and self._rounds_alike < _TRIAL_ROUNDS):
            most = 1
        if self._adapts_batch(ledger):
            most = min(most, max(1, _NOISE_EVERY_STEPS - self._steps_since_noise))
        return most

    def warm_up_end(self, ledger: Ledger) -> float:
        return self._spec.sync.warmup * ledger.total if self._warming_up(ledger) else math.inf

    def _warming_up(self, ledger: Ledger) -> bool:
        warmup = self._spec.sync.warmup
        if ledger.budget.order and self._periods.gone_local:  # A stream's estimated total may yet grow.
            return False
        return ledger.position < warmup * ledger.total if ledger.total else warmup > 0

    def _balances(self, ledger: Ledger) -> bool:
        """By default it is off for a run that would repeat exactly, and for streams: it moves shards."""
        sync, workers = self._spec.sync, self._spec.workers
        if sync.balance is not None:
            return sync.balance
        return (sync.auto or workers.min < workers.max) and not ledger.budget.order

    def note_boundary(self) -> None:
        """Restarts the clock: time between rounds, as on evaluation, says nothing about their speed."""
        self._since = self._outbox.clock()

    def note_seconds(self, seconds: dict[Activity, float]) -> None:
        for activity, spent_s in seconds.items():
            self.time_s["global_averaging" if activity == "waiting" else activity] += spent_s

    def note_stint(self, taken: Taken) -> None:
        """The step at which it ended follows as a round."""
        self._steps_since_noise += taken.steps
        self.sent_bytes += taken.sent_bytes
        for work in taken.works:
            self.note_seconds(work.seconds)
        elapsed_s = min(self._outbox.clock() - self._since, sum(taken.works[0].seconds.values()))
        self._since += elapsed_s
        self._samples += sum(work.samples for work in taken.works)
        self._elapsed_s += elapsed_s
        self._compute_s += max(work.compute_s for work in taken.works)

    def note_commit(self, round: Round, membership: Membership) -> float:
        """Returns the time in this round for which even the slowest worker was not computing."""
        self._note_noise(round)
        self.sent_bytes += sum(exchanged.sent_bytes for exchanged in round.exchanged.values())
        for lease in round.leases + round.late:
            self.note_seconds(lease.work.seconds if lease.work else {})
        self._periods.note_commit(round, membership)
        self._stragglers.note_commit(round)
        now, plan = self._outbox.clock(), round.plan
        elapsed_s, self._since = now - self._since, now
        compute_s = max(work.compute_s for work in round.works)
        setting = (membership, plan.batch_size, round.discipline)
        if setting != self._setting:
            # The first round after a change pays for connecting and for cold caches.
            self._setting, self._rounds_alike = setting, 0
            self._samples, self._elapsed_s, self._compute_s = 0, 0.0, 0.0
        else:
            self._rounds_alike += 1
            self._samples += round.samples
            self._elapsed_s += elapsed_s
            self._compute_s += compute_s
        if self._elapsed_s >= _TIMING_EVERY_S and self._samples:
            steps = self._samples / plan.batch_size
            self.samples_per_s = self._samples * plan.efficiency / self._elapsed_s
            timing = StepTiming(
                at=now,
                blocks=list(membership.blocks),
                batch_size=plan.batch_size,
                local_steps=plan.local_steps,
                block_rounds=plan.block_rounds,
                steps=max(1, int(steps)),
                step_s=self._elapsed_s / steps,
                sync_s=max(0.0, self._elapsed_s - self._compute_s) / steps,
            )
            self._outbox.add(timing)
            self._samples, self._elapsed_s, self._compute_s = 0, 0.0, 0.0
        return max(0.0, elapsed_s - compute_s)

    def _note_noise(self, round: Round) -> None:
        if round.plan.measure_noise:
            self._steps_since_noise = 0
        self._steps_since_noise += round.plan.steps
        for variance, squared_norm in (work.noise for work in round.works if work.noise):
            self._noise.note(variance, squared_norm)
