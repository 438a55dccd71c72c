import os
import subprocess
import sys

import pytest

from rayrl.sessions.wiring import ENGINE_ALLOCATOR, LEARNER_ALLOCATOR

ROUNDS = 20
COUNT_FAULTS = f"""
from resource import RUSAGE_SELF, getrusage

def fill(rounds):
    for _ in range(rounds):
        bytearray(b"x") * (40 << 20)
    return getrusage(RUSAGE_SELF).ru_minflt

before = fill(2)
print(fill({ROUNDS}) - before)
"""


@pytest.mark.parametrize("allocator", [ENGINE_ALLOCATOR, LEARNER_ALLOCATOR], ids=["engine", "learner"])
def test_a_large_block_is_used_again_without_page_faults(allocator):
    faults = subprocess.check_output([sys.executable, "-c", COUNT_FAULTS], env=os.environ | allocator)
    assert int(faults) < ROUNDS
