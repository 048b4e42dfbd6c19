import json

import pytest

from shoal.api.cli import commands


def simulate(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        commands.run(["simulate", *map(str, arguments)])
    return stopped.value.code, *capsys.readouterr()


def test_json_holds_the_figures_of_the_default_policy(capsys, tmp_path):
    workload = tmp_path / "jobs.csv"
    workload.write_text("timestamp,duration,num_gpus,cluster\n2017-10-01 00:00:00,100,8,a\n")
    code, out, _ = simulate(capsys, "--workload", workload, "--json")
    figures = json.loads(out)
    assert (code, figures["policy"]) == (0, "shoal")
    assert figures["mean_jct_s"] == figures["p99_jct_s"] == figures["makespan_s"] == 60 + 30 + 100


@pytest.mark.parametrize("flags", [[], ["--time-limits"]])
def test_what_jobs_declare_lets_a_short_one_go_first(capsys, tmp_path, flags):
    workload = tmp_path / "jobs.csv"
    rows = (f"2017-10-01 00:00:00,{duration_s},64,a\n" for duration_s in (9030, 150))
    workload.write_text("timestamp,duration,num_gpus,cluster\n" + "".join(rows))
    _, out, _ = simulate(capsys, "--workload", workload, "--json", *flags)
    first_s, both_s = 60 + 30 + (150 if flags else 9030), 60 + 30 + 9030 + 30 + 150
    assert json.loads(out)["mean_jct_s"] == (first_s + both_s) / 2
    assert json.loads(out)["largest_jobs_wait_s"] == first_s


@pytest.mark.slow
def test_every_policy_is_compared_and_drawn_with_no_files(capsys, tmp_path):
    code, out, _ = simulate(capsys, "--policy", "all", "--days", 0, 0.01, "--plot", tmp_path / "all.png")
    assert code == 0
    assert {line.split()[0] for line in out.splitlines()} > {"shoal", "optimus-oracle", "slaq-fair", "fifo"}
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--policy", "best"], "choose from shoal"), (["--workload", "absent.csv"], "Cannot read absent.csv")],
)
def test_a_mistake_is_one_line(capsys, arguments, message):
    code, out, err = simulate(capsys, *arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err
