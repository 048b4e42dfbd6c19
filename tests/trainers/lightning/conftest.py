import logging
import os
import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Lightning writes to the current folder and the environment, and has much advice to give."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "level", logging.ERROR)
    environment = dict(os.environ)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
