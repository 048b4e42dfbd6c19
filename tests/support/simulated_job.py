"""The real coordinator among modelled blocks, with a seeded scheduler that picks what happens next.

A block's weights are modelled as the multiset of samples behind them, so a lost or doubled sample shows in
the weights themselves. Messages keep their order on one connection, and nothing else is promised.
Its data is read by index, or comes in shards or a sampler's batches, and it may step two optimisers in turn.
Its script evaluates and reports a score after each epoch, and may stop, exit, or let its state drift.
Its state may be large enough for newcomers to follow the rounds. With staleness, blocks also stall.
"""

import math
import random
from collections import Counter, deque, namedtuple
from functools import partial
from itertools import pairwise

import pytest

from shoal.protocol import messages as m
from shoal.protocol.progress import BatchOrder, Budget, ShardOrder
from shoal.protocol.spans import PASS, SEGMENT, segment_of
from shoal.protocol.worker_settings import EXIT_CUT_OFF
from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.attempt import TICK_S, Attempt
from shoal.service.coordinator.block import WorkerHandle
from shoal.service.coordinator.boundary.following import SMALL_BYTES
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll
from shoal.spec import JobSpec
from tests.support.simulated_stint import ModelStint, resupply

_FOR_FOLLOWERS = m.TakeSlice | m.Train | m.Exchange | m.Commit | m.TakeState | m.Leave
_RARE = {"GiveSlice", "TakeSlice", "LoadParts", "Resupply", "late"}
"""Faults are aimed at blocks in these phases, which chance alone would seldom hit."""

Final = namedtuple("Final", "membership anchor notes")
"""What a block held when it went on to the code after the loop."""


class ModelBlock:
    """Carries out orders as `Worker` does. Its workers move together, but their messages travel apart."""

    def __init__(self, job, name, size):
        self.job, self.name, self.size = job, name, size
        self.inboxes = [deque() for _ in range(size)]
        self.outboxes = [
            deque([m.Listening(f"{name}/{rank}", job.trained_bytes), m.Ready()]) for rank in range(size)
        ]
        self.evaluated, self.unsent = [[] for _ in range(size)], [[] for _ in range(size)]
        """For each worker, the pieces of an evaluation's results that it has got, and has yet to send."""
        self.alive = True
        self.terminated = False
        self.anchor = None
        self.open = {}
        self.first_stage = None
        """The samples that the first of two optimisers has stepped on."""
        self.hurried = 0
        self.step_s = job.random.choice([0.01, 0.5, 1])
        self.link = None
        """The order that its first worker's link is working on."""
        self.offer, self.taking, self.leaders_notes, self.cancelled = (0, None), None, None, 0
        """The copy that it has given state for, with that state, and the `TakeState` that it is busy with."""
        self.overwritten = self.hung = False
        self.followed = None
        """On a follower, the share of the state that it has been sent."""
        self.has_followers = False
        self.layout = 0
        self.received = self.exchanged = self.first_uncommitted = None
        self.saving = None
        self.last_order = None
        self.epoch = None
        self.notes = 0
        """Registered state, which one block's script may change."""
        self.will_exit_with = self.exit_code = None
        """The second is set once its script has left the loop and is exiting."""
        self.has_stopped = self.leads = False
        self.cut_off = False
        self.roll_call = None
        self.stalled_until = 0
        self.stint = self.kept = self.exchange_begun = None
        self.ended_stint = self.halted = 0

    @property
    def phase(self):
        late = any(block.name == self.name for block in self.job.attempt._training.rounds.late)
        return "late" if late else self.last_order

    @property
    def phases(self):
        return [self.phase, *["following"] * (self.followed is not None)] if self.alive else []

    def answer_roll_call(self):
        self.say(m.Present(self.roll_call))
        self.roll_call = None

    def receive(self, rank, message):
        if isinstance(message, m.CutShort):
            self.hurried = message.round
        elif isinstance(message, m.EndStint):
            self.ended_stint = message.round
        elif isinstance(message, m.Halt):
            self.halted = message.round
        elif isinstance(message, m.RollCall):
            self.roll_call = message.number
        elif isinstance(message, m.CancelCopy):
            self.cancelled = max(self.cancelled, message.copy)
        elif isinstance(message, s.Terminate):
            self.terminated = True
        elif isinstance(message, m.Score):
            self.evaluated[rank] += message.pieces
            if span := message.span:
                last = self.job.random.randrange(2)
                self.unsent[rank] = [m.ResultPiece(span, at, "", at == last) for at in range(last + 1)]
            self.outboxes[rank].append(m.Scored(self.unsent[rank].pop(0) if self.unsent[rank] else None))
        elif isinstance(message, m.Evaluated):
            pieces, self.evaluated[rank] = self.evaluated[rank] + message.pieces, []
            parts = sorted(part for piece in pieces if piece.last for part in range(*piece.span))
            assert parts == list(range(7)) or not pieces, "an evaluation lost or doubled a part"
            report = m.Report(self.anchor.total(), {"score": self.job.scores[self.epoch]})
            self.outboxes[rank].extend([report, m.Settled({"notes": str(self.notes)})])
        elif not isinstance(message, m.Welcome | m.Prepare | m.SetAside | m.TakeOverFiles):
            self.inboxes[rank].append(message)

    def run_script(self):
        """The code after a step."""
        if self.job.stop_at <= self.anchor.total() and not self.has_stopped:
            self.has_stopped = True
            self.say(m.Stop())
        if self.will_exit_with is not None and self.exit_code is None:
            self.exit_code = self.will_exit_with
            self.job.exit_codes.append(self.exit_code)
            self.say(m.Stop(exiting=True, led=self.leads))

    def say(self, message):
        for outbox in self.outboxes:
            outbox.append(message)

    def obey(self):
        orders = [inbox.popleft() for inbox in self.inboxes]
        assert len({type(order) for order in orders}) == 1, "a block's workers got different orders"
        self.last_order = type(orders[0]).__name__
        self.carry_out(orders)

    def carry_out(self, orders):
        job, order, say = self.job, orders[0], self.outboxes[0].append
        if self.followed is not None:
            assert isinstance(order, _FOR_FOLLOWERS), f"a follower was sent {order}"
        if isinstance(order, m.Scout | m.Train | m.Settle) and self.exit_code is None:
            self.leads = order.membership.first == self.name
        match order:
            case m.Scout():
                self.run_script()
                for outbox, own in zip(self.outboxes, orders, strict=True):
                    outbox.append(m.Scouted([min(end, job.end_of(start)) for start, end in own.spans]))
            case m.Train():
                if self.followed is None:
                    self.run_script()
                    self.epoch, self.layout = order.epoch, order.epoch * job.thaws
                else:
                    assert not any(step for own in orders for step in own.steps), (
                        "a follower was dealt samples"
                    )
                if not self.open:
                    self.first_uncommitted = order.round
                if order.discipline == "late":
                    self.open = {order.round: sum(self.open.values(), Counter())}
                if order.discipline == "exact" and order.round in self.open:
                    assert self.exchange_begun[1] == order.round, "a pass's gradients were left half sent"
                    assert self.exchange_begun[0] < order.membership.number
                work = self.open.setdefault(order.round, Counter())
                for outbox, own in zip(self.outboxes, orders, strict=True):
                    steps = own.steps
                    if order.round <= self.hurried and order.discipline != "exact":
                        steps = steps[: job.random.randint(0, len(steps))]
                    positions = [at for step in steps for span in step for at in range(*span)]
                    samples = [job.sample_at(order.epoch, at) for at in positions]
                    work.update(samples)
                    seconds = {"compute": self.step_s * sum(map(bool, steps))}
                    reached = max(
                        (order.global_steps[at + 1] for at, step in enumerate(steps) if step), default=0
                    )
                    stepped = [order.stage] if samples and order.discipline == "exact" else []
                    outbox.append(
                        m.Trained(
                            len(samples),
                            seconds,
                            1.0,
                            lr=job.random.random(),
                            global_step=reached,
                            optimizers=stepped,
                        )
                    )
                if self.has_followers or self.followed is not None:
                    self.say(m.LaidOut(order.round, str(self.layout)))
                assert order.positions[-1] <= job.size * job.budget.epochs
            case m.Exchange(membership, round, late):
                assert round == min(self.open)
                self.exchange_begun = membership.number, round
                layout = job.layouts.setdefault((membership.number, round), self.layout)
                assert layout == self.layout, "vectors of different lengths met"
                if self.name in late:
                    job.lateness.add("merged" if late[self.name] else "dropped")
                    self.open[round] = self.open[round] if late[self.name] else Counter()
                if self.name == membership.first:
                    job.anchors_sent[membership.number, round] = self.anchor
                job.posted.setdefault((membership.number, round), {})[self.name] = self.open[round].copy()
                self.link, self.received = order, None
            case m.Stint():
                self.stint = ModelStint(self, order)
            case m.Resupply():
                resupply(self, order)
            case m.Commit(ends_step=False):
                del self.open[min(self.open)]
                self.first_stage, self.received = self.received, None
                assert self.first_stage
            case m.Commit(samples, global_step):
                assert self.first_stage in (None, self.received), "a step's stages had different samples"
                self.first_stage, job.global_step, self.has_followers = None, global_step, False
                unfinished = samples < job.size * job.budget.epochs
                assert not unfinished or global_step < job.steps_per_epoch * job.budget.epochs
                round = min(self.open)
                del self.open[round]
                assert self.received is not None, "a commit came before the sum"
                if self.name in self.exchanged.late:
                    self.catch_up(round)
                self.anchor, self.received = self.anchor + self.received, None
                self.first_uncommitted = min(self.open, default=None)
                assert self.anchor.total() == samples
                assert job.anchors.setdefault(round, self.anchor) == self.anchor, "anchors differ"
            case m.Settle(compare=compare):
                self.run_script()
                self.say(m.Settled({"notes": str(self.notes)} if compare == "everything" else {}))
            case m.CloseEpoch():
                self.notes += job.random.random() < 0.3
                self.epoch = max(epoch for epoch, _ in self.anchor)
                self.say(m.Evaluate("score", 7))
            case m.Restore(from_storage=from_storage):
                assert not self.overwritten, "a block that had lost its initial state was to restore"
                sound = [manifest for manifest in job.sealed if from_storage and job.random.random() < 0.9]
                self.anchor = job.files[sound[-1].name] if sound else Counter()
                newest = sound[-1] if sound else None
                say(m.Restored(newest.name, newest.progress, newest.verdicts) if newest else m.Restored())
            case m.GiveState(copy=copy):
                assert not self.open, "state was given inside a round"
                self.offer, self.leaders_notes = (copy, self.anchor, self.notes, self.layout), None
            case m.GiveSlice(copy, span):
                assert not self.open, "a slice was given inside a round"
                self.offer, self.has_followers = (copy, self.anchor, span, self.layout), True
            case m.TakeSlice():
                self.taking, self.overwritten, self.followed = order, True, self.followed or 0
                self.open, self.first_stage = {}, None
            case m.TakeState():
                self.taking, self.overwritten = order, self.overwritten or order.parts is None
                if self.followed is not None:
                    job.joins.add("followed" if self.followed >= 1 else "cut short")
                    self.open, self.first_stage, self.followed = {}, None, None
            case m.LoadParts():
                if self.leaders_notes is not None:
                    self.notes, self.leaders_notes = self.leaders_notes, None
            case m.Save(name):
                assert not self.open
                self.saving = (name, self.anchor)
                if job.attempt._training.rounds.late:
                    job.lateness.add("saved without it")
            case m.Leave() | m.Finish():
                assert not self.open or self.followed is not None, "a block left with uncommitted work"
                if isinstance(order, m.Finish):
                    self.finish(order.membership)
                self.exit(self.exit_code or 0)

    def catch_up(self, round):
        job, weight = self.job, self.exchanged.late[self.name]
        missed = sum(self.first_uncommitted <= earlier < round for earlier in job.anchors)
        bound = math.inf if job.staleness == "unbounded" else job.staleness
        assert weight == pytest.approx((1 + missed) ** -0.5 if missed <= bound else 0)
        self.anchor = job.anchors_sent[self.exchanged.membership.number, round]

    def finish(self, membership):
        peers = [block for block in self.job.blocks if block.name in membership.blocks]
        heard = [block for block in peers if block.name in self.job.heard_exiting]
        if self not in heard:
            assert not any(block.exit_code for block in heard), "code ran on weights that a peer gave up on"
        self.job.finals.append(Final(membership.number, self.anchor, None if heard else self.notes))

    def _posted(self):
        return self.job.posted[self.link.membership.number, self.link.round]

    def link_can_finish(self):
        return self.link and len(self._posted()) == len(self.link.membership.blocks)

    def finish_link(self):
        order, posted = self.link, self._posted()
        self.link, self.exchanged = None, order
        self.received = sum(posted.values(), Counter())
        for outbox in self.outboxes:
            outbox.append(m.Exchanged(order.membership.number, order.round))

    @property
    def source(self):
        return next(block for block in self.job.blocks if f"{block.name}/0" == self.taking.sources[0])

    def copy_can_finish(self):
        """A copy from a block that has died ends only when it is cancelled."""
        return self.cancelled >= self.taking.copy or (
            self.source.alive and self.source.offer[0] >= self.taking.copy
        )

    def finish_copy(self):
        order, (copy, *state) = self.taking, self.source.offer
        if copy != order.copy or (self.cancelled >= copy and self.job.random.random() < 0.5):
            assert self.cancelled >= order.copy or self.cut_off or self.leaving, "a giver moved on too soon"
            self.fail_copy()
            return
        if isinstance(order, m.TakeSlice):
            anchor, (start, end), self.layout = state
            assert start == 0 or (start, anchor) == (self.followed, self.anchor), (
                "a follower fell out of step"
            )
            self.anchor, self.followed, self.taking = anchor, end, None
            return
        if order.parts is None:
            self.anchor, self.notes, self.layout = state
        else:
            self.leaders_notes = state[1]
        self.taking = None
        self.say(m.StateTaken(order.copy))

    def fail_copy(self):
        self.outboxes[0].append(m.CopyFailed(self.taking.copy, "stalled"))
        self.taking = None

    @property
    def leaving(self):
        return any(isinstance(order, m.Leave) for order in self.inboxes[0])

    def break_link(self):
        self.outboxes[0].append(m.TransportFailed(self.link.membership.number, "reset"))
        self.link = None

    def finish_saving(self):
        (name, anchor), self.saving = self.saving, None
        self.job.files[name] = anchor
        self.outboxes[0].append(m.Saved(name, error="no room" if self.job.mishap(0.2) else None))

    def exit(self, code):
        self.alive = False
        for outbox in self.outboxes:
            outbox.extend([s.Exited(code, self.terminated), s.Closing()])

    def deliver(self, rank):
        message = self.outboxes[rank].popleft()
        if isinstance(message, m.Stop) and message.exiting and not self.job.finishing:
            self.job.heard_exiting.add(self.name)
        supervisor = isinstance(message, s.Exited | s.Closing | s.Noticed)
        (self.job.attempt.supervisor_said if supervisor else self.job.attempt.worker_said)(
            self.name, rank, message
        )

    def awaits_fragment(self):
        """Such a round gets no further than the slowest block, until there is a new membership."""
        order, job = self.inboxes[0][0], self.job
        if not (isinstance(order, m.Train) and order.plan.fragments):
            return False
        assert not self.has_followers, "fragments went to a follower"
        job.injected.add("fragments")
        (begun := job.begun.setdefault(order.round, set())).add(self.name)
        return begun != set(order.membership.blocks) and not all(
            any(
                isinstance(one, m.Exchange) and one.membership.number > order.membership.number
                for one in inbox
            )
            for inbox in self.inboxes
        )

    def moves(self):
        moves = [lambda rank=rank: self.deliver(rank) for rank in range(self.size) if self.outboxes[rank]]
        if self.alive and self.job.now >= self.stalled_until:
            moves += [self.answer_roll_call] if self.roll_call else []
            busy = self.taking or self.stint or not all(self.inboxes)
            moves += [self.obey] if not (busy or self.awaits_fragment()) else []
            moves += self.stint.moves() if self.stint else []
            moves += [self.finish_copy] if self.taking and not self.hung and self.copy_can_finish() else []
            moves += [self.finish_link] if self.link_can_finish() and not self.stint else []
            moves += [self.finish_saving] if self.saving else []
            moves += [partial(self.exit, EXIT_CUT_OFF)] if self.cut_off and self.job.finishing else []
        return moves


class SimulatedJob:
    def __init__(self, seed, staleness=0, fragments=None, *, exact=False, aim=None):
        """`aim` is a fault and a phase. It strikes the first block that comes to that phase."""
        self.exact, self.aim = exact, aim
        self.random = rng = random.Random(seed)
        self.staleness = staleness
        self.size = rng.randint(1, 40) + 100 * bool(staleness or exact)
        self._draw_budget()
        self.global_step = 0
        self.trained_bytes = rng.choice([1, 2, 3, 9]) * SMALL_BYTES
        self.thaws = rng.random() < 0.3
        """Whether each epoch trains other parameters."""
        self.joins, self.lateness, self.layouts = set(), set(), {}
        self.begun = {}
        """The blocks that have come to each round of fragments."""
        self.minimum = rng.randint(1, 3)
        sync = {
            "local_steps": rng.randint(1, 2),
            "block_rounds": rng.randint(1, 2),
            "warmup": rng.choice([0, 0.3]),
            "auto": rng.random() < 0.2,
            "qsr_alpha": rng.choice([None, None, 0.5]),
            "max_period": 5,
        }
        if staleness:
            sync |= {"staleness": staleness, "local_steps": 2}
        if fragments:
            sync |= {"fragments": fragments, "local_steps": 2, "overlap": False}
        if exact:
            sync = {"local_steps": 1}
        self.scores = [rng.randint(1, 4) for _ in range(self.budget.epochs)]
        self.rule = rng.choice([None, None, {"patience": 1}, {"patience": 2}, {"target": 4}])
        self.stop_at = rng.choice([math.inf, math.inf, rng.randint(1, self.size * self.budget.epochs)])
        goal = {"metric": "score", "mode": "max"}
        spec = JobSpec(
            command="train",
            workers={"min": self.minimum},
            sync={"overlap": rng.random() < 0.5} | sync,
            checkpoints={"every_s": rng.choice([0.1, 1, 100]), "best": goal},
            stop=self.rule and goal | self.rule,
        )
        self.now = 0.0
        self.faults_left = rng.randint(1, 6)
        self.blocks, self.retire, self.injected = [], {}, set()
        self.posted, self.anchors, self.anchors_sent, self.files = {}, {}, {}, {}
        self.last_steps = set()
        """The steps of stints in which some block has voted to stop."""
        self.sealing, self.sealed, self.finals = deque(), [], []
        self.exit_codes, self.heard_exiting = [], set()
        settings = AttemptSettings(job_id="job", attempt=1, secret="", spec=spec, storage="", silence_s=0.35)
        self.attempt = Attempt(settings, lambda: self.now, self.sealing.append, _ignore)
        for _ in range(rng.randint(1, 3) + bool(staleness or exact)):
            self.add_block()

    def _draw_budget(self):
        """`_starts` has the first sample of each shard or batch."""
        rng, size = self.random, self.size
        batch_size = rng.randint(1, 9) + 8 * self.exact
        kind, order = rng.choice(["indexed", "shards", "batches"]), None
        cuts = sorted(rng.randint(0, size) for _ in range(rng.randint(0, 8)))
        self._starts, self.steps_per_epoch = [0, *cuts, size], -(-size // batch_size)
        if kind == "shards":
            order = ShardOrder(len(cuts) + 1, min(rng.randint(1, 4), len(cuts) + 1, batch_size))
        elif kind == "batches":
            self._starts = sorted(set(self._starts))
            self.steps_per_epoch = len(self._starts) - 1
            order = BatchOrder(self.steps_per_epoch)
        epochs, optimizers = rng.randint(1, 4), rng.choice([1, 1, 2])
        if self.exact:
            epochs, optimizers = min(epochs, 2), 1
        self.budget = Budget(size * (kind != "shards"), batch_size, epochs, "epochs", None, order, optimizers)

    def end_of(self, position):
        lengths = dict(enumerate(end - start for start, end in pairwise(self._starts)))
        return segment_of(position) + lengths.get(position % PASS // SEGMENT, 0)

    def sample_at(self, epoch, position):
        if not self.budget.order:
            return epoch, position
        assert position < self.end_of(position), "a sample was dealt that does not exist"
        return position // PASS, self._starts[position % PASS // SEGMENT] + position % SEGMENT

    def run(self):
        """Returns the last status. `injected` then holds each fault, with its victim's phase."""
        for _ in range(100_000):
            moves = [move for block in self.blocks for move in block.moves()]
            moves += [self.seal] if self.sealing else []
            in_rare_phase = [block for block in self.blocks if block.alive and block.phase in _RARE]
            if self.aim and (targets := [one for one in self.blocks if self.aim[1] in one.phases]):
                self.strike(self.random.choice(targets), self.aim[0])
                self.aim = None
            elif self.exact and self.blocks_are_uneven() and self.mishap(0.1):
                self.inject_fault([block for block in self.blocks if block.alive and block.stint])
            elif in_rare_phase and self.mishap(0.01 if self.staleness else 0.1):
                self.inject_fault(in_rare_phase)
            elif self.mishap(0.002 if self.staleness or self.exact else 0.03):
                self.inject_fault([block for block in self.blocks if block.alive])
            elif self.staleness and self.random.random() < 0.01:
                self.random.choice(self.blocks).stalled_until = self.now + self.random.uniform(0, 3)
            elif moves and self.random.random() < 0.95:
                self.random.choice(moves)()
            elif (status := self.tick()).outcome:
                return status
        raise AssertionError("the job is stuck")

    @property
    def finishing(self):
        return self.attempt._training.finishing is not None

    def blocks_are_uneven(self):
        return len({block.stint.step for block in self.blocks if block.alive and block.stint}) > 1

    def mishap(self, chance):
        happens = self.faults_left > 0 and self.random.random() < chance
        self.faults_left -= happens
        return happens

    def add_block(self):
        block = ModelBlock(self, f"b{len(self.blocks)}", self.random.randint(1, 2))
        self.blocks.append(block)
        for rank in range(block.size):
            send = partial(block.receive, rank)
            self.attempt.supervisor_called(s.Supervising("", block.name, rank, block.size, 0), send, _ignore)
            worker = WorkerHandle(0, send, partial(setattr, block, "cut_off", True))
            self.attempt.worker_called(m.Hello("", block.name, rank, block.size, 0, self.budget), worker)

    def inject_fault(self, living):
        fault = self.random.choice(
            ["kill", "silence", "zombie", "notice", "retire", "link", "exit", *["join"] * 3]
        )
        if fault == "join" or not living:
            self.add_block()
            return
        self.strike(self.random.choice(living), fault)

    def strike(self, block, fault):
        self.injected |= {(fault, phase) for phase in block.phases}
        if fault == "kill":
            block.exit(-9)
        elif fault == "silence":
            block.alive = False
            for outbox in block.outboxes:
                outbox.clear()
        elif fault == "zombie":  # It is written off, but carries on with whatever it had been told.
            self.attempt.supervisor_hung_up(block.name, 0)
        elif fault == "notice":
            block.outboxes[-1].append(s.Noticed("drain", 30))
        elif fault == "retire":
            self.retire[block.name] = "shrink"
        elif fault == "exit":
            block.will_exit_with = self.random.choice([0, 1])
        elif block.taking and self.random.random() < 0.5:
            block.fail_copy()
        elif block.taking and block.followed is not None:
            block.hung = True
            block.outboxes[0].append(m.Stuck(""))
        elif block.link:
            block.break_link()

    def seal(self):
        manifest = self.sealing.popleft()
        assert self.files[manifest.name].total() == manifest.progress.samples
        if not (error := "no room" if self.mishap(0.1) else None):
            self.sealed.append(manifest)
        self.attempt.sealed(manifest, error)

    def tick(self):
        """Time passes, and the control plane tops the job up to its minimum."""
        self.now += TICK_S
        for block in self.blocks:
            for rank in range(block.size * (block.alive or any(block.outboxes))):
                self.attempt.supervisor_said(block.name, rank, s.Heartbeat())
        self.attempt.tick()
        status = self.attempt.polled(Poll("", DesiredState(self.minimum, dict(self.retire)), 0))
        workers = 0
        for block, seen in zip(self.blocks, status.blocks, strict=True):
            if seen.state not in ("ending", "ended"):
                workers += block.size
            elif block.terminated and block.alive and self.random.random() < 0.3:
                block.exit(-9)
        if workers < self.minimum and not (status.training.finishing or status.error):
            self.add_block()
        return status


def _ignore(*_):
    pass
