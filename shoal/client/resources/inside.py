"""The client's methods for looking inside a running job."""

import time
from collections.abc import Generator, Iterator, Sequence
from functools import partial

from shoal.client.connection import Connection
from shoal.client.rest import route
from shoal.document import Document
from shoal.inside_wire import DEFAULT_EXEC_S, Exec, NewExec, NewStacks, Stacks, WorkerUse
from shoal.specfile import validate

_POLL_S = 0.2


class Inside(Connection):
    def worker_use(
        self, job_id: str, worker: str | None = None, *, latest: bool = False
    ) -> Iterator[WorkerUse]:
        """The CPU, memory and GPU use of a job's workers, or of a block or worker such as `b3/0`."""
        return self._api.items(WorkerUse, route("jobs", job_id, "worker-use", worker=worker, latest=latest))

    def stacks(self, job_id: str, worker: str | None = None) -> Stacks:
        """The Python stacks of all a job's workers, or of a block or worker. Each distinct one comes once."""
        new = validate(NewStacks, Document({"worker": worker}))
        stacks = self._api.send(Stacks, "POST", route("jobs", job_id, "stacks"), new)
        read = partial(self._api.get, Stacks, route("jobs", job_id, "stacks", str(stacks.id)))
        while not stacks.done:
            time.sleep(_POLL_S)
            stacks = self._patiently(read, has_answered=True)
        return stacks

    def exec(
        self,
        job_id: str,
        command: Sequence[str],
        worker: str | None = None,
        *,
        time_limit_s: float = DEFAULT_EXEC_S,
        gpus: bool = False,
    ) -> Generator[Exec, None, None]:
        """Runs a command beside a worker as this is iterated over, and yields each part of its output.

        The last part is `done`, and says how the command ended. Leaving before that ends the command.
        """
        fields = {"command": command, "worker": worker, "time_limit_s": time_limit_s, "gpus": gpus}
        new = validate(NewExec, Document(fields))
        # Unlike the reads, this is not repeated: a request whose reply was lost may have been accepted.
        part = self._api.send(Exec, "POST", route("jobs", job_id, "execs"), new)
        path = "jobs", job_id, "execs", str(part.id)
        try:
            while not part.done:
                time.sleep(0 if part.output else _POLL_S)
                read = partial(self._api.get, Exec, route(*path, cursor=part.cursor))
                part = self._patiently(read, has_answered=True)
                if part.output or part.done:
                    yield part
        except (KeyboardInterrupt, GeneratorExit):
            if not part.done:
                self._api.send(Exec, "POST", route(*path, "cancel"))
            raise
