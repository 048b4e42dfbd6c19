"""Warns, or refuses to start, when a job's workers would run as independent copies of its script.

To `torch.distributed` each worker of an elastic job is alone, and only a training loop of Shoal's joins them:
`Loop`, `elastic(Trainer)` or `ElasticStrategy`. A script may set up DDP first and make its loop later, so
what it has done so far does not tell. Its source is read instead. The blocks of a sharded job are alone in
the same way.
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
from shoal.spec import FIXED_SIZE_ADVICE, JobSpec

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
_KNOW_NOTHING_OF_SHOAL = (
    "torch",
    "transformers",
    "lightning",
    "pytorch_lightning",
    "keras",
    "jax",
    "tensorflow",
)
"""Packages that are slow to read through."""
_CONFIG_SUFFIXES = (".yaml", ".yml")
"""Hydra and LightningCLI make objects from the class paths in such files."""
_NAMES_TRAINERS = re.compile(r"\bshoal\.trainers\b|\bfrom\s+shoal\s+import\s+(\([^)]*|.*)\btrainers\b")
_HELPER = r"(job_params|cached|LAMB|LARS)( +as +\w+)?"
_SAYS_NOTHING_OF_A_LOOP = re.compile(
    rf"^[ \t]*#.*|from shoal\.trainers import (({_HELPER},? *)+(?=[#;\r]|$)|\((\s*{_HELPER},?)+\s*\))",
    re.MULTILINE,
)

_TO_RESIZE = {
    "transformers|trl": "add `from shoal.trainers.huggingface import elastic`, and write "
    "`elastic(Trainer)(...)` for `Trainer(...)`",
    "(pytorch_)?lightning": "add `from shoal.trainers.lightning import ElasticStrategy`, and give "
    "the Trainer `strategy=ElasticStrategy()`",
}
"""The two lines that make a framework's script elastic, by the start of the framework's name."""
_LIGHTNING_DEVICES = (
    'give Lightning `devices=int(os.environ["LOCAL_WORLD_SIZE"])` and '
    '`num_nodes=int(os.environ["GROUP_WORLD_SIZE"])`'
)
_COPIES = (
    "each worker, or each sharded block, runs an independent copy of it, nothing is averaged, and their "
    f"output files overwrite each other. For a torchrun script, {FIXED_SIZE_ADVICE}. "
    "For a single process, ask for one worker."
)
NO_LOOP = f"The script makes no Loop, and uses neither elastic(Trainer) nor ElasticStrategy, so {_COPIES}"


class NeedsProcessGroup(Exception):
    """The script expects its workers to meet through `torch.distributed`, and they would not."""


def may_run_copies(spec: JobSpec) -> bool:
    return bool(spec.command) and spec.elastic and spec.workers.max > spec.workers.per_replica


def examine(spec: JobSpec, folder: Path, module_path: list[str]) -> str | None:
    """Returns a warning or raises `NeedsProcessGroup`, if by its source a script would run as copies.

    `module_path` is where the command finds modules, apart from the node's own and those of its folder.
    """
    if not spec.command:
        return None
    if (spec.workers.max if spec.elastic else spec.workers.min) == 1:
        return _idle_gpus_warning(spec, spec.command, folder)
    upload = UploadedCode(folder)
    if spec.workers.sharded or not spec.elastic:
        warning = _launcher_warning(list(upload.scripts(spec.command, through_python=False)))
        if warning or not may_run_copies(spec):
            return warning
    scripts = []
    for script in upload.scripts(spec.command, through_python=True):
        if _names_a_loop(script.text):
            return None
        scripts.append(script)
    if not any(script.is_python for script in scripts) or _may_reach_a_loop(scripts, upload, module_path):
        return None
    scripts = list(upload.scripts(spec.command, through_python=True, likeliest=True))
    if spec.workers.sharded:
        raise NeedsProcessGroup(
            f"The script has no training loop of Shoal's, so each block of {spec.workers.per_replica} would "
            f"train alone. {_ways_to_run(spec, scripts)}"
        )
    if launcher := _launcher(scripts):
        raise NeedsProcessGroup(
            f"{launcher} would start a separate training run on each worker. Start the script with plain "
            f"`python`, since Shoal gives it what torchrun would. {_ways_to_run(spec, scripts)}"
        )
    for script in scripts:
        if script.path and (sign := next(_signs_of_a_process_group(script), None)):
            raise NeedsProcessGroup(
                f"{script.path.name} uses {sign}, so in an elastic job each worker would train alone, as "
                f"rank 0 of 1. {_ways_to_run(spec, scripts)}"
            )
    return NO_LOOP


def _idle_gpus_warning(spec: JobSpec, command: str, folder: Path) -> str | None:
    """Left alone, Trainer and Lightning use every GPU. Under torchrun's variables they take one each."""
    if not spec.torchrun_env or (spec.workers.gpus or 0) < 2:
        return None
    scripts = list(UploadedCode(folder).scripts(command, through_python=True, likeliest=True))
    if _launcher(scripts) or any(_names_a_loop(script.text) for script in scripts):
        return None
    signs = (sign for script in scripts for sign in _signs_of_a_process_group(script))
    if sign := next((sign for sign in signs if re.match("|".join(_TO_RESIZE), sign)), None):
        return (
            f"The script uses {sign}, which takes torchrun's variables to mean that it has one of the "
            f"worker's {spec.workers.gpus} GPUs. To let it use them all, set `torchrun_env: false` in the "
            "spec, or use `shoal run --no-torchrun-env`."
        )
    return None


def _needs_lightning_devices(scripts: list[Script]) -> bool:
    """Lightning does not take its number of processes from torchrun's variables."""
    signs = (sign for script in scripts for sign in _signs_of_a_process_group(script))
    return any("lightning" in sign for sign in signs) and not any("WORLD_SIZE" in one.text for one in scripts)


def _ways_to_run(spec: JobSpec, scripts: list[Script]) -> str:
    """Advice for a script that expects a process group: at a fixed size, or with a loop that resizes."""
    fixed = f"To run it at a fixed size, {FIXED_SIZE_ADVICE}"
    if spec.workers.min < spec.workers.max:
        fixed += " (a spec's `workers.min` is then the size)"
    if spec.start_from:
        fixed += ", and remove `start_from`"
    signs = [sign for script in scripts for sign in _signs_of_a_process_group(script)]
    if _needs_lightning_devices(scripts):
        fixed += f". Then {_LIGHTNING_DEVICES}"
    if any(call.rpartition(".")[2] == "Fabric" for script in scripts for call in script.calls):
        signs = []  # Fabric's scripts write their own loop, and have no Trainer.
    changes = (change for name, change in _TO_RESIZE.items() if any(re.match(name, sign) for sign in signs))
    return f"{fixed}. To let it resize, {next(changes, 'train through `shoal.trainers.Loop`')}."


@contextmanager
def warning_if_late(has_loop: Callable[[], bool], warn: Callable[[str], None]) -> Iterator[None]:
    """Warns if no `Loop` has been made after a while. The source may not show whether one will be."""
    message = (
        f"The script has started no Loop, elastic(Trainer) or ElasticStrategy in {LOOP_EXPECTED_S / 60:g} "
        f"minutes. If it starts none, {_COPIES}"
    )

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


def _signs_of_a_process_group(script: Script) -> Iterator[str]:
    yield from (call[1] for call in map(_PROCESS_GROUP_CALL.search, script.calls) if call)
    for name in _FRAMEWORKS:
        if any(f"{one}.".startswith(f"{name}.") for one in script.imports):
            yield name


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
    if (_RUNS_UNSEEN_CODE.search(source) or "$" in shell) and _any_names_a_loop(
        upload.files_ending_in(".py", *_CONFIG_SUFFIXES)
    ):
        return True
    packages = {name.partition(".")[0] for script in scripts for name in script.imports}
    for name in packages - {"", "shoal", *_KNOW_NOTHING_OF_SHOAL, *sys.stdlib_module_names}:
        files = _installed_files(name, module_path)
        on_its_own_path = not (files or upload.has_module(name)) and re.search(
            r"sys\.path|PYTHONPATH", source
        )
        if on_its_own_path or _any_names_a_loop(files):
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


def _any_names_a_loop(files: Iterable[Path]) -> bool:
    for file in files:
        with suppress(OSError):
            if _names_a_loop(file.read_text(encoding="utf-8", errors="replace")):
                return True
    return False


def _names_a_loop(source: str) -> bool:
    """Every loop is under `shoal.trainers`. `shoal.report` and the client are not."""
    return "shoal" in source and bool(_NAMES_TRAINERS.search(_SAYS_NOTHING_OF_A_LOOP.sub("", source)))
