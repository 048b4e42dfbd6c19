import pytest

from shoal.errors import Unauthorized
from shoal.service.identity import auth, sign_ins


def test_a_ticket_and_a_sign_in_do_not_pass_for_each_other(service, admin):
    ticket = sign_ins.issue_ticket(service, admin)
    with pytest.raises(Unauthorized):
        sign_ins.authenticate(service, ticket)
    secret = sign_ins.redeem(service, ticket)
    assert sign_ins.authenticate(service, secret) == admin
    for spent in (ticket, secret):
        with pytest.raises(Unauthorized):
            sign_ins.redeem(service, spent)


def test_a_sign_in_ends_with_its_time_or_its_token(service, admin, monkeypatch):
    lasting = sign_ins.sign_in(service, admin)
    monkeypatch.setattr(sign_ins, "SIGN_IN_S", -1)
    with pytest.raises(Unauthorized):
        sign_ins.authenticate(service, sign_ins.sign_in(service, admin))

    with service.database.write() as session:
        auth.install_admin_token(session, service.admin_token)  # As at every start.
    assert sign_ins.authenticate(service, lasting).name == "admin"
    with service.database.write() as session:
        auth.install_admin_token(session, "another")
    with pytest.raises(Unauthorized):
        sign_ins.authenticate(service, lasting)
