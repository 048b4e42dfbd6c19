import runpy
import sys
from pathlib import Path

import pytest
import torch

from shoal.storage.stores import Storage
from tests.support.s3 import BUCKET, KEY, SECRET, s3  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples" / "shards"

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLE / script))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def last_report(capsys):
    return capsys.readouterr().out.splitlines()[-1]


def test_it_learns_the_same_from_parquet_in_a_folder_and_from_tar_on_s3(run, s3, monkeypatch, capsys):  # noqa: F811
    run("write_shards.py", "tables", "parquet")
    run("train.py", "tables")
    report = last_report(capsys)
    assert report.startswith(f"[{5 * 1440} samples] accuracy=")
    assert float(report.partition("=")[2]) > 0.9

    settings = {"AWS_ENDPOINT_URL_S3": s3.endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    run("write_shards.py", "archives", "tar")
    for path in Path("archives").glob("*/*"):
        with path.open("rb") as file:
            Storage(f"s3://{BUCKET}").put(str(path), file)
    run("train.py", f"s3://{BUCKET}/archives")
    assert last_report(capsys) == report
