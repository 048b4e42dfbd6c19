"""A supervisor as a program. It reads its placement, then orders, and prints each finished assignment."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from shoal.protocol.channel import Decoder
from shoal.service.runtime.interface import Assignment
from shoal.service.runtime.node.environment import WorkerPlacement
from shoal.service.runtime.node.notices import Notice
from shoal.service.runtime.node.supervisor import Supervisor


def main():
    orders = map(Decoder(WorkerPlacement | Assignment | Notice), sys.stdin.buffer)
    supervisor = Supervisor(next(orders))
    turns = ThreadPoolExecutor(1)

    def serve(assignment):
        try:
            supervisor.serve(assignment)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        print(assignment.id, flush=True)

    for order in orders:
        if isinstance(order, Notice):
            supervisor.notice(order)
        else:
            turns.submit(serve, order)
    os._exit(0)


if __name__ == "__main__":
    main()
