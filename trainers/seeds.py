"""Random numbers that follow the job's seed and its place in the data, whichever worker draws them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal.protocol.worker_settings import read_worker_settings

_CPU = torch.device("cpu")
_STRIDE = 0x9E3779B1
"""Odd, so that 2³² streams in a row all get different seeds. torch's generator uses no more than 32 bits."""


class Purpose(IntEnum):
    """What the numbers are drawn for. The first three differ between workers, since their samples do."""

    LOADING = auto()
    PASS = auto()
    AFTER_STEP = auto()
    OPTIMIZER = auto()
    BEFORE_EPOCH = auto()
    AFTER_EPOCH = auto()
    AFTER_LOOP = auto()
    EVALUATION = auto()
    COMPRESSION = auto()


class Seeds:
    """A job's seeds come from its first leader: its Loop's `seed`, and the seed its script gave torch."""

    def __init__(self, order: int, device: torch.device, model: nn.Module) -> None:
        self.order = order
        """The seed of each epoch's order of samples."""
        self._base = _hashed(order, torch.initial_seed())
        self._device = device
        # After each seeding cuDNN waits to rebuild an RNN's dropout, so such a model gets one an epoch.
        self._spares_device = any(isinstance(one, nn.RNNBase) and one.dropout for one in model.modules())
        self._device_has_own_stream = False

    def of(self, purpose: Purpose, position: int) -> int:
        return (self._base + (position * len(Purpose) + purpose) * _STRIDE) % 2**32

    def use(self, purpose: Purpose, position: int) -> None:
        each_step = purpose <= Purpose.OPTIMIZER
        spared = self._spares_device and each_step and self._device_has_own_stream
        # Optimisers draw from torch alone, so NumPy and Python go on with the pass's own numbers.
        seed = _seed_torch if purpose in (Purpose.OPTIMIZER, Purpose.AFTER_STEP) else seed_all
        seed(self.of(purpose, position), _CPU if spared else self._device)
        if purpose is not Purpose.EVALUATION and not spared:
            self._device_has_own_stream = purpose < Purpose.OPTIMIZER

    def state_dict(self) -> dict[str, int]:
        return {"order": self.order, "base": self._base}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.order, self._base = state["order"], state["base"]


def seed_all(seed: int, device: torch.device = _CPU) -> None:
    _seed_torch(seed, device)
    _seed_numpy_and_python(seed)


def branch_torch(branch: int, device: torch.device) -> None:
    """Gives workers that have been seeded alike a stream of their own for each branch."""
    _seed_torch(_hashed(torch.initial_seed(), branch), device)


def _seed_torch(seed: int, device: torch.device) -> None:
    # This runs several times a step, and torch.manual_seed would look for every kind of accelerator.
    for generator in _torch_generators(device):
        generator.manual_seed(seed)


def _seed_numpy_and_python(seed: int) -> None:
    np.random.seed(seed ^ 2**31)  # Its generator is torch's, so the same seed would give the same bits.
    random.seed(seed)


class RandomState:
    """The global generators as they are now."""

    def __init__(self, device: torch.device = _CPU) -> None:
        self._torchs = {generator: generator.get_state() for generator in _torch_generators(device)}
        self._numpys: Any = np.random.get_state()
        self._pythons = random.getstate()

    def restore(self) -> None:
        for generator, state in self._torchs.items():
            generator.set_state(state)
        np.random.set_state(self._numpys)
        random.setstate(self._pythons)


@contextmanager
def preserving_random_state(device: torch.device = _CPU) -> Iterator[None]:
    """Restores the random generators on exit, whatever was seeded or drawn meanwhile."""
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


def seed_what_is_unseeded() -> None:
    """Makes a job's workers agree on what a script draws before its loop, such as a `random_split`."""
    if (settings := read_worker_settings()) is None:
        return
    seed = _hashed(settings.first_job or settings.job_id)
    if torch.initial_seed() < 2**32:  # The script has seeded torch. A seed from the system has 64 bits.
        return
    torch.manual_seed(seed)
    # Python's generator does not show whether it was seeded, but scripts that seed it seed these two as well.
    if np.random.get_bit_generator().seed_seq is not None:  # type: ignore[attr-defined]
        _seed_numpy_and_python(seed)


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())
