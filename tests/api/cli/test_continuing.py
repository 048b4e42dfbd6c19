from tests.support.continuing import failed_job


def test_continue_sends_new_code_and_settings_as_a_file_would_have_them(service, shoal, spec):
    parent = failed_job(service, params={"lr": 0.1, "epochs": 5})
    settings = ["params.epochs=10", "env={TAG: 1.10}", "env.EPOCHS=010", "time_limit_s=60", "workers=2"]
    done = shoal("continue", parent, "--code", spec.parent, *(f"--set={one}" for one in settings), "--json")
    job = done.json
    assert (job["continues"], job["state"]) == (parent, "queued")
    assert job["spec"]["code"]
    assert job["spec"]["params"] == {"lr": 0.1, "epochs": 10}
    assert job["spec"]["env"] == {"TAG": "1.10", "EPOCHS": "010"}
    assert (job["spec"]["time_limit_s"], job["spec"]["workers"]["min"]) == (60, 2)
    assert parent in shoal("show", job["id"]).out

    clone = shoal("clone", job["id"], "--json")
    assert clone.json["continues"] is None
    assert "starts from the beginning" in clone.err
    refused = shoal("continue", job["id"])
    assert (refused.status, "only a job that is over" in refused.err) == (1, True)
