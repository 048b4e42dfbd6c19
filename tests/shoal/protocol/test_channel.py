"""A membership crosses each connection once."""

import socket
from contextlib import closing

from shoal.protocol import messages as m
from shoal.protocol.channel import Channel, Decoder, Encoder
from shoal.protocol.ledger import ledger_for
from shoal.protocol.progress import Budget
from shoal.service.coordinator.block import BlockHandle, WorkerHandle
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.sync_spec import Sync


def test_orders_arrive_with_the_memberships_that_they_were_sent_with():
    first, second = m.Membership(1, {'a {"odd"} name': 2}), m.Membership(2, {"b": 2, "c": 2}, sharded=True)
    orders = [m.Exchange(first, 1), m.Commit(8, 1), m.CloseEpoch(first), m.Exchange(second, 2)]
    orders += [m.PeerAddress(1, "key", "00"), m.Settle(first, "nothing")]
    with socket.create_server(("127.0.0.1", 0)) as server:
        channel = Channel(f"127.0.0.1:{server.getsockname()[1]}", Decoder(m.ToWorker))
        with closing(channel), server.accept()[0] as connection:
            connection.sendall(b"".join(map(Encoder(), orders)))
            assert [channel.receive() for _ in orders] == orders


def test_the_coordinators_bytes_for_a_step_grow_only_in_proportion_to_its_workers():
    rounds, ledger, sent = Rounds(Sync()), ledger_for(Budget(10**6, 2048, 10**6), None), []

    def connection():
        encode = Encoder()
        return WorkerHandle(0, lambda order: sent.append(len(encode(order))), list)

    rounds.members = [BlockHandle(f"block-{number}", 1, {0: connection()}) for number in range(512)]
    rounds.renumber()
    for step in (1, 2):
        sent.clear()
        rounds.deal(ledger, m.RoundPlan(2048))
        for block in rounds.members:
            rounds.note_work(ledger, block, 0, m.Trained(4, global_step=step))
        rounds.commit(ledger)
    assert (ledger.samples, len(sent)) == (4096, 3 * 512)
    assert sum(sent) < 600 * 512  # The membership alone is 7,000 bytes.
