"""The job spec: what a user asks for.

A new field is declared here with a default, and gets a row in `docs/reference/spec.md`. Files, request
bodies, `--set` and the JSON Schema follow. A job's process sees only what `WorkerSettings` passes on.
"""

import json
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, PlainSerializer, field_validator, model_validator

from shoal.chain_spec import InputName, InputSource
from shoal.spec_fields import Count, Label, Seconds
from shoal.spec_fields import Section as Section
from shoal.sync_spec import AUTO_SYNC, default_sync
from shoal.sync_spec import Sync as Sync

MAX_WORKERS = 100_000
MAX_PRIORITY = 10**6
_LEAST_PART_OF_A_GPU = 0.01
FIXED_SIZE_ADVICE = "set `elastic: false` in the spec, or leave `--elastic` out of `shoal run`"
"""For messages. A job does not record whether it came from a file or from `shoal run`."""
MAX_LABELS = 50
SITE_LABEL = "shoal/site"
"""The label by which a node says which site's data it holds."""

Mode = Literal["min", "max"]
WorkerCount = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Priority = Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]


def _names_a_variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} cannot name a variable: use letters, digits and _")
    return name


def _names_a_label(name: str) -> str:
    if "=" in name:
        raise ValueError(f"{name!r} cannot name a label, since filters are written NAME=VALUE")
    return name


def _names_an_output(path: str) -> str:
    if path.startswith(("/", "~")) or "://" in path or ".." in path.split("/"):
        raise ValueError(f"{path!r} must be a path inside the job's working folder, such as out/, without ..")
    if {"*", "?", "$"} & set(path):
        raise ValueError(f"{path!r} is taken as it is: name a folder or a file, with no pattern or variable")
    if "\\" in path or not path.isprintable() or path != path.strip():
        raise ValueError(f"{path!r} has a backslash, a control character, or a space at one end")
    return path


def _whole_or_part_of_one(gpus: float) -> float:
    if gpus == int(gpus):
        return int(gpus)
    if gpus > 1:
        nearest = f"{int(gpus)} or {int(gpus) + 1}"
        raise ValueError(f"a worker has whole GPUs or a part of one, so not {gpus}: ask for {nearest}")
    if gpus < _LEAST_PART_OF_A_GPU:
        raise ValueError(f"the least part of a GPU is {_LEAST_PART_OF_A_GPU}; for no GPU, write 0")
    return gpus


GpuCount = Annotated[
    float,
    Field(ge=0, le=64),
    AfterValidator(_whole_or_part_of_one),
    # Whole numbers stay integers, so that a job's fingerprint is the one that release 0.1.0 gave it.
    PlainSerializer(lambda gpus: gpus, return_type=int | float),
]
OutputPath = Annotated[Label, AfterValidator(_names_an_output)]
Variable = Annotated[Label, AfterValidator(_names_a_variable)]
LabelName = Annotated[Label, AfterValidator(_names_a_label)]
LabelValue = Annotated[str, Field(max_length=200)]


class Workers(Section):
    """How many workers a job can use, what each needs, and where they may run."""

    min: WorkerCount = Field(1, description="With fewer than this, the job saves and waits.")
    max: WorkerCount = Field(1, description="Defaults to `min`.")
    per_block: WorkerCount | None = Field(
        None, description="The most workers in one block. If `sharded`, exactly this many, by default `min`."
    )
    sharded: bool = Field(
        False,
        description="Each block has exactly `per_block` workers, who share one copy of the model.",
        exclude_if=lambda sharded: not sharded,  # Release 0.1.0 refuses the field.
    )
    gpus: GpuCount | None = Field(
        None,
        description="GPUs per worker, or a part of one, such as 0.5. By default 1 on a cluster with GPUs.",
    )
    cpus: int = Field(1, ge=1, le=4096, description="CPUs per worker.")
    memory_gb: float = Field(0, ge=0, le=10**6, description="Memory per worker.")
    gpu_type: Label | None = Field(None, description="As the cluster names it, such as `A100`.")
    node_labels: dict[Label, str] = Field({}, description="Labels that a node must have.")
    spot: bool = Field(True, description="Whether spot nodes may be used.")

    @property
    def per_replica(self) -> int:
        """The workers that hold one copy of the model: a sharded job's block, or else one."""
        return (self.per_block or self.min) if self.sharded else 1

    @property
    def shares_gpu(self) -> bool:
        return 0 < (self.gpus or 0) < 1

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.sharded and self.per_block and "min" not in self.model_fields_set:
            object.__setattr__(self, "min", self.per_block)
        if "max" not in self.model_fields_set:
            # It stays unset, so that it follows `min` again when that is overridden.
            object.__setattr__(self, "max", self.min)
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self

    @model_validator(mode="after")
    def _alone_on_a_part(self) -> Self:
        # NCCL refuses two ranks on one GPU, and on two GPUs a job would do better with one whole.
        if self.shares_gpu and (self.max > 1 or self.sharded):
            instead = "cannot be sharded" if self.sharded else f"has one worker, not {self.max}"
            raise ValueError(
                f"a job with a part of a GPU ({self.gpus}) {instead}. For more, ask for whole GPUs"
            )
        return self

    @model_validator(mode="after")
    def _in_whole_blocks(self) -> Self:
        block = self.per_replica
        for name, count in (("min", self.min), ("max", self.max)):
            if over := count % block:
                nearest = " or ".join(str(size) for size in (count - over, count - over + block) if size)
                raise ValueError(
                    f"a sharded job has only whole blocks, so {name} ({count}) must be a multiple of "
                    f"per_block ({block}{'' if self.per_block else ', as min'}), such as {nearest}"
                )
        return self


def exactly(workers: Any) -> dict[str, int] | None:
    """The bounds that `workers: 2` stands for. None if the value is no such number."""
    is_count = type(workers) in (int, float) and 1 <= workers <= MAX_WORKERS and workers == int(workers)
    return {"min": int(workers), "max": int(workers)} if is_count else None


class Goal(Section):
    """A metric, and which way is better."""

    metric: Label = Field(description="`loss`, or a name that the script reports.")
    mode: Mode = "min"

    def score(self, value: float) -> float:
        """The value, signed so that higher is better."""
        return value if self.mode == "max" else -value


class StopRule(Goal):
    """Ends a job early, once its metric reaches a target or stops improving."""

    target: float | None = Field(None, description="The value that is good enough.")
    patience: Count | None = Field(
        None,
        description="Epochs in a row without an improvement; reported values, "
        "if the script has no Loop, or its budget is in steps or samples, or is one epoch.",
    )
    min_delta: float = Field(0, ge=0, description="The smallest change that counts as an improvement.")

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if self.target is None and self.patience is None:
            raise ValueError("give a target, a patience or both")
        return self


class Checkpoints(Section):
    """When checkpoints are written, and which are kept."""

    every_s: Seconds | None = Field(None, description="By default it follows cost and failure rate.")
    keep: Count = Field(2, description="How many of the latest are kept.")
    best: Goal | None = Field(
        None, description="Also keep the weights that earned the best value of this metric."
    )


class AdaptiveBatch(Section):
    """The bounds within which the scheduler may choose the global batch."""

    min: Count | None = Field(None, description="Defaults to the script's `batch_size`.")
    max: Count
    effective_samples: bool = Field(
        False,
        description="Train until the job has learnt as much as at the script's batch. "
        "A sample of a larger batch then counts less than one.",
        exclude_if=lambda effective: not effective,  # Release 0.1.0 refuses the field.
    )

    def bounds(self, base: int) -> tuple[int, int]:
        """The smallest and the largest batch, for a script whose own is `base`."""
        least = self.min or min(base, self.max)
        return (max(least, base), max(self.max, base)) if self.effective_samples else (least, self.max)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class StartFrom(Section):
    """The weights that a job begins with: another job's checkpoint, or a registered model."""

    job: Label | None = None
    checkpoint: Label | None = Field(None, description="A name, `best`, or by default `latest`.")
    model: Label | None = Field(None, description="`NAME` or `TENANT/NAME`, with `:VERSION` or the newest.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.job is None) == (self.model is None) or (self.model and self.checkpoint):
            raise ValueError("give either a job and maybe its checkpoint, or a model")
        return self


class Federated(Section):
    """Federated averaging: each site trains on data that it alone has, and an epoch is one round."""

    sites: list[
        Annotated[str, Field(pattern="^[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?$", max_length=63)]
    ] = Field(min_length=1, max_length=1000, description=f"Values of the nodes' label `{SITE_LABEL}`.")
    fraction: float = Field(1, gt=0, le=1, description="The share of the sites that train in a round.")
    local_epochs: Count = Field(1, description="The passes that a site makes over its data in a round.")

    @property
    def sites_per_round(self) -> int:
        return max(1, int(self.fraction * len(self.sites) + 0.5))

    @field_validator("sites")
    @classmethod
    def _each_once(cls, sites: list[str]) -> list[str]:
        if twice := [site for site in sites if sites.count(site) > 1]:
            raise ValueError(f"{twice[0]} is listed twice")
        return sites


class JobSpec(Section):
    """A job. Only the command or the recipe is required."""

    name: Label | None = Field(None, description="A name to know the job by. It need not be unique.")
    tenant: Label = Field("default", description="Who owns the job, and whose quota it uses.")
    command: str | None = Field(None, max_length=32_000, description="What each worker runs.")
    recipe: Label | None = Field(None, description="A built-in training script, in place of a command.")
    code: str | None = Field(
        None,
        pattern="^[0-9a-f]{64}$",
        description="The digest of an uploaded folder, where the command runs.",
    )
    params: dict[str, JsonValue] = Field({}, description="The recipe's parameters, or `loop.params`.")
    env: dict[str, Annotated[str, Field(max_length=32_000)]] = Field(
        {}, description="Environment variables. They are stored and shown in the clear."
    )
    secrets: list[Variable] = Field(
        [], max_length=100, description="The tenant's secrets to set as variables."
    )
    requirements: list[Annotated[str, Field(min_length=1, max_length=2000)]] = Field(
        [], max_length=1000, description="Lines for pip, or the name of a file of them in the folder."
    )
    outputs: list[OutputPath] = Field(
        [],
        max_length=100,
        description="Folders and files of the working folder that are kept besides `./output`.",
        exclude_if=lambda outputs: not outputs,
    )
    labels: dict[LabelName, LabelValue] = Field(
        {}, max_length=MAX_LABELS, description="Tags by which the job can be found again."
    )
    start_from: StartFrom | None = None
    after: list[Label] = Field(
        [],
        max_length=100,
        description="The ids of the tenant's jobs that must succeed before this one starts.",
        exclude_if=lambda after: not after,
    )
    inputs: dict[InputName, InputSource] = Field(
        {},
        max_length=100,
        description="Jobs whose outputs it finds in `./inputs/NAME`. It starts after them.",
        exclude_if=lambda inputs: not inputs,
    )
    check: bool = Field(
        False, description="Run on up to two workers, and succeed after a few steps, a save and a restore."
    )
    workers: Workers = Field(default_factory=Workers)
    elastic: bool = Field(True, description="If false, the command runs at `workers.min`, as under torchrun.")
    torchrun_env: bool = Field(
        True,
        description="If false, the command gets none of torchrun's variables, such as RANK and WORLD_SIZE.",
        exclude_if=lambda given: given,  # Release 0.1.0 refuses the field.
    )
    sync: Sync = Field(default_factory=default_sync)
    federated: Federated | None = Field(None, exclude_if=lambda federated: federated is None)
    adaptive_batch: AdaptiveBatch | None = None
    stop: StopRule | None = None
    checkpoints: Checkpoints = Field(default_factory=Checkpoints)
    priority: Priority = Field(0, description="Among the tenant's own jobs, higher goes first.")
    retries: int = Field(0, ge=0, le=1000, description="New attempts after the script itself fails.")
    hang_after_s: Seconds = Field(300, description="A worker that is stuck for this long is flagged.")
    time_limit_s: Seconds | None = Field(
        None,
        description="After running for this long in all, the job is stopped and fails. It keeps its files.",
        exclude_if=lambda limit_s: limit_s is None,
    )
    resumable: bool = Field(
        False,
        description="A fixed-size script saves on SIGTERM and resumes, so it may be stopped for other jobs.",
        exclude_if=lambda resumable: not resumable,
    )

    @property
    def saves_on_sigterm(self) -> bool:
        """Whether `resumable` has an effect. An elastic job gives its workers back without it."""
        return self.resumable and not self.elastic

    @property
    def size(self) -> Workers:
        """The workers that the job is scheduled for. A check gets at most two, or two sharded blocks."""
        workers = self.workers
        if not self.check or self.federated:
            return workers
        most = workers.max if self.elastic else workers.min
        if workers.sharded:
            block = workers.per_replica
            return workers.model_copy(update={"min": block, "max": min(2 * block, most), "per_block": block})
        per_block = 2 if (workers.per_block or (most if workers.gpus else 1)) >= most else 1
        return workers.model_copy(update={"min": 1, "max": min(2, most), "per_block": per_block})

    @property
    def parents(self) -> list[str]:
        """The ids of the jobs that must succeed first, each once."""
        return list(dict.fromkeys([*self.after, *(source.job for source in self.inputs.values())]))

    @field_validator("command")
    @classmethod
    def _not_blank(cls, command: str | None) -> str | None:
        if command is not None and not command.strip():
            raise ValueError("must not be blank")
        return command

    @field_validator("workers", mode="before", json_schema_input_type=Workers | WorkerCount)
    @classmethod
    def _spell_out_count(cls, workers: Any) -> Any:
        if isinstance(workers, str | int | float) and not exactly(workers):
            raise ValueError(
                f"must be a whole number from 1 to {MAX_WORKERS:,}, or a section such as {{min: 1, max: 4}}, "
                f"not {json.dumps(workers):.40}"
            )
        return exactly(workers) or workers

    @field_validator("sync", mode="before", json_schema_input_type=Sync | Literal["auto"])
    @classmethod
    def _spell_out_auto(cls, sync: Any) -> Any:
        if isinstance(sync, str) and sync != "auto":
            raise ValueError(f"must be auto, or a section with fields such as local_steps, not {sync!r:.40}")
        return AUTO_SYNC if sync == "auto" else sync

    @field_validator("env")
    @classmethod
    def _names_are_variables(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            _names_a_variable(name)
        return env

    @field_validator("requirements", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _spell_out_file(cls, requirements: Any) -> Any:
        return [f"-r {shlex.quote(requirements)}"] if isinstance(requirements, str) else requirements

    @field_validator("outputs", "after", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _list_one(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _runs_one_thing(self) -> Self:
        if self.command is None and self.recipe is None:
            raise ValueError("give either a command or a recipe")
        if self.command is not None and self.recipe is not None:
            raise ValueError("give either a command or a recipe, not both")
        return self

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.start_from and not self.elastic:
            raise ValueError(
                "start_from needs an elastic job, whose script has a Loop, elastic(Trainer) or "
                "ElasticStrategy. For such a script, set `elastic: true` in the spec, or use "
                "`shoal run --elastic`. Any other script has to load its weights itself"
            )
        if self.command and self.command.split()[0] == "torchrun" and self.workers.max > 1:
            advice = f". Unless the script makes a Loop, also {FIXED_SIZE_ADVICE}" if self.elastic else ""
            raise ValueError(
                f"every worker runs the command, so write `python train.py`, without torchrun{advice}"
            )
        if not (self.torchrun_env or self.elastic or self.workers.min == 1):
            raise ValueError(
                f"without torchrun's variables, the {self.workers.min} workers of a fixed-size job could not "
                "find each other. Keep the variables, or ask for one worker, with `workers.gpus` and "
                "`workers.cpus` for all that the command starts"
            )
        if both := sorted(self.env.keys() & set(self.secrets)):
            raise ValueError(f"{both[0]} is in both env and secrets")
        return self

    @model_validator(mode="after")
    def _can_be_federated(self) -> Self:
        """Also fills in the job's size, and leaves the default's warm-up and periods out of `sync`."""
        if not self.federated:
            return self
        sync = Sync(outer=self.sync.outer, transport=self.sync.transport)
        given = {
            "a recipe": self.recipe,
            "`elastic: false`": not self.elastic,
            "`workers.sharded`": self.workers.sharded,
            "a part of a GPU": self.workers.shares_gpu,
            "`adaptive_batch`": self.adaptive_batch,
        }
        if not self.sync.is_default:
            given |= {f"`sync.{name}`": getattr(self.sync, name) != value for name, value in sync}
            del given["`sync.left_to_auto`"]
        if refused := [name for name, value in given.items() if value]:
            raise ValueError(f"a federated job cannot have {' or '.join(refused)}")
        workers = self.workers.model_copy()
        size = len(self.federated.sites) * (workers.per_block or 1)
        for bound in ("min", "max"):
            if bound in workers.model_fields_set and getattr(workers, bound) != size:
                raise ValueError(
                    f"a federated job has `workers.per_block` workers at each site, {size} in all, "
                    f"so `workers.{bound}` cannot be {getattr(workers, bound)}"
                )
            object.__setattr__(workers, bound, size)
        object.__setattr__(self, "workers", workers)
        object.__setattr__(self, "sync", sync)
        return self

    @model_validator(mode="after")
    def _can_be_sharded(self) -> Self:
        workers = self.workers
        if workers.sharded and self.recipe:
            raise ValueError("a recipe does not shard its model: `workers.sharded` is for your own script")
        if workers.sharded and not self.torchrun_env:
            raise ValueError(
                "the workers of a sharded block find each other by torchrun's variables: keep them"
            )
        if workers.sharded and not self.elastic and workers.per_replica != workers.min:
            raise ValueError(
                f"a fixed-size job is one block of all its {workers.min} workers. For several blocks of "
                f"{workers.per_block}, set `elastic: true` in the spec, or use `shoal run --elastic`"
            )
        return self
