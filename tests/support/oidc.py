"""A real OpenID Connect provider, npm's `oidc-provider`, and the steps that a person takes at it."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx
import pytest
from joserfc.jwk import RSAKey
from sqlalchemy import update

from shoal.service.db import tables
from shoal.service.identity.sso import flows, rechecks
from shoal.service.identity.sso.provider import CALLBACK_PATH

CLIENT_ID, CLIENT_SECRET = "shoal", "a secret: with+odd%characters"
GROUPS = [
    {"group": "vision", "tenant": "vision", "role": "member"},
    {"group": "vision-leads", "tenant": "vision", "role": "admin"},
    {"group": "staff", "tenant": "default", "role": "viewer"},
    {"group": "operators", "cluster_admin": True},
]


@cache
def key(name):
    return RSAKey.generate_key(2048, {"kid": name})


class RealProvider:
    def __init__(self, issuer):
        self.issuer = issuer
        self._http = httpx.Client(trust_env=False, timeout=60)
        self._people = {}

    def control(self, **state):
        """Changes the `state` of `oidc_provider.mjs`, and returns how many requests an outage holds."""
        return self._http.post(f"{self.issuer}/control", json=state).raise_for_status().json()["held"]

    def reset(self, public_url, **client):
        """Forgets everyone, registers a Shoal at this address, and returns the settings for it."""
        self._people = {}
        client = {
            "client_id": CLIENT_ID,
            "client_secret": CLIENT_SECRET,
            "token_endpoint_auth_method": "client_secret_basic",
            "redirect_uris": [public_url + CALLBACK_PATH],
            "grant_types": [
                "authorization_code",
                "refresh_token",
                "urn:ietf:params:oauth:grant-type:device_code",
            ],
        } | client
        self.control(clients=[client], people={}, idTokenS=600, claimsInIdToken=False, outage=None)
        self.sign_with("first")
        return {
            "public_url": public_url,
            "oidc_issuer": self.issuer,
            "oidc_client_id": CLIENT_ID,
            "oidc_client_secret": CLIENT_SECRET,
            "oidc_groups": GROUPS,
        }

    def sign_with(self, name):
        self.control(keys=[key(name).as_dict(private=True)])

    def set_person(self, subject, *groups, **claims):
        self._people[subject] = {"email": f"{subject}@example.org", "groups": groups} | claims
        self.control(people=self._people)

    def disable(self, subject):
        del self._people[subject]
        self.control(people=self._people)

    def allow(self, address, subject):
        """Does what a browser would in either flow. Returns the address that it is sent back to, if any."""
        self._http.cookies.clear()
        reply = self._http.get(address)
        while True:
            if reply.is_redirect:
                target = reply.url.join(reply.headers["location"])
                if not str(target).startswith(self.issuer):
                    return target
                reply = self._http.get(target)
            elif form := re.search(r"<form[^>]*>", reply.raise_for_status().text):
                action = re.search(r'action="([^"]+)"', form[0])
                fields = dict(re.findall(r'name="(\w+)" value="([^"]*)"/>', reply.text))
                reply = self._http.post(
                    action[1] if action else reply.url, data=fields or {"subject": subject}
                )
            else:
                return None

    def log_in(self, service, subject):
        """The secret of a token that a person gets by the device flow."""
        login = flows.begin_on_device(service, service.provider)
        self.allow(login.url, subject)
        return flows.poll_on_device(service, service.provider, login.handle).secret


@contextmanager
def running():
    node = shutil.which("node")
    if (
        not node
        or subprocess.run([node, "-e", "require.resolve('oidc-provider')"], capture_output=True).returncode
    ):
        pytest.skip("node is not on PATH, or npm's oidc-provider is not in NODE_PATH")
    script = Path(__file__).with_name("oidc_provider.mjs")
    with subprocess.Popen([node, script], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield RealProvider(process.stdout.readline().strip())
        finally:
            process.kill()


def recheck(service):
    """Does what the service would once every account's recheck is due."""
    with service.database.write() as session:
        session.execute(update(tables.Account).values(recheck_at=0))
    rechecks.run(service, service.provider)
