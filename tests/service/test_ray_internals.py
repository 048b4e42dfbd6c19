"""Ray's private names are used in one module, which knows them all. No cluster is needed."""

import ast
import re
from importlib.metadata import version
from pathlib import Path

import pytest

from shoal.errors import Unavailable
from shoal.service import ray_internals
from shoal.service.runtime.on_ray.runtime import RayRuntime

ROOT = Path(__file__).parents[2]
PRIVATE = re.compile(r"ray(\.\w+)*\._(?!_)|ray\.(core|scripts|train\.v2)\b")


def private_names(path):
    """The private names of Ray's that a module imports, or reaches through `ray`."""
    source, names = path.read_text(), set()
    for node in ast.walk(ast.parse(source)) if re.search(r"\bray\b", source) else ():
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {prefix + alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    return {name for name in names if PRIVATE.match(name)}


def test_one_module_uses_rays_private_names():
    folders = ("api", "schedulers", "service", "shoal", "trainers")
    users = {
        path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py") if private_names(path)
    }
    assert users == {Path(ray_internals.__file__).resolve()}


def test_every_private_import_is_on_the_list_that_is_checked():
    for name in private_names(Path(ray_internals.__file__)):
        assert any(
            listed.startswith(name) or name.startswith(listed) for listed in ray_internals.PRIVATE_NAMES
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_version_that_is_trusted_has_every_private_name():
    assert f"\nray=={ray_internals.TESTED_VERSION}\n" in (ROOT / "constraints.txt").read_text()
    ray_internals.require(ray_internals.PRIVATE_NAMES)


@pytest.mark.slow
def test_the_service_refuses_a_ray_that_lacks_a_private_name(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_internals, "TESTED_VERSION", "2.0.0")
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    expected = f"needs Ray 2.0.0. Ray {version('ray')} is installed, and has no .*Node.start_api_server"
    with pytest.raises(Unavailable, match=expected):
        RayRuntime("test", tmp_path, address="127.0.0.1:1")
