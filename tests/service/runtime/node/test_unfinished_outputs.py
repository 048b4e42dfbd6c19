import os

import pytest

from shoal.service.runtime.node.unfinished_outputs import unfinished, warn_if_nothing_saved


def test_sigterm_waits_for_a_model_but_not_for_logs_idle_files_or_files_that_are_not_kept(tmp_path):
    files = {
        "output/model.pt": b"PK\0\n",
        "output/just-opened.pt": b"",
        "output/train.log": b"epoch 1\n",
        "output/events.out.tfevents.1": b"\0",
        "output/idle.h5": b"\0",
        "cache.bin": b"\0",
    }
    (tmp_path / "output").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    os.utime(tmp_path / "output/idle.h5", (0, 0))
    waited_for = unfinished([tmp_path / name for name in [*files, "output/gone"]], [tmp_path / "output"])
    assert [path.name for path in waited_for] == ["model.pt", "just-opened.pt"]


@pytest.mark.parametrize(
    ("outputs", "warns"), [([], True), (["runs/events.out.tfevents.1"], True), (["model.pt"], False)]
)
def test_curves_alone_are_not_a_saved_model(outputs, warns):
    warnings = []
    warn_if_nothing_saved(lambda: outputs, warnings.append)
    assert len(warnings) == warns
