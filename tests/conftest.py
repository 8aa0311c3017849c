import gc

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def skip_collecting_the_imports():
    """The libraries' millions of objects would otherwise be traversed by every full garbage collection."""
    gc.freeze()
