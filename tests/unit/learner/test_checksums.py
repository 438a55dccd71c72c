import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rayrl.sync.checksums import ROW_WORDS, checksum


@given(st.integers(1, 14 * ROW_WORDS), st.sampled_from([torch.bfloat16, torch.float32]), st.data())
def test_any_flipped_bit_shows(size, dtype, data):
    tensor = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed = tensor.clone()
    changed.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert checksum(changed) != checksum(tensor) == checksum(tensor.clone())


@pytest.mark.parametrize("offset", range(5))
def test_only_the_values_count_and_not_where_they_lie(offset):
    """An engine gets views of one buffer, at any offset."""
    view = torch.randn(20_000).bfloat16()[offset:][: 130 * 70].view(130, 70)
    assert checksum(view) == checksum(view.clone()) == checksum(view.T.contiguous().T) != checksum(view.T)


def test_changes_that_a_plain_sum_would_cancel_show():
    tensor = torch.full((64, 128), 0.02, dtype=torch.bfloat16)
    changed = tensor.clone()
    changed.view(torch.int16)[3, 8] += 1
    changed.view(torch.int16)[40, 8] -= 1
    assert checksum(changed) != checksum(tensor)
