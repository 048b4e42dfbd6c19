"""A job's requirements, in a virtual environment that lies over the node's own and is kept for later jobs."""

import fcntl
import hashlib
import importlib.util
import shlex
import shutil
import site
import sys
import sysconfig
import time
import venv
from contextlib import suppress
from pathlib import Path

import shoal
from shoal.home import cache_folder
from shoal.protocol.version import PROTOCOL
from shoal.service.runtime import processes
from shoal.service.runtime.node.pip_output import run_quietly
from shoal.service.runtime.node.requirements import Requirements
from shoal.spec import JobSpec

_KEPT_S = 30 * 86400
_DONE = "installed"


class Packages:
    """The environment for a job's requirements. It is not cleaned up before `release`."""

    def __init__(self, spec: JobSpec, code: Path, env: dict[str, str], scratch: Path) -> None:
        requirements = Requirements(code, env)
        self._listing = scratch / "requirements.txt"
        # With the mark, pip reads it as UTF-8 whatever the node's locale.
        self._listing.write_text(requirements.prepare(spec.requirements), encoding="utf-8-sig")
        own_code = spec.code if requirements.names_own_code else None
        release = (shoal.__version__, PROTOCOL)
        key = (sys.executable, sys.version, release, spec.tenant, requirements.lines, own_code)
        self._folder = cache_folder("environments") / hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        self.python = self._folder / "bin" / "python"
        self.site_packages = _site_packages(self._folder)
        self._use = self._folder.with_suffix(".used").open("w")
        fcntl.flock(self._use, fcntl.LOCK_SH)

    def installer(self) -> str | None:
        """The command that fills the environment, unless that has been done."""
        program = processes.python_module(__name__, self._folder, self._listing)
        return None if (self._folder / _DONE).exists() else f"exec {shlex.join(program)}"

    def release(self) -> None:
        self._use.close()


def _site_packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def _install(folder: Path, listing: str) -> int:
    """Installs the requirements. One of the node's workers does it, while the others wait."""
    with folder.with_suffix(".filling").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / _DONE).exists():
            return 0
        print("[shoal] Installing the requirements, once for this node.", flush=True)
        _remove_unused(folder.parent)
        venv.create(folder, clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
        # The node's packages come after the environment's own, so a requirement can replace one.
        beneath = [path for path in (*site.getsitepackages(), site.getusersitepackages()) if path in sys.path]
        (_site_packages(folder) / "node.pth").write_text(
            "".join(f"import site; site.addsitedir({path!r})\n" for path in beneath)
        )
        pip = [str(folder / "bin" / "python"), "-P", "-m", "pip", "--disable-pip-version-check", "--no-input"]
        if status := run_quietly([*pip, "install", "--progress-bar", "off", "-r", listing]):
            shutil.rmtree(folder, ignore_errors=True)
            return status
        if (_site_packages(folder) / "shoal" / "spec.py").exists():
            print("[shoal] The node's own Shoal is used, since it must speak the coordinator's protocol.")
            shutil.rmtree(_site_packages(folder) / "shoal")
        (folder / _DONE).touch()
        return 0


def _remove_unused(root: Path) -> None:
    for mark in root.glob("*.used"):
        with suppress(OSError), mark.open() as use:
            fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.time() - mark.stat().st_mtime > _KEPT_S:
                (mark.with_suffix("") / _DONE).unlink(missing_ok=True)
                shutil.rmtree(mark.with_suffix(""))


if __name__ == "__main__":
    sys.exit(_install(Path(sys.argv[1]), sys.argv[2]))
