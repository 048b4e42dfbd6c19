"""What travels on a connection between a worker that gives state and one that takes it.

The taker sends the giver's token, and then requests, each a frame of JSON. The giver answers with a frame for
each thing asked for. A frame is its length and then its bytes, and a negative length is a signal.
"""

import struct
from dataclasses import dataclass, field
from typing import Literal

STALL_S = 20.0
"""How long a transfer may go without moving a byte. It may take any time in all."""
TOKEN_BYTES = 32
LENGTH = struct.Struct("<q")
NOT_YET = -1
"""The giver is alive, but has yet to come to the order to give."""
LACKING = -2
"""The giver does not hold what was asked for."""


@dataclass(frozen=True)
class Request:
    what: Literal["example", "outline", "pieces"]
    copy: int = 0
    pieces: list[tuple[str, int, int | None]] = field(default_factory=list)
    """Each comes with the checksum that it must have, if the giver might hold other bytes."""
