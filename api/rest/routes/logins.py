"""The device flow of `shoal login --sso`. These routes need no token, since they are how one is got."""

from fastapi import APIRouter, Request

from shoal.access_wire import DeviceLogin, DeviceLoginPoll, DeviceLoginStatus
from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import TheService
from shoal.api.rest.strangers import provider_for_stranger
from shoal.service.identity.sso import flows

router = APIRouter(tags=["access"])


@router.post("/logins", status_code=201)
def begin_login(request: Request, service: TheService) -> DeviceLogin:
    """Begins a login through the identity provider."""
    with provider_for_stranger(request, "begin a login") as provider:
        return flows.begin_on_device(service, provider)


@router.post("/logins/poll")
def poll_login(request: Request, service: TheService, body: Body[DeviceLoginPoll]) -> DeviceLoginStatus:
    """Asks whether the user has confirmed a login. The first reply after that holds a new token's secret."""
    with provider_for_stranger(request, "poll a login") as provider:
        return flows.poll_on_device(service, provider, body.handle)
