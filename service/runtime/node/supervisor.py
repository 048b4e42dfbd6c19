"""A worker of a block: it runs a job's command, and speaks for it to the coordinator. It needs no Ray."""

import logging
import os
import shlex
import signal
import time
from contextlib import ExitStack, closing, nullcontext

from shoal import reporting
from shoal.protocol.worker_settings import EXIT_CUT_OFF
from shoal.service.coordinator.supervision import INSTALL_FAILED, Exited, Noticed, Supervising
from shoal.service.runtime.guard import Guard
from shoal.service.runtime.interface import Assignment
from shoal.service.runtime.node.command import Command
from shoal.service.runtime.node.coordinator_connection import CoordinatorConnection, OutputRelay
from shoal.service.runtime.node.environment import WorkerPlacement
from shoal.service.runtime.node.gpu_check import check_gpus
from shoal.service.runtime.node.gpu_memory import lost_limit_warning
from shoal.service.runtime.node.independent_copies import NO_LOOP, examine, may_run_copies, warning_if_late
from shoal.service.runtime.node.inputs import UnusableInput
from shoal.service.runtime.node.log_lines import error_in
from shoal.service.runtime.node.notices import Notice
from shoal.service.runtime.node.output_keeper import stored_periodically
from shoal.service.runtime.node.report_file import ReportFile
from shoal.service.runtime.node.report_relay import ReportRelay
from shoal.service.runtime.node.tensorboard_runs import TensorBoardRuns
from shoal.service.runtime.node.unfinished_outputs import warn_if_nothing_saved
from shoal.service.runtime.node.unread_params import unread_params_warning
from shoal.service.runtime.node.use_meter import UseMeter
from shoal.service.runtime.node.workspace import Workspace, worker_folder
from shoal.spec import JobSpec
from shoal.storage.output_folder.storing import ScriptState

EXIT_CANNOT_START = 127

_log = logging.getLogger(__name__)


class Supervisor:
    """Serves one assignment after another. Whatever it has started dies with its process."""

    def __init__(self, placement: WorkerPlacement) -> None:
        self._placement = placement
        self._notice: Notice | None = None
        self._connection: CoordinatorConnection | None = None
        self._warning: str | None = None
        """A warning about the present command, found by reading its source."""
        placement.folder.mkdir(mode=0o700, exist_ok=True)
        worker_folder(placement).mkdir()
        self._guard = Guard(worker_folder(placement), shared=placement.folder)

    def notice(self, notice: Notice) -> None:
        """Tells this job's coordinator, and any later one, that the node is going away."""
        if self._notice is None or notice.deadline < self._notice.deadline - 1:
            self._notice = notice
            self._pass_notice_on()

    def serve(self, assignment: Assignment) -> None:
        """Returns when the command is gone and the coordinator has been told, or is itself gone."""
        workspace = Workspace(self._placement, assignment)
        try:
            with ExitStack() as cleanup:
                self._run(workspace, cleanup)
        except OSError as error:
            _log.warning("cannot reach the coordinator of job %s: %s", assignment.job_id, error)
        finally:
            if self._connection:
                self._connection.close()
            self._connection = None
            workspace.remove()

    def abandon(self) -> None:
        """Ends the command. The coordinator sees a lost worker, and not a script that failed."""
        if connection := self._connection:
            connection.close()

    def _run(self, workspace: Workspace, cleanup: ExitStack) -> None:
        """Installs the job's requirements unless the node has them, and then runs its command."""
        try:
            workspace.prepare()
            check_gpus(tuple(self._placement.gpus[self._placement.rank]))
            reports = cleanup.enter_context(closing(ReportFile(worker_folder(self._placement))))
            workspace.env[reporting.VARIABLE] = str(reports.path)
            installer = workspace.packages.installer() if workspace.packages else None
            command = self._start(workspace, installer)
        except Exception as error:
            _report_no_start(self._connect(workspace.assignment, None), error)
            return
        try:
            connection = self._connect(workspace.assignment, command, installing=bool(installer))
        except OSError:
            command.signal(signal.SIGKILL)
            command.wait()
            os.close(command.output)
            self._guard.watch()
            raise
        if installer:
            if not self._install(workspace.assignment, command, connection):
                return
            try:
                command = self._start(workspace)
            except Exception as error:
                _report_no_start(connection, error)
                return
            connection.follow(command)
        self._supervise(workspace, command, connection, reports)

    def _start(self, workspace: Workspace, installer: str | None = None) -> Command:
        spec = workspace.assignment.spec
        if not installer:
            self._warning = examine(spec, workspace.cwd, workspace.module_path())
        line = installer or _command_line(spec)
        command = Command(line, workspace.cwd, workspace.env, self._placement.fork_server, workspace.python)
        self._guard.watch(command.pid)
        return command

    def _connect(
        self, assignment: Assignment, command: Command | None, *, installing: bool = False
    ) -> CoordinatorConnection:
        placement, pid = self._placement, command.pid if command else 0
        hello = Supervising(
            assignment.secret, assignment.id, placement.rank, len(placement.nodes), pid, installing
        )
        self._connection = CoordinatorConnection(assignment.coordinator, hello, command)
        self._pass_notice_on()
        return self._connection

    def _pass_notice_on(self) -> None:
        if (connection := self._connection) and (notice := self._notice):
            connection.send(Noticed(notice.reason, max(notice.deadline - time.time(), 0)))

    def _supervise(
        self, workspace: Workspace, command: Command, connection: CoordinatorConnection, reports: ReportFile
    ) -> None:
        """Waits for the job's command to end, stores its output folder, and reports how it went."""
        assignment, output = workspace.assignment, workspace.output
        relay = OutputRelay(command.output, connection, assignment.secrets.values())
        connection.output_roots = output.roots
        lost_limit = lost_limit_warning(assignment.spec, workspace.cwd)
        for warning in filter(None, [*workspace.warnings, self._warning, lost_limit]):
            connection.warn(warning)
        needs_loop = may_run_copies(assignment.spec) and not self._warning
        with (
            connection.inspector.serving(workspace, command),
            closing(UseMeter(command, self._placement, assignment.spec, connection.send)),
            closing(ReportRelay(reports, self._tensorboard_runs(workspace), connection)),
            stored_periodically(output, connection.is_up, connection.warn),
            warning_if_late(output.has_loop, connection.warn) if needs_loop else nullcontext(),
        ):
            exit = connection.describe_exit(command.wait())
            ran_to_its_end = exit == Exited(0, terminated=False)
            if needs_loop and ran_to_its_end and not output.has_loop():
                connection.warn(NO_LOOP)
            # Other ranks may be given their parameters by the first.
            if ran_to_its_end and self._placement.rank == 0 and (unread := unread_params_warning(workspace)):
                connection.warn(unread)
            connection.send(exit)
            # A shell dies of SIGTERM at once, while the script under it is still owed its grace period.
            while connection.kill_at_s and time.monotonic() < connection.kill_at_s and not command.is_gone():
                time.sleep(0.02)
            if connection.stopped_early and connection.kill_at_s and time.monotonic() >= connection.kill_at_s:
                connection.warn(
                    "The script did not end in time after SIGTERM, and was killed. "
                    "A file that it was writing may be incomplete."
                )
            script = _state_after(exit, command, connection.kill_at_s)
            last_lines = self._kill_leftovers(connection, relay)
        # A search's poor trials are stopped too, but nobody misses their models.
        asked_at = connection.asked_to_save_at if exit.terminated else None
        if connection.stopped_early and assignment.spec.stop and self._placement.rank == 0 and not asked_at:
            warn_if_nothing_saved(output.own_files, connection.warn)
        error = error_in(last_lines, signalled=exit.code < 0) if exit.code else None
        try:
            for warning in workspace.store_output(script, connection.is_up, asked_at):
                connection.warn(warning)
        except OSError as failure:
            connection.finish(
                error or f"The output folder could not be stored: {failure}", outputs_stored=False
            )
        else:
            connection.finish(error or None)

    def _tensorboard_runs(self, workspace: Workspace) -> TensorBoardRuns | None:
        """A folder that a node's workers share is read by the first of them."""
        output, placement = workspace.output, self._placement
        if workspace.assignment.block_is_world and placement.rank != placement.local_ranks[0]:
            return None
        return TensorBoardRuns(lambda: {} if output.has_loop() else output.own_files())

    def _install(self, assignment: Assignment, installer: Command, connection: CoordinatorConnection) -> bool:
        """Waits for the installer of the requirements, and returns whether it succeeded."""
        relay = OutputRelay(installer.output, connection, assignment.secrets.values())
        exit = connection.describe_exit(installer.wait())
        last_lines = self._kill_leftovers(connection, relay)[-40:]
        if not exit.code:
            return True
        errors = [line for line in last_lines if line.lower().startswith("error")]
        faults = errors or last_lines or ["pip failed"]
        connection.send(exit)
        connection.finish("\n".join([*last_lines, f"{INSTALL_FAILED}: {faults[-1]}"]))
        return False

    def _kill_leftovers(self, connection: CoordinatorConnection, relay: OutputRelay) -> list[str]:
        """Kills what a command has left running, and returns its last lines."""
        connection.kill_command()
        self._guard.watch()
        return relay.finish()


def _report_no_start(connection: CoordinatorConnection, error: Exception) -> None:
    # Storage that does not answer, a full disk or a GPU that does not work is not the job's fault.
    transient = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
    connection.send(Exited(EXIT_CUT_OFF if transient else EXIT_CANNOT_START, terminated=False))
    explained = isinstance(error, UnusableInput)
    connection.finish(str(error) if explained else f"The command could not be started: {error}")


def _state_after(exit: Exited, command: Command, kill_at_s: float | None) -> ScriptState:
    if exit.code >= 0:
        return "idle" if exit.code or exit.terminated else "succeeded"
    # The signal is the shell's. The script under it has had the time that it wanted to save its files.
    only_the_shell = exit.terminated and exit.code == -signal.SIGTERM and command.in_shell
    ended_in_time = only_the_shell and command.is_gone() and time.monotonic() < (kill_at_s or 0)
    return "idle" if ended_in_time else "killed"


def _command_line(spec: JobSpec) -> str:
    if spec.command:
        # A shell would take a carriage return for part of a word.
        return spec.command.replace("\r\n", "\n")
    return shlex.join(["python", "-m", "shoal.trainers.recipes", str(spec.recipe)])
