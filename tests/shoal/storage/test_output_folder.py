import gzip
import io
import os
import subprocess
import tarfile
import time

import pytest

from shoal.storage.output_folder import OutputFolder
from shoal.storage.stores import Storage, output_prefix
from tests.support.processes import wait_until


@pytest.fixture
def start(tmp_path):
    """Lays out a folder as a supervisor does, before it starts the command."""

    def start(name, *, attempt=1, elastic=True, may_lead=True, uploaded=None):
        work = tmp_path / name / "work"
        folder = OutputFolder(work / "output", work.parent, str(tmp_path / "s"), "job", elastic, work)
        folder.path.mkdir(parents=True)
        write(folder, **uploaded or {})
        folder.lay_out(attempt, may_lead=may_lead)
        return folder

    return start


@pytest.fixture
def stored(tmp_path):
    return lambda: texts(tmp_path / "s" / output_prefix("job"))


@pytest.fixture
def leader(start):
    folder = start("leader")
    folder.lead()
    write(folder, log="header\n1\n2\n", best="weights")
    folder.store_now()
    return folder


def write(folder, **files):
    for name, text in files.items():
        (folder.path / name).write_text(text)


def texts(path):
    return {file.name: file.read_text() for file in path.glob("*")}


@pytest.mark.parametrize("elastic", [False, True])
def test_without_a_loop_each_start_finds_the_files_and_stores_only_its_changes(start, stored, elastic):
    first = start("first", elastic=elastic, uploaded={"stale": "from a run at home"})
    write(first, old="1", log="1")
    first.store("idle")
    assert stored() == {"old": "1", "log": "1"}

    writer, idler = (start(name, elastic=elastic, may_lead=False, uploaded={"log": "10"}) for name in "ab")
    assert texts(idler.path) == stored()
    (writer.path / "old").rename(writer.path / "new")
    write(writer, log="12")
    assert writer.store("killed") == idler.store("idle") == []
    assert stored() == {"new": "1", "log": "12"}


def test_while_the_script_runs_a_fresh_file_waits_and_what_it_replaces_is_kept(start, stored):
    folder = start("node", elastic=False)
    write(folder, old="1")
    folder.store("idle")
    (folder.path / "old").rename(folder.path / "new")
    folder.store("running")
    assert stored() == {"old": "1"}
    os.utime(folder.path / "new", (0, 0))
    folder.store("running")
    assert stored() == {"new": "1"}


def test_after_a_pause_the_files_are_there_before_the_loop_and_a_joiner_does_not_wait(leader, start, stored):
    assert texts(start("resumed", attempt=2).path) == stored() != {}
    assert texts(start("its neighbour", attempt=2, may_lead=False).path) == {}
    assert texts(start("joiner", attempt=1).path) == {}


@pytest.mark.parametrize("attempt", [1, 2], ids=["takeover", "resume"])
@pytest.mark.parametrize("mode", ["w", "a", "w+"])
def test_a_log_that_was_opened_before_the_loop_continues(leader, start, stored, mode, attempt):
    heir = start("heir", attempt=attempt)
    with (heir.path / "log").open(mode) as log:
        if log.tell() == 0:
            log.write("header\n")
        heir.store("idle")
        heir.follow()
        heir.fetch()
        heir.lead()
        log.write("3\n")
        assert heir.store_now() == []
        assert stored() == {"log": "header\n1\n2\n3\n", "best": "weights"}


def test_what_was_appended_before_the_loop_is_kept(leader, start, stored):
    heir = start("heir", attempt=2)
    with (heir.path / "log").open("a") as log:
        log.write("resumed\n")
    heir.lead()
    assert heir.store_now() == []
    assert stored()["log"] == "header\n1\n2\nresumed\n"


def test_a_log_that_another_program_writes_is_not_mixed_with_the_stored_one(leader, start, stored):
    heir = start("heir")
    with subprocess.Popen(["tee", heir.path / "log"], stdin=subprocess.PIPE, bufsize=0) as tee:
        tee.stdin.write(b"a\n")
        wait_until(lambda: texts(heir.path) == {"log": "a\n"})
        heir.lead()
        tee.stdin.write(b"b\n")
    heir.store_now()
    assert stored() == {"log": "a\nb\n", "log.earlier-1": "header\n1\n2\n", "best": "weights"}


def test_a_takeover_brings_what_changed_since_the_first_fetch(leader, start, stored):
    heir = start("heir")
    heir.fetch()
    (leader.path / "best").rename(leader.path / "better")
    write(leader, log="header\n1\n2\n3\n")
    leader.store_now()
    heir.lead()
    assert texts(heir.path) == stored() == {"log": "header\n1\n2\n3\n", "better": "weights"}


def test_only_the_latest_leader_replaces_or_deletes_the_files_of_others(leader, start, stored):
    follower, heir = start("follower"), start("heir")
    follower.follow()
    for text in ("first", "second"):
        write(follower, log="a longer log, from a follower", own=text)
        follower.store("idle")
    heir.lead()
    write(heir, best="better weights", log="header\n1\n2\n3\n")
    heir.store_now()
    write(leader, best="stale weights, and more of them")
    (leader.path / "log").unlink()
    leader.store("idle")
    assert stored() == {"log": "header\n1\n2\n3\n", "best": "better weights", "own": "second"}


def test_a_follower_that_takes_over_keeps_its_own_newer_file(leader, start, stored):
    heir = start("heir")
    write(heir, own="first")
    heir.store("idle")
    write(heir, own="second")
    heir.lead()
    heir.store_now()
    assert stored()["own"] == "second"


@pytest.mark.parametrize("kind", ["loop", "no loop", "not elastic"])
def test_a_file_that_is_begun_again_after_a_restart_keeps_its_earlier_version(start, stored, kind):
    warnings = []
    for attempt, text in enumerate(["1234", "56", "7"], 1):
        folder = start(text, attempt=attempt, elastic=kind != "not elastic")
        if kind == "loop":
            folder.lead()
        write(folder, log=text)
        warnings += folder.store("idle")
    write(folder, log="")  # Within one run, a script means what it does.
    assert folder.store("idle") == []
    assert stored() == {"log": "", "log.earlier-1": "1234", "log.earlier-2": "56"}
    assert ["log.earlier-1" in warning for warning in warnings] == [True, False]


def test_a_file_that_a_kill_cut_short_does_not_replace_the_whole_one(leader, stored):
    write(leader, best="wei", log="header\n1\n2\n3\n")
    (warning,) = leader.store("killed")
    assert "best" in warning
    assert stored() == {"log": "header\n1\n2\n3\n", "best": "weights"}


def test_a_download_that_fails_leaves_nothing_to_be_stored(leader, start, stored, monkeypatch):
    def fail_midway(source, target):
        target.write(source.read(2))
        raise OSError("connection reset")

    heir = start("heir")
    with monkeypatch.context() as patch:
        patch.setattr("shutil.copyfileobj", fail_midway)
        with pytest.raises(OSError, match="reset"):
            heir.lead()
    assert texts(heir.path) == {}
    heir.lead()
    assert texts(heir.path) == stored()


def test_the_claim_is_not_one_of_the_outputs(leader):
    assert Storage(leader.storage_url).sizes(output_prefix("job")).keys() == {"log", "best"}


def date(path, seconds_from_now):
    os.utime(path, (time.time() + seconds_from_now,) * 2)


@pytest.mark.parametrize(
    ("joined", "theirs", "own", "expected", "warns"),
    [
        ("at the start", "\0epoch 5\n", "\0epoch 9\n", {"f": "\0epoch 9\n"}, False),
        ("at the start", "best: 5\n", "best: 10\n", {"f": "best: 10\n"}, False),
        ("at the start", "\0epoch 5", "\0ep", {"f": "\0epoch 5"}, True),
        ("later", "\0epoch 5\n", "\0epoch 9\n", {"f": "\0epoch 9\n"}, False),
        ("later", "[1, 2]", "[2, 3, 4]", {"f": "[2, 3, 4]", "f.earlier-1": "[1, 2]"}, True),
        ("later", "1\n2\n", "2\n3\n4\n", {"f": "1\n2\n"}, True),
        ("after the store", "\0epoch 5", "\0epoch 0", {"f": "\0epoch 5"}, True),
        ("after writing", "\0epoch 5", "\0epoch 0", {"f": "\0epoch 5"}, False),
    ],
)
def test_a_takeover_keeps_a_newer_file_unless_it_may_lack_something(
    start, stored, tmp_path, joined, theirs, own, expected, warns
):
    leader, heir = start("leader"), start("heir")

    def join_if(moment):
        if moment == joined:
            heir.follow()

    join_if("at the start")
    leader.lead()
    join_if("later")
    write(leader, f=theirs)
    leader.store_now()
    date(tmp_path / "s" / output_prefix("job") / "f", -20 if joined.startswith("after") else 20)
    join_if("after the store")
    write(heir, f=own)
    date(heir.path / "f", -10 if joined == "after writing" else 30)
    join_if("after writing")
    heir.lead()
    assert bool(heir.store_now()) == warns
    assert stored() == expected


def test_an_archive_that_was_opened_before_the_loop_is_not_joined_to_the_stored_one(start, tmp_path):
    for attempt, text in enumerate(["first", "the second, which is longer"], 1):
        folder = start(text, attempt=attempt)
        with gzip.open(folder.path / "log.gz", "wt") as log:
            folder.follow()
            folder.fetch()
            folder.lead()
            log.write(text)
        folder.store("idle")
    files = (tmp_path / "s" / output_prefix("job")).iterdir()
    assert {file.name: gzip.decompress(file.read_bytes()) for file in files} == {
        "log.gz": b"the second, which is longer",
        "log.gz.earlier-1": b"first",
    }


def test_a_text_stream_without_a_descriptor_is_no_obstacle(leader, stored, tmp_path):
    with tarfile.open(tmp_path / "data.tar", "w") as tar:
        tar.add(leader.path / "log", "member")
    with (
        tarfile.open(tmp_path / "data.tar") as tar,
        io.TextIOWrapper(tar.extractfile("member")),
        (leader.path / "log").open("a") as log,
    ):
        log.write("3\n")
        leader.store_now()
        assert stored()["log"].endswith("3\n")


@pytest.mark.parametrize(
    ("attempt", "ending", "counts"), [(2, "succeeded", True), (2, "idle", False), (1, "succeeded", False)]
)
def test_a_later_attempt_that_succeeds_without_a_loop_stores_its_changes(
    leader, start, stored, attempt, ending, counts
):
    later = start("later", attempt=attempt)
    write(later, best="weights, pruned")
    later.store(ending)
    assert stored()["best"] == ("weights, pruned" if counts else "weights")
