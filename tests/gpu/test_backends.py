"""The backends' integration tests again, with NCCL: offload, resume, export and LoRA."""

import pytest

from tests.integration.test_backends import *  # noqa: F403


@pytest.fixture
def one(rank_pool, device):
    return rank_pool(1, device).run


@pytest.fixture
def ranks(pool):
    return pool.run
