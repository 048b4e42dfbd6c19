"""What a worker and its job's coordinator say to each other.

A round is three orders: `Train`, `Exchange`, `Commit`. With overlap, the next round's `Train` comes before
the `Commit`. If the script steps several optimisers in turn, an exact step takes a round for each of those
*stages*. Every worker of a block is sent the same orders in the same sequence, and carries each of them out,
stale or not. That keeps a block's own collectives matched whatever happens to other blocks.

A `Stint` stands for many exact rounds, which the workers commit among themselves.
"""

from dataclasses import dataclass, field
from typing import Literal

from shoal.protocol.progress import Budget, Progress, Span, Verdicts
from shoal.protocol.version import PROTOCOL
from shoal.spec import Goal
from shoal.sync_spec import Compression, Sync, TransportName

Activity = Literal[
    "compute", "input", "block_averaging", "global_averaging", "waiting", "evaluation", "checkpoint", "resize"
]
"""What a worker's training thread can be doing. `waiting` is for the link and for other blocks."""

Discipline = Literal["exact", "local_sgd", "overlapped", "fragmented", "late"]
"""When a round closes, and what its commit applies."""

Comparison = Literal["nothing", "networks", "everything"]
"""Which parts of their state workers compare. `networks` leaves out what is registered and holds no
weights, such as running sums, which within an epoch may rightly differ between workers."""


@dataclass(frozen=True)
class Membership:
    """The blocks that train together, oldest first, with their sizes."""

    number: int
    blocks: dict[str, int]
    sharded: bool = False
    transport: TransportName = "gloo"

    @property
    def first(self) -> str:
        return next(iter(self.blocks))

    @property
    def workers(self) -> int:
        return sum(self.blocks.values())

    @property
    def replicas(self) -> int:
        """The copies of the model. Each is dealt samples of its own."""
        return len(self.blocks) if self.sharded else self.workers


@dataclass(frozen=True)
class Fragments:
    """How the weights are averaged in parts within a round. Each part leaves once in a period."""

    count: int
    lag: int
    """The steps after which a fragment's mean is mixed in."""
    periods: int
    """How many periods the round has."""


@dataclass(frozen=True)
class RoundPlan:
    """How a round is to be trained."""

    batch_size: int
    local_steps: int = 1
    block_rounds: int = 1
    noise_scale: float | None = None
    measure_noise: bool = False
    speeds: dict[str, float] = field(default_factory=dict)
    """The speed of each block that is to take fewer steps, as a share of the fastest block's."""
    largest_pass: int | None = None
    """A worker's share at the job's smallest size, which is what it is known to have memory for."""
    best_score: float | None = None
    """The score that a reported value must beat for its weights to be kept."""
    overlap: bool = False
    compression: Compression = "none"
    fragments: Fragments | None = None
    efficiency: float = 1.0
    """What each sample counts towards the budget. It is below 1 only for a budget in effective samples."""

    @property
    def period(self) -> int:
        """The steps between two averages of a weight over all blocks."""
        return self.local_steps * self.block_rounds

    @property
    def steps(self) -> int:
        return self.period * (self.fragments.periods if self.fragments else 1)


# From a worker.


@dataclass(frozen=True)
class Hello:
    secret: str
    block: str
    rank: int
    size: int
    pid: int
    budget: Budget
    protocol: int = PROTOCOL


@dataclass(frozen=True)
class Ready:
    """The script has reached its loop, and its block's workers have found each other."""


@dataclass(frozen=True)
class Restored:
    """From a block's first worker: the block holds this checkpoint, or the script's initial state."""

    checkpoint: str | None = None
    progress: Progress | None = None
    verdicts: Verdicts = field(default_factory=Verdicts)
    problems: list[str] = field(default_factory=list)
    """Why each newer checkpoint was passed over."""
    damaged: list[str] = field(default_factory=list)
    """The names of the checkpoints that failed their checksums."""
    changes: list[str] = field(default_factory=list)
    """In a job that continues another: the script's new settings, which have replaced the checkpoint's."""
    refusal: str | None = None
    """Why such a job cannot go on from the other's checkpoint. The block then holds no state."""


@dataclass(frozen=True)
class NodeUnfit:
    """The worker's node cannot serve this job, which is no fault of the script's."""

    reason: str


@dataclass(frozen=True)
class Listening:
    """Comes before `Ready`: where other workers can fetch this one's state."""

    address: str
    trained_bytes: int
    """The size of the parameters that it trains."""


@dataclass(frozen=True)
class LaidOut:
    """Follows `Trained` in a round with a slice: a hash of the layout of the vector that it will exchange."""

    round: int
    layout: str


@dataclass(frozen=True)
class StateTaken:
    """The answer to a `TakeState`."""

    copy: int


@dataclass(frozen=True)
class CopyFailed:
    """A `TakeState` or a `TakeSlice` was cancelled, or made no progress for too long."""

    copy: int
    error: str


@dataclass(frozen=True)
class Trained:
    """The answer to a `Train`."""

    samples: int
    """How many of its samples the worker trained on, counted from the first."""
    seconds: dict[Activity, float] = field(default_factory=dict)
    """The time spent on each activity since the worker's last answer."""
    loss: float | None = None
    noise: tuple[float, float] | None = None
    """Estimates of the gradient's variance per sample and of its squared norm."""
    lr: float | None = None
    rates: list[float] | None = None
    """Each parameter group's learning rate."""
    weight: float | None = None
    """What `loss` is a mean over. By default it is the samples."""
    global_step: int = 0
    """The highest that the worker has reached, or will reach at the commit."""
    optimizers: list[int] = field(default_factory=list)
    """In an exact round, the optimisers that the script has given a loss."""

    @property
    def compute_s(self) -> float:
        """How long the work would have taken with nothing to average."""
        return self.seconds.get("compute", 0) + self.seconds.get("input", 0)


@dataclass(frozen=True)
class Scouted:
    """The answer to a `Scout`: for each span, its end or else the end of its shard or batch."""

    reached: list[int]


@dataclass(frozen=True)
class Listed:
    """The worker has drawn a pass's order from the script's sampler. All must draw the same."""

    pass_number: int
    checksum: int


@dataclass(frozen=True)
class Skipped:
    """The worker did not take the step at this position, because its gradient was not finite."""

    position: int
    samples: int
    """How many of the step's samples were this worker's."""
    in_a_row: int
    """It leaves out the steps after which the loss scale could still be lowered."""


@dataclass(frozen=True)
class Exchanged:
    """The answer to an `Exchange`: the worker holds its share of the sum over all blocks."""

    membership: int
    round: int
    link_s: float = 0
    sent_bytes: int = 0
    fragment_s: float = 0
    """The median time on the link of the round's fragments, which `link_s` leaves out."""
    cpu_s: float = 0
    """The processor's time on the link's thread: the least for a fragment, or else for the exchange."""


@dataclass(frozen=True)
class Present:
    """The answer to a `RollCall`."""

    roll_call: int


@dataclass(frozen=True)
class Stepped:
    """From a stint's first worker, about twice a second: every block has taken this many of its steps."""

    steps: int
    loss_sum: float
    loss_weight: float
    """Both are over all workers, and over the steps since it last said so."""


@dataclass(frozen=True)
class Waiting:
    """In a stint: the worker has been waiting long for other blocks, or is so no longer."""

    waiting: bool


@dataclass(frozen=True)
class StintEnded:
    """The answer to a `Stint`. The worker has taken so many steps, and has trained the next."""

    steps: int
    before: Trained
    sent_bytes: int
    """What those steps add up to."""
    loss: float | None
    """The whole batch's, in the last of them."""
    work: Trained
    exchanged: Exchanged | None
    """Its answers for the next step. It may lack that step's sum only after a `Halt`."""


@dataclass(frozen=True)
class TransportFailed:
    """The worker could not reach another block."""

    membership: int
    error: str
    lasting: bool = False
    """Whether the worker cannot use the membership's transport at all."""


@dataclass(frozen=True)
class Evaluate:
    """After an epoch: this worker would share an evaluation with those that ask for the same."""

    what: str
    parts: int
    """How many batches or shards there are to share."""


@dataclass(frozen=True)
class ResultPiece:
    """Some bytes of the result of scoring a span of an evaluation's parts."""

    span: Span
    offset: int
    base64: str
    last: bool


@dataclass(frozen=True)
class Scored:
    """The answer to a `Score`: the next piece of this worker's result, if any is left."""

    piece: ResultPiece | None


@dataclass(frozen=True)
class Settled:
    """The answer to a `Settle` or a `CloseEpoch`. It follows all of the script's own messages."""

    digests: dict[str, str] = field(default_factory=dict)
    """A hash of each part of the state that is to be compared."""
    seconds: dict[Activity, float] = field(default_factory=dict)
    following: list[str] = field(default_factory=list)
    """The parts that follow this worker's own weights, such as their average, and so rightly differ."""


@dataclass(frozen=True)
class Report:
    samples: int
    values: dict[str, float]
    weights_held: bool = False
    """The values include a new best, and the leader holds a copy of the weights that earned it."""


@dataclass(frozen=True)
class Warned:
    """Something that the job's owner should know."""

    message: str


@dataclass(frozen=True)
class SkipEpoch:
    """The script broke out of the epoch's batches."""


@dataclass(frozen=True)
class Stop:
    """The script wants training to end."""

    exiting: bool = False
    """Whether it has left its loop and is exiting, with a status that only its supervisor will learn."""
    led: bool = False
    """Whether it ran the code after the loop as the leader."""


@dataclass(frozen=True)
class Preempted:
    """The worker was sent SIGTERM."""


@dataclass(frozen=True)
class Moving:
    """The training thread gets on, or compiles. It is said about ten times in each `hang_after_s`."""


@dataclass(frozen=True)
class Alive:
    """The watchdog's thread gets to run. It is said about ten times in each `hang_after_s`."""


@dataclass(frozen=True)
class Stuck:
    stack: str


@dataclass(frozen=True)
class Saved:
    """A checkpoint's files are in storage, unless there is an error."""

    name: str
    pause_s: float = 0
    size_bytes: int = 0
    sha256: dict[str, str] = field(default_factory=dict)
    format: int = 1
    """The earliest format of checkpoints whose readers understand these files."""
    frozen: list[tuple[str, int]] | None = None
    """Set if frozen tensors are stored apart: the checksum and size of each one cut out of the weights."""
    shards: dict[str, int] | None = None
    """From a sharded block: the size of each of its workers' files."""
    error: str | None = None
    refused: bool = False
    """Whether the error is that a sharded block's workers do not all hold the best weights."""
    diverged: bool = False
    """Whether the error is that the weights are not finite."""
    held: Report | None = None
    """For a `SaveBest`: the report that earned the weights."""


@dataclass(frozen=True)
class StorageTrouble:
    """Storage cannot be read. The worker keeps trying."""

    error: str


# From the coordinator.


@dataclass(frozen=True)
class Welcome:
    """The answer to `Hello`."""

    sync: Sync
    leads: bool
    """Whether this block leads, until a membership says otherwise."""
    refusal: str | None = None
    best: Goal | None = None
    check: bool = False
    gpus: bool = False
    """Whether the job's workers are given any."""


@dataclass(frozen=True)
class Restore:
    """No block holds the job's state: take it from the newest sound checkpoint, if there may be one."""

    attempt: int
    from_storage: bool
    newest: str | None = None
    """A checkpoint that is known to exist. A node that cannot see it does not see the job's storage."""


@dataclass(frozen=True)
class Prepare:
    """The answer to `Listening`: connect to these members and warm up, before `Ready`."""

    sources: list[str]


@dataclass(frozen=True)
class GiveSlice:
    """Before a `Train`: let followers fetch a span of the state, as it now is, while the round is trained."""

    copy: int
    span: tuple[float, float]
    """From one share of the state to another."""
    place: int
    """This block's place among the members, of which the first `givers` divide the slice between them."""
    givers: int
    exact: bool
    """Whether the round is."""


@dataclass(frozen=True)
class TakeSlice:
    """Fetch the slice, and then follow the round: take its commit, without running the script."""

    copy: int
    sources: list[str]
    exact: bool


@dataclass(frozen=True)
class GiveState:
    """At a round boundary: let other workers fetch the state, or these parts of it."""

    membership: Membership
    copy: int
    parts: list[str] | None = None


@dataclass(frozen=True)
class TakeState:
    """Fetch what differs from the leader's state, and load it. Parts wait for a `LoadParts`."""

    membership: Membership
    copy: int
    sources: list[str]
    """The addresses of the leader, and then of other workers that may hold the same bytes."""
    parts: list[str] | None = None
    exact: bool = True
    """Whether the next round is, so that even the optimiser's moments must be the leader's."""


@dataclass(frozen=True)
class LoadParts:
    """Every block has the leader's version of these parts: give it to each worker."""

    parts: list[str]


@dataclass(frozen=True)
class CancelCopy:
    """Give up this copy and those before. It acts on arrival."""

    copy: int


@dataclass(frozen=True)
class Scout:
    """Read these samples of a stream ahead of their turn, to find out whether they exist."""

    membership: Membership
    epoch: int
    position: int
    spans: list[Span]
    still_open: list[int]
    """The shards that samples may yet be dealt from, by their first positions."""


@dataclass(frozen=True)
class Train:
    """Train on these samples. In an exact round a second `Train` may add those of a block that was lost."""

    membership: Membership
    round: int
    discipline: Discipline
    plan: RoundPlan
    epoch: int
    steps: list[list[Span]]
    """For each step, this worker's samples."""
    positions: list[int]
    """The job's position before each step, and after the last."""
    global_steps: list[int]
    """Its `global_step` at those positions."""
    sizes: list[int]
    """For each step, the samples of all workers. Positions rise by less if they are effective samples."""
    worker: int = 0
    """This worker's place among all the members' workers."""
    stage: int = 0
    """In an exact round: how many losses each batch has already given to other optimisers."""


@dataclass(frozen=True)
class Exchange:
    """Sum the round's work over all blocks. It is repeated under a new membership if a block is lost."""

    membership: Membership
    round: int
    late: dict[str, float] = field(default_factory=dict)
    """The blocks that have missed commits, each with what its samples count in the mean."""


@dataclass(frozen=True)
class Commit:
    """Every block holds the sum: apply it."""

    samples: int
    global_step: int
    rates: list[float] | None = None
    """The learning rates of the oldest worker that trained, with which an exact step is taken everywhere."""
    ends_step: bool = True
    """If not, the next round is the same step's next stage."""
    loss: float | None = None
    """The mean of the round's losses over all workers."""
    blocks: int = 1
    """The members, whose work the sum holds. Followers do not count."""
    empty: bool = False
    """Whether no site's work is in the sum, so that the outer optimiser must not step."""


@dataclass(frozen=True)
class Stint:
    """Take these exact steps, each a round, until some worker votes to stop. Leave that step uncommitted."""

    membership: Membership
    round: int
    """The number of the first."""
    plan: RoundPlan
    epoch: int
    batches: list[list[Span]]
    positions: list[int]
    """The job's position before each step, and after the last."""
    global_steps: list[int]
    watched: list[str]
    """The metrics that may stop training. A worker that reports one votes to stop."""


@dataclass(frozen=True)
class EndStint:
    """Vote to stop. It acts on arrival."""

    round: int


@dataclass(frozen=True)
class Halt:
    """The stint's membership is over: wait for no more of its sums. It acts on arrival."""

    round: int


@dataclass(frozen=True)
class Resupply:
    """After a `Halt`: one block sends the last sum that it took to the blocks that are a step behind."""

    membership: Membership
    round: int
    giver: str
    takers: list[str]


@dataclass(frozen=True)
class Settle:
    """Let the script run the code that follows its last step, and then answer."""

    membership: Membership
    compare: Comparison


@dataclass(frozen=True)
class CloseEpoch:
    """Let the script run the code that follows an epoch's batches, and then answer."""

    membership: Membership


@dataclass(frozen=True)
class Save:
    name: str


@dataclass(frozen=True)
class SaveBest:
    """Store the weights that the leader holds a copy of."""

    name: str


@dataclass(frozen=True)
class Leave:
    """Exit: the block has retired."""


@dataclass(frozen=True)
class Finish:
    """Training is over: leave the loop."""

    membership: Membership
    samples: int


@dataclass(frozen=True)
class CutShort:
    """Skip the samples left in this round and those before. Unlike an order, it acts on arrival."""

    round: int


@dataclass(frozen=True)
class SetAside:
    """The others go on without this block: give up the links of earlier memberships. It acts on arrival."""

    membership: int


@dataclass(frozen=True)
class RollCall:
    """An exchange is overdue: say that this worker has not frozen. It acts on arrival."""

    number: int


@dataclass(frozen=True)
class TakeOverFiles:
    """To a new leader: the last leader's files are in storage, or never will be. It acts on arrival."""


@dataclass(frozen=True)
class Score:
    """A turn of an evaluation. Like `Evaluated`, it goes only to a worker that waits in one."""

    span: Span | None
    """The parts that this worker is to score now."""
    piece_bytes: int
    pieces: list[ResultPiece]
    """What all workers sent in the last turn."""


@dataclass(frozen=True)
class Evaluated:
    """The evaluation is over. A worker that has been sent no piece at all is to do it alone."""

    pieces: list[ResultPiece]


@dataclass(frozen=True)
class PeerAddress:
    """How blocks find each other. The coordinator passes it on to the lane's other carriers."""

    membership: int
    key: str
    hex: str
    lane: int = 0


_Answer = Restored | StateTaken | LaidOut | Scouted | Trained | Exchanged | Scored | Settled | Saved | Moving
_Request = Hello | Listening | Ready | Listed | Evaluate | Report | SkipEpoch | Stop | PeerAddress
_Trouble = NodeUnfit | Skipped | TransportFailed | CopyFailed | Warned | Preempted | Stuck | StorageTrouble
_InStint = Stepped | Waiting | StintEnded
FromWorker = _Answer | Present | Alive | _Request | _Trouble | _InStint

_RoundOrder = Scout | Train | Exchange | Commit | Stint | Resupply
CopyOrder = GiveSlice | TakeSlice | GiveState | TakeState | LoadParts
_StateOrder = Restore | Prepare | CopyOrder | Save | SaveBest
_ScriptOrder = Settle | CloseEpoch | Score | Evaluated | Leave | Finish
Order = _RoundOrder | _StateOrder | _ScriptOrder
ToWorker = (
    Welcome
    | Order
    | CutShort
    | EndStint
    | Halt
    | SetAside
    | RollCall
    | CancelCopy
    | TakeOverFiles
    | PeerAddress
)
