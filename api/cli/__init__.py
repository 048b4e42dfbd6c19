"""The `shoal` command.

It works through `shoal.client`. Only the commands that run a server or the simulator use more.
"""

import gc
import sys


def main() -> None:
    """The entry point."""
    # Most of a command's time is imports, which leave no garbage worth looking for, then or at exit.
    gc.disable()
    from shoal.api.cli.commands import run

    gc.freeze()
    gc.enable()
    run(sys.argv[1:])
