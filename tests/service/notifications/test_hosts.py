"""Which URLs an admin's list lets through. None of these names is ever contacted."""

import pytest

from shoal.errors import Invalid
from shoal.service.notifications.hosts import checked_entries, checked_url

ALLOWED = checked_entries(
    ["Hooks.Example.test.", "bücher.test", "ci.test:8443", "tls.test:443", "[2001:DB8:0::1]:81", "192.0.2.1"]
)


def test_entries_are_spelt_in_one_way():
    assert checked_entries(["A.test.", "a.test", "a.test:080", "bücher.test", "[2001:DB8:0::1]:81"]) == [
        "[2001:db8::1]:81",
        "a.test",
        "a.test:80",
        "xn--bcher-kva.test",
    ]


@pytest.mark.parametrize(
    "entry",
    [
        "",
        ".",
        "*.a.test",
        "https://a.test",
        "a.test/x",
        "me@a.test",
        "a.test:0",
        "a.test:70000",
        "a b",
        "::1",
    ],
)
def test_an_entry_that_is_no_host_is_refused(entry):
    with pytest.raises(Invalid, match="is not a host"):
        checked_entries([entry])


def test_a_url_that_is_given_for_a_host_is_not_quoted():
    with pytest.raises(Invalid, match=r"^A URL is not a host"):
        checked_entries(["https://a.test/s3cr3t"])


@pytest.mark.parametrize(
    ("given", "sent_to"),
    [
        ("HTTPS://HOOKS.example.TEST./A?b=C", "https://hooks.example.test/A?b=C"),
        ("https://hooks.example.test:443/a", "https://hooks.example.test/a"),
        ("http://hooks.example.test/a", "http://hooks.example.test/a"),
        ("https://BÜCHER.test/a", "https://xn--bcher-kva.test/a"),
        ("https://xn--bcher-kva.test/a", "https://xn--bcher-kva.test/a"),
        ("https://ci.test:8443/a", "https://ci.test:8443/a"),
        ("https://tls.test/a", "https://tls.test/a"),
        ("http://[2001:db8:0:0::1]:81/a", "http://[2001:db8::1]:81/a"),
        ("http://192.0.2.1/a", "http://192.0.2.1/a"),
    ],
)
def test_the_url_that_is_sent_to_has_the_host_that_was_checked(given, sent_to):
    assert str(checked_url(given, ALLOWED)) == sent_to


@pytest.mark.parametrize(
    ("start", "refusal"),
    [
        ("https://other.test", "may not go to other.test"),
        ("https://sub.hooks.example.test", "may not go"),
        ("https://hooks.example.test.other.test", "may not go"),
        ("https://other.test/hooks.example.test", "may not go"),
        ("https://other.test#@hooks.example.test", "may not go to other.test"),
        ("https://hooks.example.test:8443", "may not go to hooks.example.test:8443"),
        ("http://hooks.example.test:443", "may not go"),
        ("https://ci.test", "may not go"),
        ("http://tls.test", "may not go"),
        ("https://hооks.example.test", "may not go to xn--"),  # Two Cyrillic letters.
        ("http://3221225985", "may not go"),
        ("https://hooks.example.test@other.test", "a user or a password"),
        ("https://me:s3cr3t@hooks.example.test", "a user or a password"),
        ("https://other.test\\@hooks.example.test", "a user or a password"),
        ("https://hooks.example.test..", "malformed"),
        ("https://hooks.example.test%2f.other.test", "malformed"),
        ("https://hooks.example.test:0", "malformed"),
        ("https://hooks.example.test:65979", "malformed"),
        ("https://hooks.example.test/\r\nHost: other.test", "malformed"),
        ("https://hooks.example.test/\ud800", "malformed"),
        ("http://[2001:db8::1%25eth0]:81", "malformed"),
        ("https://xn--.test", "malformed"),
        ("ftp://hooks.example.test", "malformed"),
        ("hooks.example.test", "malformed"),
        pytest.param("https://hooks.example.test/" + "a" * 2000, "longer than 2,000", id="long"),
    ],
)
def test_any_other_is_refused_without_being_quoted(start, refusal):
    with pytest.raises(Invalid, match=refusal) as refused:
        checked_url(f"{start}/s3cr3t", ALLOWED)
    assert "s3cr3t" not in str(refused.value)
