"""Cleaning up after a process that may be killed without warning."""

import os
import subprocess
import tempfile
from pathlib import Path

# The guard is put in the background, so that it is nobody's child: Ray kills a worker's children with it.
_SCRIPT = """
exec 3<&0
(
    trap '' HUP INT TERM
    while read -r line <&3; do groups=$line; done
    for group in $groups; do kill -s KILL -- "-$group"; done
    rm -rf "$1" || { sleep 1; rm -rf "$1"; }
    if [ -n "$2" ] && ! ls -d "$2"/worker-*; then rm -rf "$2"; fi
) &
"""


def socket_folder() -> Path:
    """A new private folder whose path is short: that of a Unix socket in it must fit in about 100 bytes."""
    usual = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="shoal-", dir=usual if len(usual) <= 12 else "/tmp"))


class Guard:
    """Kills some process groups and removes a folder once it is closed, or this process ends in any way.

    It is a shell that waits on a pipe, which the kernel closes for a process that can do nothing itself.
    `shared` is removed as well if no `worker-*` folder is left in it.
    """

    def __init__(self, folder: Path | None = None, shared: Path | None = None) -> None:
        source, sink = os.pipe()
        self._pipe = os.fdopen(sink, "wb", buffering=0)
        try:
            subprocess.run(
                ["/bin/sh", "-c", _SCRIPT, "shoal-guard", folder or "", shared or ""],
                cwd="/",
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=True,
            )
        finally:
            os.close(source)

    def watch(self, *groups: int) -> None:
        """Replaces the process groups to kill."""
        self._pipe.write(" ".join(map(str, groups)).encode() + b"\n")

    def close(self) -> None:
        self._pipe.close()
