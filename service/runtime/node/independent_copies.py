"""Warns, or refuses to start, when a job's workers would run as independent copies of its script.

To `torch.distributed` each worker of an elastic job is alone, and only a `Loop` joins them. A script may set
up DDP first and make its `Loop` later, so what it has done so far does not tell. Its source is read instead.
"""

import importlib.util
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path

from shoal.service.runtime.node.scripts import Script, UploadedCode
from shoal.spec import JobSpec

LOOP_EXPECTED_S = 600.0

_FRAMEWORKS = (
    *("accelerate.Accelerator", "deepspeed", "horovod", "lightning", "lightning_fabric", "pytorch_lightning"),
    *("transformers.Trainer", "transformers.Seq2SeqTrainer", "trl", "composer", "ignite.distributed"),
)
_PROCESS_GROUP_CALL = re.compile(
    r"\b(init_process_group|init_device_mesh|DistributedDataParallel|FullyShardedDataParallel"
    r"|fully_shard|accelerate\.Accelerator|transformers\.\w*Trainer)$"
)
_DYNAMIC_IMPORT = re.compile(
    r"\b(import_module|__import__|spec_from_file_location|locate|resolve_name|run_module|run_path)$"
)
_LAUNCHER = re.compile(
    r"(?:\S*/)?(?:python[\d.]* (?:-\w+ )*-m )?"
    r"(torchrun|torch\.distributed\.(?:run|launch)|accelerate[ -]launch|deepspeed|horovodrun) "
)
_INTERPRETER = re.compile(r"python[\d.]*|(ba|da|z)?sh|source|\.")
_RUNS_NO_SCRIPT = re.compile(
    r"cd|echo|printf|export|unset|set|ulimit|umask|exit|wait|sleep|true|false|test|\[\[?|:|\}|fi|for|done"
    r"|pwd|date|hostname|ls|cat|tee|grep|head|tail|mkdir|touch|cp|mv|rm|ln|chmod|tar|unzip|gunzip|curl|wget"
    r"|git|pip3?|nvidia-smi"
)
_JOINS_NODES = re.compile(r"nnodes|num.nodes|num.machines|rdzv|hostfile")
_RUNS_UNSEEN_CODE = re.compile(
    r"\b(importlib|__import__|runpy|subprocess|os\.system|hydra|jsonargparse|LightningCLI|(?<!\.)exec\(|make\s)"
)
_USES_SHOAL = re.compile(r"\b(from|import)\s+shoal\b|\bshoal\.trainers\b")
_WITHOUT_A_LOOP = re.compile(
    r"from shoal\.trainers import (?:(?:job_params|cached|LAMB|LARS),? *)+$", re.MULTILINE
)

_COPIES = (
    "each worker runs an independent copy of it, nothing is averaged, and their output files overwrite each "
    "other. For a torchrun script, set `elastic: false`. For a single process, set `workers.max: 1`."
)
NO_LOOP = f"The script makes no Loop, so {_COPIES}"


class NeedsProcessGroup(Exception):
    """The script expects its workers to meet through `torch.distributed`, and they would not."""


def may_run_copies(spec: JobSpec) -> bool:
    return bool(spec.command) and spec.elastic and spec.workers.max > 1


def examine(spec: JobSpec, folder: Path, module_path: list[str]) -> str | None:
    """Returns a warning or raises `NeedsProcessGroup`, if by its source a script would run as copies.

    `module_path` is where the command finds modules, apart from the node's own and those of its folder.
    """
    if not spec.command or (spec.workers.max if spec.elastic else spec.workers.min) == 1:
        return None
    upload = UploadedCode(folder)
    if not spec.elastic:
        return _launcher_warning(list(upload.scripts(spec.command, through_python=False)))
    scripts = []
    for script in upload.scripts(spec.command, through_python=True):
        if _uses_shoal(script.text):
            return None
        scripts.append(script)
    if not any(script.is_python for script in scripts) or _may_reach_a_loop(scripts, upload, module_path):
        return None
    scripts = list(upload.scripts(spec.command, through_python=True, likeliest=True))
    if launcher := _launcher(scripts):
        raise NeedsProcessGroup(
            f"{launcher} would start a separate training run on each worker. Set `elastic: false`, and start "
            "the script with plain `python`: Shoal gives it what torchrun would."
        )
    for script in scripts:
        if script.path and (sign := _sign_of_a_process_group(script)):
            raise NeedsProcessGroup(
                f"set `elastic: false` in the spec. {script.path.name} uses {sign} and makes no Loop, so in "
                "an elastic job each worker would train alone, as rank 0 of 1."
            )
    return NO_LOOP


@contextmanager
def warning_if_late(has_loop: Callable[[], bool], warn: Callable[[str], None]) -> Iterator[None]:
    """Warns if no `Loop` has been made after a while. The source may not show whether one will be."""
    message = f"The script has made no Loop in {LOOP_EXPECTED_S / 60:g} minutes. If it makes none, {_COPIES}"

    def look() -> None:
        if not has_loop():
            warn(message)

    timer = threading.Timer(LOOP_EXPECTED_S, look)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _launcher(scripts: list[Script]) -> str | None:
    found = (_LAUNCHER.match(" ".join(words)) for script in scripts for words in script.commands)
    return next((match[1] for match in found if match), None)


def _launcher_warning(scripts: list[Script]) -> str | None:
    if (launcher := _launcher(scripts)) and not any(map(_JOINS_NODES.search, _shell_lines(scripts))):
        return (
            f"Each worker runs the command, so each starts its own {launcher}, and these may train apart. "
            "Start the script with plain `python`: Shoal gives it what torchrun would."
        )
    return None


def _shell_lines(scripts: list[Script]) -> list[str]:
    return [line for script in scripts if not script.is_python for line in script.code.splitlines()]


def _sign_of_a_process_group(script: Script) -> str | None:
    if call := next(filter(None, map(_PROCESS_GROUP_CALL.search, script.calls)), None):
        return call[1]
    imported = (name for name in _FRAMEWORKS for one in script.imports if f"{one}.".startswith(f"{name}."))
    return next(imported, None)


def _may_reach_a_loop(scripts: list[Script], upload: UploadedCode, module_path: list[str]) -> bool:
    """Whether code that was not read may make a `Loop`: a file on the node, a dynamic import, a package."""
    read = {script.path.name for script in scripts if script.path}
    if any(_runs_unread_code(words, read) for script in scripts for words in script.commands):
        return True
    if any(_DYNAMIC_IMPORT.search(call) for script in scripts for call in script.calls):
        return True
    shell = "\n".join(_shell_lines(scripts))
    if not all(map(upload.has_file, re.findall(r"[\w.-]+\.(?:py|sh)\b", shell))):
        return True
    source = "\n".join(script.text for script in scripts)
    if (_RUNS_UNSEEN_CODE.search(source) or "$" in shell) and _any_uses_shoal(upload.python_files()):
        return True
    packages = {name.partition(".")[0] for script in scripts for name in script.imports}
    # torch and transformers are slow to read through, and know nothing of Shoal.
    for name in packages - {"", "shoal", "torch", "transformers", *sys.stdlib_module_names}:
        files = _installed_files(name, module_path)
        on_its_own_path = not (files or upload.has_module(name)) and re.search(
            r"sys\.path|PYTHONPATH", source
        )
        if on_its_own_path or _any_uses_shoal(files):
            return True
    return False


def _runs_unread_code(words: list[str], read: set[str]) -> bool:
    """Whether a shell command may run code other than the scripts in `read`."""
    program, *arguments = words
    outside = [word for word in words if word.startswith(("/", "~"))]
    if program in outside or (program == "cd" and outside):
        return True
    if _RUNS_NO_SCRIPT.fullmatch(program):
        return False
    if any(word.endswith(".ipynb") for word in words) or any(
        word.endswith((".py", ".sh")) for word in outside
    ):
        return True
    if _INTERPRETER.fullmatch(program):
        options = list(takewhile(lambda word: word.startswith("-"), arguments))
        script = next(iter(arguments[len(options) :]), None)
        return script is None or script in outside or any(re.fullmatch(r"-\w*c", one) for one in options)
    return not (_LAUNCHER.match(" ".join(words)) or Path(program).name in read)


def _installed_files(package: str, module_path: list[str]) -> list[Path]:
    """A package's Python files, found without importing it."""
    with suppress(ImportError, ValueError):
        if spec := PathFinder.find_spec(package, module_path) or importlib.util.find_spec(package):
            inside = [
                file for one in spec.submodule_search_locations or () for file in Path(one).rglob("*.py")
            ]
            return inside or ([Path(spec.origin)] if spec.origin else [])
    return []


def _any_uses_shoal(files: Iterable[Path]) -> bool:
    for file in files:
        with suppress(OSError):
            if _uses_shoal(file.read_text(encoding="utf-8", errors="replace")):
                return True
    return False


def _uses_shoal(source: str) -> bool:
    return "shoal" in source and bool(_USES_SHOAL.search(_WITHOUT_A_LOOP.sub("", source)))
