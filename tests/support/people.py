"""Users and services with roles, and their tokens."""

from shoal.access_wire import NewToken, NewUser, Role, TenantsFile
from shoal.service.identity import members, tokens, users
from shoal.service.tenants import tenants
from tests.support.cluster import ADMIN


def add_tenants(service, *names):
    tenants.apply(service, ADMIN, TenantsFile(tenants=[{"name": name} for name in names]))


def add_user(service, name, **roles):
    """The token of a new user, who has these roles by tenant."""
    users.create(service, ADMIN, NewUser(name=name))
    for tenant, role in roles.items():
        members.grant(service, ADMIN, tenant, name, Role(role))
    return issue(service, user=name)


def issue(service, caller=ADMIN, **fields):
    return tokens.issue(service, caller, NewToken(**{"name": "test"} | fields))


def bearer(token):
    return {"Authorization": f"Bearer {token.secret}"}
