import pytest

from shoal.errors import Invalid
from shoal.schedulers.simulator import workloads
from shoal.schedulers.simulator.workloads import NodeChange, read_spot_trace, read_workload, within_days

PHILLY = "timestamp,duration,num_gpus,cluster\n2017-10-02 00:00:00,66.0,2,b\n2017-10-01 00:00:00,10,1,a\n"
POLLUX = "name,time,application,num_replicas,batch_size\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "jobs.csv").write_bytes(text.encode(encoding))
    return read_workload(tmp_path / "jobs.csv", tmp_path)


def test_philly_jobs_are_sorted_and_keep_their_tenants(tmp_path):
    jobs = read(tmp_path, PHILLY)
    assert [(job.time_s, job.gpus, job.tenant) for job in jobs] == [(0, 1, "a"), (86400, 2, "b")]
    assert [(job.time_s, job.tenant) for job in within_days(jobs, 0.5, 2)] == [(43200, "b")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_a_spreadsheet_saves_it_reads_the_same(tmp_path, encoding):
    saved = (
        PHILLY.replace(",", " , ").replace("66.0 , 2", "6.6e1 , 2.0").replace("\n", "\r\n").title()
        + ",,,\r\n"
    )
    saved = saved.replace(" B", " b").replace(" A", " a")
    assert read(tmp_path, saved, encoding) == read(tmp_path, PHILLY)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "neither the Pollux format"),
        (POLLUX, "has no rows"),
        ("duration,cluster\n1,a\n", "no column timestamp, num_gpus"),
        (PHILLY.replace("66.0", "nan"), "line 2: duration cannot be 'nan'"),
        (PHILLY.replace(",1,a", ",0,a"), "line 3: num_gpus cannot be '0'; expected a whole number"),
        (PHILLY.replace("66.0", "1e12"), "the limit is 365"),
        (POLLUX + "a,0,unknown,1,64\n", "no profile of 'unknown'"),
        (POLLUX + "a,0,x,1,64\na,1,x,1,64\n", "2 jobs named 'a'"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, text, message):
    with pytest.raises(Invalid, match=message):
        read(tmp_path, text)


def test_a_pollux_workload_may_say_over_how_many_gpus_a_model_is_sharded(tmp_path, monkeypatch):
    application = workloads.generated(jobs=1)[0].application
    monkeypatch.setattr(workloads, "_profile", lambda *_: application)
    text = POLLUX.replace("\n", ",shards\n") + f"a,0,x,4,{application.base_batch},"
    assert [job.shards for job in read(tmp_path, f"{text}2")] == [2]
    with pytest.raises(Invalid, match="4 replicas, which is no multiple of its 3 shards"):
        read(tmp_path, f"{text}3")


def test_spot_traces_are_in_milliseconds_and_sorted(tmp_path):
    path = tmp_path / "spot.csv"
    path.write_text("90000,remove,node1\n0,add,node1\n")
    assert read_spot_trace(path) == [NodeChange(0, True, "node1"), NodeChange(90, False, "node1")]
    path.write_text("0,lose,node1\n")
    with pytest.raises(Invalid, match="line 1: event cannot be 'lose'"):
        read_spot_trace(path)
