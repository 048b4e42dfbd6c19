import pytest

from shoal.schedulers import Job, Node, Pool, Quota, Resources, Tenant, refusal
from tests.support.snapshots import GPU

NODES = [Node(f"n{i}", Resources(4, 16, 64), "T4", spot=True, pool="t4") for i in range(2)]
FREE = Tenant("team")


@pytest.mark.parametrize(
    ("fields", "tenant", "reason"),
    [
        ({"worker": Resources(8, 1)}, FREE, "needs 8 GPUs and 1 CPU, but the largest node for it has 4 GPUs"),
        ({"min_workers": 9, "worker": GPU}, FREE, "9 workers of 1 GPU and 1 CPU, but there is room for 8"),
        ({"min_workers": 3, "worker": Resources(3, 1)}, FREE, "room for 2 on 2 nodes"),
        ({"min_workers": 3, "worker": GPU}, Tenant("team", ceiling=Quota(gpus=2)), "a ceiling of 2 GPUs"),
        ({"gpu_type": "A100"}, FREE, "a node with GPU type A100"),
        ({"labels": {"zone": "b"}}, FREE, "label zone=b"),
        ({"allow_spot": False}, FREE, "an on-demand node"),
    ],
)
def test_what_can_never_run_is_refused_with_the_numbers(fields, tenant, reason):
    assert reason in refusal(Job("a", **fields), tenant, NODES)


def test_only_the_minimum_must_fit_and_nodes_still_to_come_count():
    assert refusal(Job("a", max_workers=100, worker=GPU), FREE, NODES) is None
    pool = Pool("t4", Resources(4, 16, 64), max_nodes=3)
    assert refusal(Job("a", min_workers=12, worker=GPU), FREE, NODES, [pool]) is None
    assert "room for 12" in refusal(Job("a", min_workers=13, worker=GPU), FREE, NODES, [pool])
