"""A process that has imported torch, and runs Python commands in forks of itself.

Importing torch takes seconds, and a fork takes milliseconds. The server itself runs no job's code and never
touches CUDA, so each fork is as good as a new interpreter. Where it would not be, the fork starts one.

A client connects, and sends the descriptor for the command's output and then a line of JSON. It gets two
lines back: the command's process id and, when it has ended, its exit status.
"""

import builtins
import gc
import importlib
import importlib.machinery
import importlib.util
import json
import os
import select
import signal
import socket
import subprocess
import sys
import types
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from shoal.service.runtime import processes
from shoal.service.runtime.guard import Guard, socket_folder

# The first optimiser imports torch._dynamo, which takes as long as torch itself.
PRELOADED = ("torch", "torch._dynamo", "numpy.random")

# Variables that the interpreter, the loader or the preloaded libraries read only as they start.
READ_AT_START = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ", "HOME", "TMP", "TEMP", "USER"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_", "DNNL_", "ONEDNN_", "SYMPY_", "TQDM_"),
    *("TORCH_", "TORCHDYNAMO", "TORCHINDUCTOR", "PYTORCH_", "ATEN_", "TRITON_", "COVERAGE_"),
)


class ForkServer:
    """Starts a server at `path`, which ends with this process. Requests wait while it warms up."""

    def __init__(self, env: dict[str, str]) -> None:
        folder = socket_folder()
        self._guard = Guard(folder)
        self.path = folder / "fork"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.path))
            listener.listen(128)
            # Its output is a pipe, as a command's will be: Python sets its streams up by what they are.
            self._process = processes.start(
                # Without `-P`, which would stay in force in every fork.
                [sys.executable, "-m", __name__, str(listener.fileno())],
                cwd=folder,
                env=env,
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                output=subprocess.PIPE,
            )
        self._guard.watch(self._process.pid)

    def close(self) -> None:
        """Ends the server. Commands that it has started run on."""
        self._guard.watch()
        self._guard.close()
        with self._process:
            self._process.kill()


def _main() -> None:
    env_at_start = dict(os.environ)
    # With this, asking whether there is a GPU does not start CUDA, which no fork could then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    # Otherwise each fork's first collection would copy every page that holds an object.
    gc.freeze()
    gc.enable()
    with _fork_for_each_client(socket.socket(fileno=int(sys.argv[1]))) as client:
        _, (output,), _, _ = socket.recv_fds(client, 1, 1)
        with client.makefile("rb") as lines:
            request = json.loads(lines.readline())
        _fork_and_report(client, output)
    arguments, env = request["arguments"], request["env"]
    os.chdir(request["cwd"])
    if not _is_like_new(arguments, env, env_at_start):
        _start_interpreter(arguments, env)
    os.environ.clear()
    os.environ.update(env)
    # Python reseeds `random` by itself. After numpy's `seed()`, the script would seem to have set a seed.
    numpy_random = sys.modules["numpy.random"]
    numpy_random.set_bit_generator(numpy_random.MT19937())
    sys.modules["torch"].default_generator.seed()
    _run_as_main(arguments, env)


def _fork_for_each_client(listener: socket.socket) -> socket.socket:
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            os.setsid()
            return client
        client.close()
    os._exit(0)


def _fork_and_report(client: socket.socket, output: int) -> None:
    """Returns only in the command's process. Its parent stays, since only a parent learns how it ended."""
    pid = os.fork()
    if pid:
        os.close(output)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError):
            client.sendall(b"%d\n" % status)
        os._exit(0)
    os.setsid()
    client.sendall(b"%d\n" % os.getpid())
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(nothing)
    os.close(output)


def _search_folder(arguments: list[str]) -> str:
    """What Python puts first on `sys.path`."""
    return os.getcwd() if arguments[0] == "-m" else os.path.dirname(os.path.realpath(arguments[0]))


def _is_like_new(arguments: list[str], env: dict[str, str], env_at_start: dict[str, str]) -> bool:
    changed = {name for name, _ in env.items() ^ env_at_start.items()}
    # Python itself sets LC_CTYPE where there is no locale.
    if any(name.startswith(READ_AT_START) for name in changed - ({"LC_CTYPE"} - env.keys())):
        return False
    if sys.flags.safe_path or not all(map(os.path.isabs, env.get("PYTHONPATH", "/").split(os.pathsep))):
        return False
    # Should some import have started CUDA after all, no fork could use it. torch has no public way to ask.
    if sys.modules["torch"].cuda._is_in_bad_fork():
        return False
    if arguments[0] != "-m" and not os.path.isfile(arguments[0]):
        return False
    # The job's own `tqdm.py`, say, must win over a module that is already loaded.
    own_modules = {
        entry.name.partition(".")[0]
        for entry in Path(_search_folder(arguments)).iterdir()
        if entry.suffix in (".py", ".so") or (entry / "__init__.py").exists()
    }
    return own_modules.isdisjoint(sys.modules)


def _start_interpreter(arguments: list[str], env: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, [sys.executable, *arguments], env)


def _run_as_main(arguments: list[str], env: dict[str, str]) -> None:
    """Unlike `runpy`, leaves the script as `__main__` for the threads and exit handlers that outlive it."""
    sys.path[0] = _search_folder(arguments)
    sys.path_importer_cache.clear()
    sys.orig_argv[1:] = arguments
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
    try:
        code = _load_module(main, arguments) if arguments[0] == "-m" else _load_script(main, arguments)
        if code is None:
            _start_interpreter(arguments, env)
        exec(code, vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith((__file__, "<frozen importlib")):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        # Python still decides how to exit, but has nothing more to print.
        sys.excepthook = lambda *_: None
        raise


def _load_script(main: types.ModuleType, arguments: list[str]) -> types.CodeType:
    sys.argv[:] = arguments
    path = main.__file__ = os.path.join(os.getcwd(), arguments[0])
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)


def _load_module(main: types.ModuleType, arguments: list[str]) -> types.CodeType | None:
    """None if it is anything but plain source, which is left to a new interpreter to run or complain of."""
    _, name, *rest = arguments
    sys.argv[:] = ["-m", *rest]
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except ImportError:
        return None
    if not spec or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
        return None
    sys.argv[0] = spec.loader.path
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    return spec.loader.get_code(spec.name)


if __name__ == "__main__":
    _main()
