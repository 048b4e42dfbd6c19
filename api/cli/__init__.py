"""The `shoal` command.

`commands.py` lists the commands. Those in `remote` use only `shoal.client`, and those in `local` may also
use the service and the schedulers. The other modules hold their shared input and output.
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
