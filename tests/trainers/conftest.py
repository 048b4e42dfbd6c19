import pytest
import torch


@pytest.fixture(autouse=True)
def one_torch_thread():
    """torch's threads spin while they wait, which on small tensors costs more than they save."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
