import torch
from hypothesis import given
from hypothesis import strategies as st

from rayrl.actors.engines.vllm_twins import find_twins


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=2).map(tuple), min_size=1, max_size=8))
def test_each_distinct_run_of_rows_is_kept_once_and_all_come_back(runs):
    rows, found = torch.tensor([row for run in runs for row in run]), find_twins(runs, map(len, runs))
    assert (found is None) == (len(set(runs)) == len(runs))
    if found:
        assert rows[found.distinct].tolist() == [row for run in dict.fromkeys(runs) for row in run]
        assert torch.equal(rows[found.distinct][found.copies], rows)
