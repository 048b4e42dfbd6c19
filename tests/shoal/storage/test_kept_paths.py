"""The paths that a job keeps besides `output`, and what it is told of the files that it does not keep."""

import os
import shutil

import pytest
import yaml

from shoal.spec import JobSpec
from shoal.storage.output_folder import OutputFolder, discarded, keep_output
from shoal.storage.stores import output_prefix

MB = "x" * 1_000_000


@pytest.fixture
def start(tmp_path):
    def start(name, *kept, attempt=1, elastic=True, uploaded=None):
        work = tmp_path / name / "work"
        work.mkdir(parents=True)
        folder = OutputFolder(work / "output", work.parent, str(tmp_path / "s"), "job", elastic, work)
        write(folder, uploaded or {})
        folder.lay_out(attempt, may_lead=True, kept=kept)
        return folder

    return start


@pytest.fixture
def stored(tmp_path):
    return lambda: texts(tmp_path / "s" / output_prefix("job"))


def write(folder, files):
    for name, text in files.items():
        (folder.work / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.work / name).write_text(text)


def texts(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("elastic", [False, True])
@pytest.mark.parametrize(
    ("kept", "names"),
    [
        (["out/"], {"out/a": "out/a", "out/b/c": "out/b/c", "output/d": "d"}),
        (["./runs//1", "model.pt"], {"runs/1/a": "runs/1/a", "model.pt": "model.pt"}),
        (["out/b", "out", "out/", "output/", "output/e"], {"out/b/c": "out/b/c", "output/e/f": "e/f"}),
        (["out"], {"out/a": "out/a", "output/out/a": "output/out/a", "output/output/a": "output/a"}),
        (["out"], {"output/out/a": "output/out/a", "output/output/out/a": "output/output/out/a"}),
        (["a/b"], {"a/b/c": "a/b/c", "output/a": "output/a"}),
        (["a/b"], {"a/b/c": "a/b/c", "output/a/d": "a/d"}),
        (["."], {"a": "a", "b/c": "b/c", "output/a": "output/a"}),
    ],
)
def test_kept_paths_are_stored_under_their_names_and_come_back(start, stored, kept, names, elastic):
    first = start("first", *kept, elastic=elastic)
    assert os.listdir(first.work) == ["output"]
    files = {path: path for path in names}
    write(first, files)
    first.store("idle")
    assert stored() == {name: path for path, name in names.items()}
    assert texts(start("second", *kept, attempt=2, elastic=elastic).work) == files


def test_other_files_and_unchanged_uploads_are_not_stored(start, stored):
    folder = start("node", "out", uploaded={"out/old": "1", "out/log": "1", "out/tool.py": ""})
    write(folder, {"out/log": "12", "outer/a": "1", "out.txt": "1", "out/__pycache__/tool.pyc": "1"})
    folder.store("idle")
    assert stored() == {"out/log": "12"}


def test_names_that_s3_could_not_list_are_stored_apart_under_names_that_it_can(start, stored):
    names = {"%E9": "\udce9", "%E8": "\udce8", "%1B[0m": "\x1b[0m", "%EF%BF%BE": "\ufffe", "é\t%": "é\t%"}
    names |= {"..%5C..%5Ca\\b": "..\\..\\a\\b"}
    folder = start("node", elastic=False)
    write(folder, {f"output/{local}": name for name, local in names.items()})
    folder.store("idle")
    assert stored() == {name: name for name in names}


def test_a_folder_may_be_removed_or_replaced_by_a_rename(start, stored):
    folder = start("node", "out", elastic=False)
    write(folder, {"out/a": "1", "out/b/c": "1", "out/gone": "1"})
    folder.store("idle")
    write(folder, {"draft/a/now a folder": "2", "draft/b": "now a file"})
    shutil.rmtree(folder.work / "out")
    (folder.work / "draft").rename(folder.work / "out")
    folder.store("idle")
    assert stored() == {"out/a/now a folder": "2", "out/b": "now a file"}
    shutil.rmtree(folder.work / "out")
    folder.store("idle")
    assert stored() == {}


def test_a_folder_that_is_added_at_run_time_reaches_the_next_leader_and_attempt(start, stored):
    uploaded = {"logs/from home": "1"}
    leader, heir = start("leader", uploaded=uploaded), start("heir", uploaded=uploaded)
    leader.lead()
    heir.follow()
    write(leader, {"logs/before": "1"})
    assert leader.keep(str(leader.work / "logs"))
    with (leader.work / "logs/open").open("w") as log:
        log.write("buffered")
        leader.store_now()
    assert stored() == {"logs/before": "1", "logs/open": "buffered"}
    heir.lead()
    assert texts(heir.work) == stored() | uploaded
    write(heir, {"logs/after": "2"})
    assert heir.own_files() == {"logs/after": heir.work / "logs/after"}
    heir.store_now()
    assert heir.own_files().keys() == {"logs/after"}
    assert texts(start("resumed", attempt=2).work) == stored()


def test_a_path_outside_the_working_folder_is_not_kept_and_the_job_is_told(start, tmp_path, monkeypatch):
    folder = start("node")
    monkeypatch.chdir(folder.work)
    assert [folder.keep(path) for path in ("output/a", "..", "..", "s3://b/c")] == [True, False, False, False]
    assert folder.roots() == [folder.path]
    assert ["is not kept" in warning for warning in folder.store("idle")] == [True, True]
    assert not keep_output("outside Shoal")


def test_a_log_that_never_rests_is_stored_up_to_its_last_whole_line(start, stored):
    folder = start("node", elastic=False)
    names = ("log", "events.out.tfevents.1", "rewritten", "binary")
    for texts_now in [("1\n2", "\0a", "[1]\n", "\0\n"), ("1\n2\n3", "\0ab", "[1, 2]\n", "\0\n\0\n")]:
        assert stored() == {}
        write(folder, {f"output/{name}": text for name, text in zip(names, texts_now, strict=True)})
        for path in folder.path.iterdir():
            os.utime(path, (2**32, 2**32))
        folder.store("running")
    assert stored() == {"log": "1\n2\n", "events.out.tfevents.1": "\0ab"}
    folder.store("idle")
    assert stored() == texts(folder.path)


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["ckpt/a/best.pt", "model.pt"], ["out/", "ckpt/", "model.pt"]),
        (["a, b: [c]", "true", "2026/a"], ["out/", "2026/", "a, b: [c]", "true"]),
        (["$HOME.pt"], ["."]),
        ([f"epoch-{number}.pt" for number in range(6)], ["."]),
    ],
)
def test_discarded_files_are_named_with_a_line_that_keeps_them(start, names, advice):
    files = dict.fromkeys([*names, "out/kept", "output/kept"], MB)
    folder = start("node", "out/")
    write(folder, files)
    warning = folder.discard_warning(["out/"])
    assert f"{names[0]} (1 MB)" in warning
    assert "kept" not in warning
    spec = JobSpec(command="true", **yaml.safe_load(warning.partition("in its spec: ")[2]))
    assert spec.outputs == advice
    again = start("again", *spec.outputs)
    write(again, files)
    assert again.discard_warning(spec.outputs) is None


def test_uploads_caches_packages_and_small_files_are_discarded_without_a_word(start):
    folder = start("node", uploaded={"data/a": MB, "data/b": MB + "b"})
    large = [".cache/a", "hf_cache/a", "hub/models--a--b/c", "env/lib/a", "libs/torch/a"]
    write(folder, dict.fromkeys(large, MB) | {"env/pyvenv.cfg": "", "libs/t.dist-info/a": "", "small": "1"})
    (folder.work / "data/a").rename(folder.work / "moved")
    (folder.work / "link").symlink_to("data/b")
    assert folder.discard_warning([]) is None
    write(folder, {"data/b": MB * 2, "data/c": "1"})
    assert "data/b (2 MB) and 1 more in data/" in folder.discard_warning([])


def test_the_search_of_a_huge_tree_stops_early_and_still_finds_what_is_beside_it(start, monkeypatch):
    monkeypatch.setattr(discarded, "MOST_ENTRIES", 20)
    folder = start("node")
    write(folder, {f"images/{number}": "" for number in range(30)} | {"runs/1/model.pt": MB})
    assert "runs/1/model.pt (1 MB); and maybe more" in folder.discard_warning([])
