from shoal.service.history import timelines
from shoal.service.runtime.interface import Node
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle
from tests.support.served import start_job


def test_a_node_that_has_gone_is_still_named_by_its_host(tmp_path):
    cluster, node = FakeCluster(nodes=0), "f" * 56
    cluster.nodes[node] = Node(node, 2, 0, 16, host="gpu-7")
    with scripted_service(tmp_path, cluster) as service:
        job_id, coordinator = start_job(service)
        del cluster.nodes[node]
        settle(service)
        assert coordinator.blocks["b1"].reason == "node ffffffffffff (gpu-7) is gone"
        assert timelines.work_periods(service, ADMIN, job_id)[0].hosts == {node: "gpu-7"}
