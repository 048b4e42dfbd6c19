import errno
import gzip
import io
import os
import subprocess
import tarfile

import pytest

from shoal.errors import Invalid, TooLarge
from shoal.upload import archive


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def packed(folder):
    target = io.BytesIO()
    archive.pack(folder, target)
    return target.getvalue()


def packed_files(folder):
    with tarfile.open(fileobj=io.BytesIO(packed(folder))) as tar:
        return {member.name for member in tar if not member.isdir()}


def entry(name, kind=tarfile.REGTYPE, **fields):
    member = tarfile.TarInfo(name)
    member.type = kind
    for field, value in fields.items():
        setattr(member, field, value)
    return member


def link(name, destination):
    return entry(name, tarfile.SYMTYPE, linkname=destination)


def archive_of(*members):
    return io.BytesIO(gzip.compress(b"".join(member.tobuf() for member in members) + bytes(1024)))


def test_a_folder_comes_back_as_it_was(tmp_path):
    folder = write(tmp_path / "in", {"train.py": "print(1)", "données/模型.txt": "é", "run.sh": "true"})
    (folder / "run.sh").chmod(0o700)
    (folder / "empty").mkdir()
    (folder / "données/main.py").symlink_to(folder / "train.py")
    out = tmp_path / "out"

    archive.extract(io.BytesIO(packed(folder)), out)

    assert (out / "données/模型.txt").read_text() == "é"
    assert os.readlink(out / "données/main.py") == "../train.py"
    assert os.access(out / "run.sh", os.X_OK)
    assert (out / "empty").is_dir()


def test_the_same_files_pack_to_the_same_bytes(tmp_path):
    first = write(tmp_path / "first", {"a": "1", "b/c": "2"})
    second = write(tmp_path / "second", {"b/c": "2", "a": "1"})
    os.utime(second / "a", (0, 0))
    (second / "a").chmod(0o600)
    assert packed(first) == packed(second)
    assert packed(first) != packed(write(second, {"a": "3"}))


def test_history_environments_and_secrets_are_left_out(tmp_path):
    names = [
        ".git/HEAD",
        ".env",
        "lib/.env",
        "lib/__pycache__/a.pyc",
        "py/pyvenv.cfg",
        "c/conda-meta/history",
    ]
    write(tmp_path, dict.fromkeys([*names, "train.py", "env/gridworld.py"], ""))
    assert packed_files(tmp_path) == {"train.py", "env/gridworld.py"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ignore_files_are_honoured_and_the_nearest_wins(tmp_path, encoding):
    rules = {
        ".gitignore": "*.log\r\n/data/\r\n*.cfg\r\n!\r\n".encode(encoding),
        ".shoalignore": "!local.cfg\nnotes\n",
        "lib/.gitignore": "!kept.log\n",
    }
    names = [
        "a.log",
        "data/x",
        "lib/data/x",
        "lib/b.log",
        "lib/kept.log",
        "local.cfg",
        "other.cfg",
        "notes/n",
    ]
    write(tmp_path, rules | dict.fromkeys(names, ""))
    assert packed_files(tmp_path) - set(rules) == {"lib/data/x", "lib/kept.log", "local.cfg"}


def git(folder, *arguments):
    settings = ["user.name=Test", "user.email=test@example.invalid", "protocol.file.allow=always"]
    options = [part for setting in settings for part in ("-c", setting)]
    subprocess.run(["git", *options, *arguments], cwd=folder, check=True, capture_output=True)


def repository(folder, *names):
    write(folder, dict.fromkeys(names, ""))
    for arguments in (["init"], ["add", "--force", "."], ["commit", "-m", "Add files"]):
        git(folder, *arguments)
    return folder


def omissions(folder):
    return archive.pack(folder, io.BytesIO())


def test_what_git_tracks_is_packed_although_it_matches_gitignore(tmp_path):
    tracked = {"pkg/logging é.py", "pkg/data/loader.py", "configs/base.json"}
    folder = repository(tmp_path / "job", *tracked, "notes.json", ".env")
    git(folder, "submodule", "add", repository(tmp_path / "library", "lib/tool.py"), "vendor")
    rules = {".gitignore": "data/\nlog*\n*.json\nlib/\n!*.bin\n", ".shoalignore": "notes.*\n"}
    write(folder, rules | dict.fromkeys(["new.py", "pkg/data/big.bin", "data/x", "vendor/lib/built.so"], ""))

    assert packed_files(folder) == {*tracked, *rules, ".gitmodules", "new.py", "vendor/lib/tool.py"}
    assert omissions(folder) == [
        "Not uploaded (may hold secrets; use `env` or `secrets`): .env",
        "Not uploaded (in .gitignore, and not tracked): data/, pkg/data/big.bin, vendor/lib/built.so",
        "Not uploaded (in .shoalignore): notes.json",
    ]


def test_git_is_asked_about_a_folder_inside_a_repository(tmp_path, monkeypatch):
    folder = repository(tmp_path, "job/base.json", "other.py") / "job"
    write(folder, {".gitignore": "*.json\n.gitignore", "local.json": ""})
    assert packed_files(folder) == {"base.json"}

    monkeypatch.setenv("PATH", "")
    assert "base.json, local.json" in omissions(folder)[0], "without git, it is at least named"


def test_a_submodule_that_was_not_checked_out_is_named(tmp_path):
    origin = repository(tmp_path / "origin", "train.py")
    git(origin, "submodule", "add", repository(tmp_path / "library", "tool.py"), "vendor")
    git(origin, "commit", "-m", "Add a submodule")
    git(tmp_path, "clone", "origin", "clone")

    assert omissions(tmp_path / "clone") == [
        "Not uploaded (an empty submodule; run `git submodule update --init --recursive`): vendor/"
    ]


def test_a_long_list_of_omissions_is_cut_short(tmp_path):
    write(tmp_path, {".gitignore": "*.log"} | {f"{number:02}.log": "" for number in range(25)})
    (omission,) = omissions(tmp_path)
    assert omission.endswith("08.log, 09.log and 15 more")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_UNPACKED_BYTES"])
def test_a_folder_over_the_limit_lists_its_largest_paths(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 4000)
    write(tmp_path, {"data/big": os.urandom(5000), "data/small": os.urandom(2000), "train.py": "pass"})
    with pytest.raises(TooLarge, match=r"4 kB. The largest: data/ \(7 kB\), data/big \(5 kB\)"):
        packed(tmp_path)


def test_too_many_files_are_refused_on_both_sides(tmp_path, monkeypatch):
    write(tmp_path, {f"images/{number}": "" for number in range(9)})
    whole = packed(tmp_path)
    monkeypatch.setattr(archive, "MAX_ENTRIES", 5)
    with pytest.raises(TooLarge, match=r"more than 5 files\. The largest: images/"):
        packed(tmp_path)
    with pytest.raises(TooLarge, match="more than 5 files"):
        archive.check(io.BytesIO(whole))


def test_a_link_out_of_the_folder_is_named(tmp_path):
    folder = write(tmp_path / "job", {"train.py": ""})
    (folder / "data").symlink_to(tmp_path)
    with pytest.raises(Invalid, match=r"data links to .* \.shoalignore"):
        packed(folder)


def test_an_archive_made_by_tar_unpacks(tmp_path):
    folder = write(tmp_path / "in", {"lib/" + "n" * 150: "long", "a": "same"})
    (folder / "b").hardlink_to(folder / "a")
    made = subprocess.run(["tar", "czf", "-", "-C", folder, "."], capture_output=True, check=True).stdout
    archive.extract(io.BytesIO(made), tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in ("a", "b")] == ["same", "same"]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([entry("../escaped")], "outside the folder"),
        ([entry("a/../../escaped")], "outside the folder"),
        ([link("a", "..")], "links outside"),
        ([link("a", "/")], "links outside"),
        ([link("d/up", ".."), link("a", "d/up/..")], "links outside"),
        ([link("here", "."), link("here/a", "..")], "under a link"),
        ([link("a", "b"), entry("a")], "twice"),
        ([entry("a/b"), link("a", ".")], "twice"),
        ([entry("a", tarfile.LNKTYPE, linkname="../escaped")], "does not hold"),
        ([entry("a", tarfile.FIFOTYPE)], "not a file"),
        ([entry("n" * 300)], "too long"),
        ([entry("a", pax_headers={"comment": "x" * 1_000_000})], "oversized headers"),
    ],
)
def test_an_unsafe_entry_is_refused(tmp_path, members, cause):
    with pytest.raises(Invalid, match=cause):
        archive.check(archive_of(*members))
    with pytest.raises(Invalid, match=cause):
        archive.extract(archive_of(*members), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_absolute_name_is_refused(tmp_path):
    with pytest.raises(Invalid, match="outside the folder"):
        archive.extract(archive_of(entry(str(tmp_path / "escaped"))), tmp_path / "out")
    assert not (tmp_path / "escaped").exists()


def test_a_bomb_is_refused_from_its_header():
    with pytest.raises(TooLarge, match="500 MB"):
        archive.check(archive_of(entry("zeros", size=10**12)))


def test_a_damaged_or_foreign_upload_is_refused(tmp_path):
    whole = packed(write(tmp_path, {"a": os.urandom(50_000)}))
    for content in (b"", b"PK\x03\x04", gzip.compress(b"text" * 999), whole[:30_000], whole[:-4]):
        with pytest.raises(Invalid, match="not a whole gzipped tar"):
            archive.check(io.BytesIO(content))


def test_an_ignored_folder_need_not_be_readable(tmp_path, monkeypatch):
    write(tmp_path, {".gitignore": "pgdata/\n", "train.py": "", "pgdata/base": ""})
    stat = os.stat

    def refuse_inside(path, **options):  # Permissions would not stop root.
        if "pgdata/" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refuse_inside)
    assert packed_files(tmp_path) == {".gitignore", "train.py"}
