"""The cluster, its nodes, and the tenants that share them."""

from sqlalchemy.orm import Mapped, mapped_column

from shoal import wire
from shoal.schedulers.pools.supply import Supply
from shoal.service.db import stored
from shoal.service.db.columns import Json, VersionedJson
from shoal.service.db.tables.base import Base


class Cluster(Base):
    """One row: the admin's choices, and how the cluster last answered."""

    __tablename__ = "cluster"
    id: Mapped[str] = mapped_column(primary_key=True)
    """The id marks all that this service starts on Ray, so that it stops nothing of another service's."""
    policy: Mapped[str] = mapped_column(default="shoal")
    max_nodes: Mapped[int | None]
    pools: Mapped[list[wire.Pool]] = mapped_column(Json(list[wire.Pool]), default=list)
    prices: Mapped[wire.Prices] = mapped_column(Json(wire.Prices), default=wire.Prices())
    reachable: Mapped[bool] = mapped_column(default=False)
    nodes_wanted: Mapped[dict[str, int]] = mapped_column(Json(dict[str, int]), default=dict)
    pool_supply: Mapped[list[Supply]] = mapped_column(Json(list[Supply]), default=list, server_default="[]")
    autoscaler_up: Mapped[bool | None]
    webhook_hosts: Mapped[list[str]] = mapped_column(Json(list[str]), default=list, server_default="[]")


class Node(Base):
    """A node as last seen, and its recent failures."""

    __tablename__ = "nodes"
    id: Mapped[str] = mapped_column(primary_key=True)
    offer: Mapped[stored.Node] = mapped_column(VersionedJson(stored.Node, version=1))
    losses: Mapped[list[float]] = mapped_column(Json(list[float]), default=list)
    """The times at which it recently lost a block."""
    avoided_until: Mapped[float] = mapped_column("shunned_until", default=0)
    avoided_for: Mapped[str] = mapped_column("shunned_for", default="")
    faults: Mapped[list[stored.NodeFault]] = mapped_column(
        Json(list[stored.NodeFault]), default=list, server_default="[]"
    )

    def recent_faults(self, now: float) -> list[stored.NodeFault]:
        return [fault for fault in self.faults if fault.is_recent(now)]

    def closes_to(self, tenant: str | None, now: float) -> bool:
        """A script can print any error, so it closes a node to others only if another tenant's agrees."""
        tenants = {fault.tenant for fault in self.recent_faults(now)}
        return tenant in tenants or len(tenants) > 1


class Tenant(Base):
    __tablename__ = "tenants"
    name: Mapped[str] = mapped_column(primary_key=True)
    guarantee: Mapped[wire.Quota] = mapped_column(Json(wire.Quota), default=wire.Quota())
    ceiling: Mapped[wire.Quota] = mapped_column(Json(wire.Quota), default=wire.Quota())
    weight: Mapped[float] = mapped_column(default=1)
    user_ceiling: Mapped[wire.Quota] = mapped_column(
        Json(wire.Quota), default=wire.Quota(), server_default="{}"
    )
    max_priority: Mapped[int | None]
    storage_quota_gb: Mapped[float | None]
    delete_after_days: Mapped[float | None]
    frozen_bytes: Mapped[int] = mapped_column(default=0, server_default="0")
    counted_bytes: Mapped[int | None]
    """All that it kept at the last count, if it has a quota and too many jobs to count for each request."""
    recent_share: Mapped[float] = mapped_column(default=0)
    user_shares: Mapped[dict[str, float]] = mapped_column(
        Json(dict[str, float]), default=dict, server_default="{}"
    )
    """The part of `recent_share` that is each user's."""
    recent_share_at: Mapped[float] = mapped_column(default=0)
    worker_s: Mapped[float] = mapped_column(default=0)
    cost: Mapped[float] = mapped_column(default=0)

    @property
    def quota_bytes(self) -> int | None:
        return None if self.storage_quota_gb is None else round(self.storage_quota_gb * 10**9)
