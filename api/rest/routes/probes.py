"""Whether the server is alive and ready. These routes need no token."""

from fastapi import APIRouter

from shoal.api.rest.inputs import TheService
from shoal.errors import Unavailable

router = APIRouter(tags=["service"])


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process is alive."""
    return {"status": "alive"}


@router.get("/readyz")
def readyz(service: TheService) -> dict[str, str]:
    """The service can take jobs. If not, a 503 says why. A `warning` names nodes that cannot be used."""
    if reason := service.not_ready():
        raise Unavailable(reason)
    warning = service.warning()
    return {"status": "ready"} | ({"warning": warning} if warning else {})
