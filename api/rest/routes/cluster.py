"""The cluster, and the admin's choices for it."""

from fastapi import APIRouter

from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, TheService
from shoal.service import cluster
from shoal.wire import Cluster, ClusterPatch

router = APIRouter(prefix="/cluster", tags=["cluster"])


@router.get("")
def get_cluster(service: TheService, caller: Caller) -> Cluster:
    """The nodes, and who holds them."""
    return cluster.view(service, caller)


@router.patch("")
def patch_cluster(service: TheService, caller: Caller, body: Body[ClusterPatch]) -> Cluster:
    """Changes the policy, the autoscaler's pools and cap, prices or webhooks' hosts, or reopens nodes."""
    return cluster.patch(service, caller, body)
