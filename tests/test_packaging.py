import os
import stat
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shoal.service.app import Service
from shoal.service.settings import Settings
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served

ROOT = Path(__file__).parents[1]
FOLDERS = ["api", "schedulers", "service", "trainers"]


def build(project, target, destination):
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", destination]
    subprocess.run(command, cwd=project, check=True, capture_output=True)
    [built] = destination.iterdir()
    return built


@pytest.mark.slow
@pytest.mark.parametrize("through_sdist", [False, True])
def test_the_wheel_holds_the_linked_folders_as_real_files(tmp_path, through_sdist):
    project = ROOT
    if through_sdist:
        with tarfile.open(build(ROOT, "sdist", tmp_path / "sdist")) as sdist:
            sdist.extractall(tmp_path / "unpacked", filter="data")
        [project] = (tmp_path / "unpacked").iterdir()

    with zipfile.ZipFile(build(project, "wheel", tmp_path / "wheel")) as wheel:
        assert not [entry for entry in wheel.infolist() if stat.S_ISLNK(entry.external_attr >> 16)]
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info/" not in name} == {"shoal"}
        for folder in FOLDERS:
            files = [f for f in (ROOT / folder).rglob("*") if f.is_file() and "__pycache__" not in f.parts]
            assert files
            for file in files:
                assert wheel.read(f"shoal/{file.relative_to(ROOT)}") == file.read_bytes()


def test_each_dependency_has_a_tested_version_within_its_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    tested = {canonicalize_name(name): version for name, version in pins}

    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert tested[canonicalize_name(wanted.name)] in wanted.specifier


def test_the_light_client_asks_for_the_same_versions_as_the_whole():
    whole, light = (
        tomllib.loads((at / "pyproject.toml").read_text())["project"] for at in (ROOT, ROOT / "client")
    )
    assert set(light["dependencies"]) < set(whole["dependencies"])
    assert (light["requires-python"], light["scripts"]) == (whole["requires-python"], whole["scripts"])


def link_dependencies(installed, site):
    """Links into `site` each package that an installed one requires, and those that they require."""
    for required in map(Requirement, installed.requires or ()):
        if not required.marker or required.marker.evaluate({"extra": ""}):
            found = distribution(required.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(found.locate_file(name))
            link_dependencies(found, site)


@pytest.fixture(scope="module")
def light_site(tmp_path_factory):
    """A folder of packages that holds the light client's wheel and its dependencies, and nothing else."""
    site = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(build(ROOT / "client", "wheel", tmp_path_factory.mktemp("wheel"))) as wheel:
        assert not [name for name in wheel.namelist() if "__pycache__" in name]
        wheel.extractall(site)
    link_dependencies(Distribution.at(*site.glob("shoal_client-*.dist-info")), site)
    return site


@pytest.fixture
def light_python(light_site, tmp_path):
    (folder := tmp_path / "project").mkdir()

    def run(*arguments):
        env = os.environ | {"PYTHONPATH": str(light_site), "SHOAL_HOME": str(tmp_path / "home")}
        command = [sys.executable, "-S", *arguments]  # -S leaves out the installed packages.
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_the_light_client_submits_and_follows_a_job(light_python, tmp_path, monkeypatch):
    (tmp_path / "project/greeting.txt").write_text("hello from the upload\n")
    with Service(Settings(home=tmp_path / "server"), ProcessRuntime()) as service, served(service) as url:
        service.start()
        monkeypatch.setenv("SHOAL_URL", url)
        monkeypatch.setenv("SHOAL_TOKEN", service.admin_token)
        job = light_python("-m", "shoal", "run", "--", "cat", "greeting.txt")
    assert job.returncode == 0, job.stderr
    assert "hello from the upload" in job.stderr
    assert job.stdout.split()[1] == "succeeded:"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "demo", "doctor", "simulate", "metrics job --tensorboard runs"])
def test_a_command_that_needs_more_than_the_light_client_says_what_to_install(
    light_python, command, monkeypatch
):
    monkeypatch.setenv("SHOAL_URL", "127.0.0.1:1")  # Never reached.
    monkeypatch.setenv("SHOAL_TOKEN", "token")
    refused = light_python("-m", "shoal", *command.split())
    [line] = refused.stderr.splitlines()
    assert refused.returncode == 1
    assert line.startswith("shoal: this needs")
    assert "`pip install .` in a checkout" in line


@pytest.mark.slow
def test_importing_the_trainers_with_the_light_client_says_what_to_install(light_python):
    program = "try: import shoal.trainers\nexcept ModuleNotFoundError as error: print(error)"
    assert "`pip install .` in a checkout" in light_python("-c", program).stdout
