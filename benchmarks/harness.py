"""What the benchmarks share: a running `shoal serve`, waiting, and printing results."""

import os
import platform
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import httpx
import psutil

from shoal.client import Client

Value = TypeVar("Value")


@dataclass(frozen=True)
class Service:
    """A `shoal serve` that is ready to take jobs."""

    url: str
    token: str
    client: Client


@contextmanager
def serve(home: Path, *flags: str, env: Mapping[str, str] | None = None) -> Iterator[Service]:
    """Runs `shoal serve` with these flags. Its output goes to `serve.log` in `home`."""
    port, token = free_port(), secrets.token_urlsafe()
    url, log = f"http://127.0.0.1:{port}", home / "serve.log"
    command = [Path(sys.executable).with_name("shoal"), "serve", "--home", home, "--port", str(port), *flags]

    def ready() -> bool:
        if server.poll() is not None:
            raise RuntimeError(f"shoal serve has ended:\n{log.read_text()}")
        try:
            return httpx.get(f"{url}/readyz", trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False

    with running(command, log, {**(env or {}), "SHOAL_ADMIN_TOKEN": token}) as server:
        wait_for(ready, "the server to be ready")
        yield Service(url, token, Client(url, token))


@contextmanager
def running(
    command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a process for the `with` block. It is then asked to end, and killed if it does not."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(command, env={**os.environ, **(env or {})}, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_for(check: Callable[[], Value | None], what: str, timeout_s: float = 180) -> Value:
    """Calls `check` until it returns a true value, and returns that."""
    deadline = time.monotonic() + timeout_s
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:g} s for {what}")
        time.sleep(0.2)
    return value


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return int(holder.getsockname()[1])


def note(text: str) -> None:
    """Prints progress to stderr, apart from the results."""
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints Markdown, with the first row as the heading, and then what it was measured on."""
    heading, *body = ["| " + " | ".join(row) + " |" for row in rows]
    print(heading, "|---" * len(rows[0]) + "|", *body, sep="\n")
    memory_gib = psutil.virtual_memory().total / 2**30
    # The benchmarks of the trainers also run where there is no Ray.
    ray = f", Ray {version('ray')}" if find_spec("ray") else ""
    print(
        f"\n{psutil.cpu_count()} cores ({platform.machine()}), {memory_gib:.0f} GiB, "
        f"Python {platform.python_version()}, torch {version('torch')}{ray}\n",
        flush=True,
    )
