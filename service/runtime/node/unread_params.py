"""Notices a trial whose script never got some of its parameters, since its search may be varying those."""

from shoal import placeholders
from shoal.protocol.worker_settings import PARAMS_READ
from shoal.service.runtime.node.workspace import Workspace

_MOST_LISTED = 10


def unread_params_warning(workspace: Workspace) -> str | None:
    """For a command that has ended. A Loop reads the parameters too."""
    names = workspace.assignment.unpassed_params
    if not names or (workspace.cwd.parent / PARAMS_READ).exists():
        return None
    listed = ", ".join(name[:100] for name in names[:_MOST_LISTED])
    return (
        f"{placeholders.UNREAD} {listed}. Use ${{params.NAME}} in `command` or `env`, or call job_params()."
    )
