"""Runs the commands of the tutorial as a reader would: read from the page, in order, in one shell."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()
PATIENCE_S = 540

# Runs before the page's last block, which stops the server.
RECORD_OUTCOME = """
until shoal ps --state paused | grep -q $JOB; do sleep 1; done
shoal show $JOB --json > ~/job.json
shoal searches show $SEARCH --json > ~/search.json
shoal models show digits --json > ~/model.json
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


def run_in_shell(script, home):
    """Returns all that the script printed. It stops at the first command that fails."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SHOAL_", "RAY_"))}
    env |= {"HOME": str(home), "SHOAL_HTTP_PORT": "0", "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    transcript = home / "transcript.txt"
    with transcript.open("w") as file:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        assert shell.wait(PATIENCE_S) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # The server, if the script did not come to stop it.
        print(transcript.read_text())
    return transcript.read_text()


@pytest.mark.ray
def test_the_tutorial_resizes_a_job_ends_a_search_and_loads_its_best_model(tmp_path):
    install, *steps, stop = blocks("sh")
    assert install == "make setup\nsource .venv/bin/activate\n"

    printed = run_in_shell("".join([*steps, RECORD_OUTCOME, stop]), tmp_path)

    job, search, model = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("job", "search", "model")
    )
    assert "joined: now 2 workers" in printed
    assert (job["state"], job["attempts"]) == ("paused", 1)

    assert search["state"] == "succeeded"
    assert [trial["state"] for trial in search["trials"]] == ["succeeded"] * 4
    assert all(trial["stopped_early"] for trial in search["trials"] if trial["settings"]["params.lr"] < 1e-3)
    assert search["best"]["settings"] == {"params.lr": 0.01}

    assert model["job"] == search["best"]["id"]
    correct, total = re.search(r"It reads (\d+) of (\d+) digits", printed).groups()
    assert int(correct) / int(total) > 0.9
