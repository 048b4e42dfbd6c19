"""How a lane's carriers find each other."""

from datetime import timedelta
from typing import Any

from shoal.protocol.messages import PeerAddress
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sync.block_group import dist

# Only a link that breaks while both ends still reach the coordinator waits this long. Running out is harmless
# when a peer is merely slow: the exchange is repeated.
LINK_TIMEOUT = timedelta(seconds=120)


class Rendezvous(dist.Store):  # type: ignore[misc]
    """A store whose keys go through the coordinator, which spares an open port without a password."""

    def __init__(self, coordinator: CoordinatorClient, membership: int, lane: int) -> None:
        super().__init__()
        self._coordinator = coordinator
        self._membership = membership
        self._lane = lane

    def set(self, key: str, value: Any) -> None:
        address = PeerAddress(self._membership, f"{self._lane}/{key}", bytes(value).hex(), self._lane)
        self._coordinator.addresses.post(address)
        self._coordinator.send(address)

    def get(self, key: str) -> bytes:
        return self._coordinator.addresses.read(self._membership, f"{self._lane}/{key}")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def raise_if_over(self) -> None:
        self._coordinator.addresses.raise_if_over(self._membership)
