"""The CUDA stream on which the link between blocks copies and compresses, beside the training's own."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shoal.trainers.sync.block_group import Pending

# torch's type stubs leave out the signatures of streams and events.
cuda: Any = torch.cuda


class LinkStream:
    """On a CPU there is no stream, and only collectives have to be waited for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    # For the training thread.

    def mark(self) -> Any:
        """An event that follows all that the caller's stream has been given, whichever stream that is."""
        if self._stream is None:
            return None
        return cuda.current_stream(self._device).record_event()

    def hand_back(self) -> None:
        """Makes the caller's stream follow all that the link has been given."""
        if self._stream is not None:
            cuda.current_stream(self._device).wait_stream(self._stream)

    # For the link's thread.

    def current(self) -> AbstractContextManager[object]:
        if self._stream is None:
            return nullcontext()
        cuda.set_device(self._stream.device)  # Each thread starts on the first device.
        return cuda.stream(self._stream)  # type: ignore[no-any-return]

    def follow(self, mark: Any, pending: Pending) -> None:
        """Returns when the device has reached the mark, and the block's collective is done."""
        if self._stream is not None:
            self._stream.wait_event(mark)
        if pending:
            pending.wait()  # With NCCL this only makes the current stream wait.
        self.drain()

    def drain(self) -> None:
        """Sleeps until the stream is idle. The stream's own `synchronize` would keep a core busy."""
        if self._stream is not None:
            self._stream.record_event(cuda.Event(blocking=True)).synchronize()
