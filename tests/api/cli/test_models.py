from tests.support.cluster import settle
from tests.support.searches import finish, start_search, trial
from tests.support.served import start_job, store_output


def test_a_searchs_best_outputs_are_registered_and_downloaded(shoal, service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    search = start_search(service, trials=2)
    for number in (1, 2):
        for path in ("log", "out/model.pt"):
            store_output(service, trial(service, search, number).id, path, b"trial %d" % number)
        finish(service, search, number, accuracy=1 / number)
    assert search in shoal("models", "register", "net", search).out
    assert shoal("models", "register", "net", search, "--output", "out/", "--json").json["output"] == "out"
    assert "not both" in shoal("models", "register", "net", search, "--output=.", "--checkpoint=best").err
    for model in ("net:1", "net"):
        shoal("models", "download", model)
    saved = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.glob("net-*/**/*.pt")}
    assert saved == {"net-1/out/model.pt": "trial 1", "net-2/model.pt": "trial 1"}


def test_a_plain_scripts_model_counts_steps(shoal, service):
    job, coordinator = start_job(service)
    coordinator.progress(300, unit="steps")
    store_output(service, job, "model.pt", b"")
    coordinator.finish()
    settle(service)
    assert ["steps", "300"] in map(str.split, shoal("models", "register", "net", job).out.splitlines())
