import time

from shoal.service.coordinator.control import WorkerAnswer, WorkerUse
from shoal.service.coordinator.supervision import Answered, GpuUse, Stack, Thread, Used
from tests.support.cluster import settle
from tests.support.served import start_job


def test_the_page_draws_what_was_measured_for_the_chosen_workers(pages, service):
    job_id, coordinator = start_job(service, workers={"min": 2, "per_block": 2})
    address = f"/jobs/{job_id}/workers"
    assert "Nothing has been measured yet" in pages.get(address).text
    for rank, gpus in enumerate([[], [GpuUse(0.25, 10**9, with_others=True)]]):
        coordinator.spool.add(WorkerUse(time.time(), "b1", rank, Used(10, 1.5, 2 * 10**9, gpus)))
    settle(service)
    assert "25% (with other jobs)" in pages.get(address).text
    assert "GPU" not in pages.get(address, params={"worker": "b1/0"}).text

    assert "such as b3/0" in pages.get(address, params={"worker": "b1/x"}).text

    def drawn(**query):
        return {one["name"]: one["y"] for one in pages.get(f"{address}/chart", params=query).json()["data"]}

    assert drawn(measure="gpu_busy") == {"b1/0": [None], "b1/1": [25]}
    assert drawn(measure="memory_bytes", worker="b1/1") == {"b1/1": [2]}


def test_stacks_appear_once_they_are_answered_and_stay_text(pages, service):
    job_id, coordinator = start_job(service)
    waiting = pages.post(f"/jobs/{job_id}/workers/stacks", data={"worker": ""})
    assert "Asking the workers" in waiting.text
    assert "data-live" in waiting.text
    stack = Stack(["<module> (train.py:1)"], [Thread(7, "python", "<b>", False)])
    answered = Answered(int(waiting.url.path.rpartition("/")[2]), stacks=[stack], last=True)
    coordinator.spool.add(WorkerAnswer(time.time(), "b1", 0, answered))
    settle(service)
    page = pages.get(waiting.url).text
    assert "&lt;b&gt; of python, waiting: b1/0 (pid 7)" in page
    assert "&lt;module&gt; (train.py:1)" in page
