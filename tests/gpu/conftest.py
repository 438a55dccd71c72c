"""One GPU runs all of these but the tests that are about several. `--rehearse` lets a CPU stand in for that one."""

import pytest
import torch

from rayrl.device import CPU, GPU


@pytest.fixture(autouse=True)
def device(request):
    if request.config.getoption("--rehearse"):
        return CPU
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return GPU


@pytest.fixture
def num_gpus(device):
    return torch.cuda.device_count() if device is GPU else 1


@pytest.fixture
def pool(rank_pool, device, num_gpus):
    """Two ranks, or one where there is one GPU."""
    return rank_pool(min(num_gpus, 2), device)
