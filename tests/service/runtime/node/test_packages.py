import itertools
import shlex
import subprocess
from pathlib import Path

import pytest

from shoal.service.runtime.node.packages import Packages
from shoal.spec import JobSpec
from tests.support.wheels import write_wheel

FILES = {
    "reqs/train.txt": "-r base/all.txt\n--constraint=constraints.txt\n-f wheels\n",
    "reqs/base/all.txt": "# café, C:\\\nplankton\n-c '../other pins.txt'\n",
    "reqs/constraints.txt": "plankton<3\n",
    "reqs/other pins.txt": "plankton!=2.0\n",
    "constraints.txt": "plankton==3.0\n",
}


@pytest.fixture
def packages(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    numbers = itertools.count()

    def packages(files, requirements="reqs/train.txt", encoding="utf-8", **env):
        """Each call is another upload."""
        number = next(numbers)
        code = tmp_path / f"job {number}" / "code"
        for name, text in files.items():
            (code / name).parent.mkdir(parents=True, exist_ok=True)
            (code / name).write_bytes(text.encode(encoding))
        spec = JobSpec(command="true", requirements=requirements, code=f"{number:064}")
        made = Packages(spec, code, env, code.parent)
        made.release()
        return made

    return packages


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_pip_finds_each_file_beside_the_one_that_names_it(packages, tmp_path, monkeypatch, encoding):
    for name, value in {"PIP_NO_INDEX": "1", "LC_ALL": "C", "PYTHONUTF8": "0"}.items():
        monkeypatch.setenv(name, value)
    code = tmp_path / "job 0/code"
    (code / "reqs/wheels").mkdir(parents=True)
    for version in ("1.0", "2.0", "3.0"):
        write_wheel(code / "reqs/wheels", "plankton", version)
    made = packages({name: text.replace("\n", "\r\n") for name, text in FILES.items()}, encoding=encoding)
    subprocess.run(made.installer(), shell=True, cwd=code, check=True)
    assert (made.site_packages / "plankton.py").read_text() == "__version__ = '1.0'"


@pytest.mark.slow
def test_a_shoal_among_the_requirements_does_not_replace_the_nodes(packages, tmp_path):
    write_wheel(tmp_path, "shoal", "0.0.1", module="shoal/spec.py")
    made = packages({"requirements.txt": f"--no-index\n-f {tmp_path}\nshoal==0.0.1"}, "requirements.txt")
    printed = subprocess.check_output(made.installer(), shell=True, text=True)
    assert "Successfully installed shoal-0.0.1" in printed
    assert "The node's own Shoal is used" in printed
    assert not (made.site_packages / "shoal").exists()


def test_the_environment_follows_what_the_files_say_and_nothing_else(packages):
    usual = packages(FILES).python
    unchanged = {
        "train.py": "edited",
        "constraints.txt": "",
        "reqs/constraints.txt": "\ufeffplankton<3 # why\r\n",
    }
    assert packages(FILES | unchanged).python == usual
    for name in FILES.keys() - {"constraints.txt"}:
        assert packages(FILES | {name: FILES[name] + "krill"}).python != usual


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("-e .", {}),
        ("./lib[extra]", {}),
        ("own @ file://${PWD}/lib", {}),
        ("--find-links wheels", {}),
        ("plankton", {"PIP_CONSTRAINT": "lib/pins.txt"}),
    ],
)
def test_what_comes_from_the_folder_is_installed_again_for_another_upload(packages, line, env):
    files = {"reqs/train.txt": line, "lib/pins.txt": "", "reqs/wheels/a.whl": ""}
    assert packages(files, **env).python != packages(files, **env).python


def test_the_environment_follows_a_variable_that_a_line_uses(packages):
    files = {"reqs/train.txt": "-r ${KIND}.txt", "reqs/gpu.txt": "plankton==${VERSION}"}
    first, same, other = (packages(files, KIND="gpu", VERSION=version).python for version in "112")
    assert first == same != other


def test_nothing_is_installed_as_editable_and_none_of_the_files_is_changed(packages, tmp_path):
    (outside := tmp_path / "pins.txt").write_bytes(b"plankton<3\r\n")
    files = {
        "reqs/train.txt": "-r own.txt",
        "reqs/own.txt": f"-e .  # café\n--editable=./lib\n--extra-index-url x\n-c {outside}",
    }
    packages(files)
    read = tmp_path / "job 0/requirements.txt"
    for _ in files:
        read = Path(shlex.split(read.read_text("utf-8-sig"))[1])
    assert read.read_text("utf-8-sig").startswith(".\n./lib\n--extra-index-url x\n")
    assert {name: (tmp_path / "job 0/code" / name).read_text("utf-8") for name in files} == files
    assert outside.read_bytes() == b"plankton<3\r\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-c constraints.txt", "no file reqs/constraints.txt, which reqs/train.txt names"),
        ("-r ../reqs/train.txt", "reqs/train.txt includes itself"),
    ],
)
def test_a_fault_in_the_files_is_named(packages, text, cause):
    with pytest.raises((FileNotFoundError, ValueError), match=cause):
        packages({"reqs/train.txt": text, "constraints.txt": ""})
