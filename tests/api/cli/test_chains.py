"""`--after` and `--input`."""

import pytest

from tests.support.cluster import submit

pytestmark = pytest.mark.slow


def test_a_copy_of_a_job_can_be_pointed_at_other_parents(shoal, service, spec, monkeypatch):
    monkeypatch.chdir(spec.parent)
    old, new = submit(service), submit(service)
    flags = ["--after", old, "--input", f"a={old}", "--input", f"b.v2={old}"]
    assert f"Waiting for job {old} to succeed." in shoal("submit", spec, *flags, "--dry-run").out
    child = shoal("run", "--no-wait", *flags, "--", "python", "train.py").out.split()[0]
    assert f"a={old}, b.v2={old}" in shoal("show", child).out

    copy = shoal("clone", child, "--after", new, "--input", f"b.v2={new}", "--json").json["spec"]
    assert (copy["after"], copy["inputs"]) == ([new], {"a": {"job": old}, "b.v2": {"job": new}})
    for wrong in (old, "data="):
        assert "--input takes NAME=JOB" in shoal("submit", spec, "--input", wrong).err
    assert shoal("submit", spec, "--after", "").status == 1
