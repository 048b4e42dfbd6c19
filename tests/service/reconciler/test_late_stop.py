from shoal.service.coordinator.plain_script.monitor import FINISHED
from tests.support.cluster import scripted_service
from tests.support.searches import coordinator, look, report_step, start_search, trial


def test_a_script_that_ends_before_its_verdict_reaches_it_was_not_stopped_early(tmp_path):
    with scripted_service(tmp_path) as service:
        search_id = start_search(service, {"command": "python train.py ${params.lr}"}, trials=1)
        report_step(service, search_id, 1, 3, accuracy=0.5)
        driver, script = service.runtime.drivers[search_id], coordinator(service, search_id, 1)
        driver.stops[1] = driver.trials[1].results[-1]
        assert trial(service, search_id, 1).stopped_early
        script.conclusion = FINISHED
        script.finish()
        best = look(service, search_id).best
        assert (best.reason, best.stopped_early) == ("The script finished.", None)
