"""What Shoal believes of a provider. The tests hold its private key, so they can sign any ID token."""

import time

import pytest
from joserfc import jwt
from joserfc.jwk import OctKey, RSAKey

from shoal.api.cli.local.serve import read_settings
from shoal.errors import Invalid, Unauthorized, Unavailable
from shoal.service.doctor.checks import examine
from shoal.service.identity.sso.provider import Provider, Tokens
from shoal.service.settings import Settings
from tests.support.oidc import CLIENT_ID, CLIENT_SECRET, key

pytestmark = pytest.mark.slow


@pytest.fixture
def provider(settings):
    return Provider(Settings(**settings))


def identify(provider, signer=None, algorithm="RS256", **changes):
    now = int(time.time())
    claims = {"iss": provider.issuer, "sub": "one", "aud": CLIENT_ID, "iat": now, "exp": now + 600}
    claims |= {"nonce": "sent", "email": "one@example.org", "groups": ["staff"]} | changes
    claims = {name: value for name, value in claims.items() if value is not None}
    signer = signer or key("first")
    id_token = jwt.encode({"alg": algorithm, "kid": signer.kid}, claims, signer, [algorithm])
    return provider.identify(Tokens(access_token="unknown", id_token=id_token), nonce="sent")


def tokens_of(idp, provider, subject):
    begun = provider.authorize_device()
    idp.allow(begun.verification_uri_complete, subject)
    return provider.redeem_device_code(begun.device_code)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"iss": "https://other.example.org"}, "iss"),
        ({"iss": None}, "iss"),
        ({"aud": "other"}, "aud"),
        ({"aud": "other", "azp": CLIENT_ID}, "aud"),
        ({"aud": ["other", "another"], "azp": CLIENT_ID}, "aud"),
        ({"aud": None, "azp": CLIENT_ID}, "aud"),
        ({"aud": [CLIENT_ID, "other"], "azp": "other"}, "azp"),
        ({"exp": 1_000_000}, "expired"),
        ({"exp": None}, "exp"),
        ({"nbf": 2**33}, "not yet valid"),
        ({"nonce": "other"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"sub": None}, "sub"),
        ({"at_hash": "of-another-access-token"}, "at_hash"),
    ],
)
def test_an_id_token_with_a_wrong_claim_is_refused(provider, change, cause):
    assert identify(provider).subject == "one"
    with pytest.raises(Unauthorized, match=f"ID token is not valid.*{cause}"):
        identify(provider, **change)


@pytest.mark.filterwarnings("ignore::joserfc.errors.SecurityWarning")
def test_only_the_providers_private_key_can_sign(provider):
    shared = OctKey.import_key(CLIENT_SECRET, {"kid": "first"})
    renamed = RSAKey.import_key(key("second").as_pem(private=True), {"kid": "first"})
    for signer, algorithm in [
        (shared, "HS256"),
        (shared, "none"),
        (renamed, "RS256"),
        (key("second"), "RS256"),
    ]:
        with pytest.raises(Unauthorized, match="ID token is not valid"):
            identify(provider, signer, algorithm)
    for id_token in ("garbage", "a.b.c"):
        with pytest.raises(Unauthorized, match="ID token is not valid"):
            provider.identify(Tokens(access_token="unknown", id_token=id_token))
    with pytest.raises(Unauthorized, match="no ID token"):
        provider.identify(Tokens(access_token="unknown"))


def test_a_new_key_is_trusted_at_once_and_the_withdrawn_one_no_longer(idp, provider):
    idp.set_person("one", "staff")
    identify(provider)
    idp.sign_with("second")
    assert provider.identify(tokens_of(idp, provider, "one")).subject == "one"
    with pytest.raises(Unauthorized, match="ID token is not valid"):
        identify(provider, key("first"))


@pytest.mark.parametrize("in_id_token", [True, False])
def test_claims_are_read_from_the_id_token_or_else_from_userinfo(idp, settings, in_id_token):
    idp.control(claimsInIdToken=in_id_token)
    idp.set_person("one", preferred_username="uno", realm={"roles": ["a", "b"]})
    claims = {"oidc_user_claim": "preferred_username", "oidc_groups_claim": "realm.roles"}
    provider = Provider(Settings(**settings, **claims))
    person = provider.identify(tokens_of(idp, provider, "one"))
    assert (person.name, person.groups) == ("uno", {"a", "b"})


def test_a_claim_may_be_named_by_a_url_and_hold_a_single_group(settings):
    provider = Provider(Settings(**settings, oidc_groups_claim="https://example.org/groups"))
    assert identify(provider, **{"https://example.org/groups": "staff"}).groups == {"staff"}


def test_answers_about_another_person_are_refused(idp, provider):
    idp.set_person("one", "staff")
    idp.set_person("two", "operators")
    one, two = (tokens_of(idp, provider, subject) for subject in ("one", "two"))
    without_id_token = Tokens(access_token=two.access_token)
    assert provider.identify(without_id_token, subject="two").groups == {"operators"}
    for tokens in (two, without_id_token):
        with pytest.raises(Unauthorized, match="another person"):
            provider.identify(tokens, subject=provider.identify(one).subject)


@pytest.mark.parametrize(("method", "secret"), [("none", None), ("client_secret_post", CLIENT_SECRET)])
def test_the_client_may_be_public_or_send_its_secret_in_the_form(idp, method, secret):
    settings = idp.reset("https://shoal.example.org", token_endpoint_auth_method=method)
    idp.set_person("one", "staff")
    provider = Provider(Settings(**settings | {"oidc_client_secret": secret}))
    assert provider.identify(tokens_of(idp, provider, "one")).groups == {"staff"}


def test_the_doctor_tries_the_issuer_and_the_client_secret(idp, settings, tmp_path):
    def finding(**changes):
        found = examine(Settings(**settings | changes, home=tmp_path))
        return next(one for one in found if one.check == "sign-on")

    assert finding().ok
    assert "https://shoal.example.org/ui/sign-in/callback" in finding().detail
    for change, cause in {
        "oidc_client_secret": ("wrong", "SHOAL_OIDC_CLIENT_SECRET"),
        "oidc_issuer": (f"{idp.issuer}/", f"but the provider says {idp.issuer}"),
    }.items():
        failed = finding(**{change: cause[0]})
        assert not failed.ok
        assert cause[1] in failed.detail


def test_an_outage_is_not_taken_for_a_refusal(idp, provider):
    idp.control(outage="error")
    with pytest.raises(Unavailable, match="HTTP 503"):
        provider.refresh("any")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("OIDC_ISSUER", "http://id.example.org", "not an https:// URL"),
        ("OIDC_CLIENT_ID", "", "needs .*SHOAL_OIDC_CLIENT_ID"),
        ("PUBLIC_URL", "", "needs .*SHOAL_PUBLIC_URL"),
        ("PUBLIC_URL", "https://a.test/ui", "without a path"),
        ("OIDC_SCOPES", "email", "must include openid"),
        ("OIDC_MAX_AGE_S", "60", "longer than SHOAL_OIDC_RECHECK_S"),
        ("OIDC_GROUPS", "staff", "SHOAL_OIDC_GROUPS is not JSON"),
        ("OIDC_GROUPS", '[{"group": "a", "tenant": "b"}]', "either a tenant and a role, or cluster_admin"),
        ("OIDC_GROUPS", '[{"group": "a"}]', "either a tenant and a role, or cluster_admin"),
    ],
)
def test_bad_settings_are_refused_by_name(monkeypatch, name, value, cause):
    good = {
        "OIDC_ISSUER": "https://id.example.org",
        "OIDC_CLIENT_ID": "shoal",
        "PUBLIC_URL": "https://a.test",
    }
    for variable, text in (good | {name: value}).items():
        monkeypatch.setenv(f"SHOAL_{variable}", text)
    with pytest.raises(Invalid, match=cause):
        Provider(read_settings())
