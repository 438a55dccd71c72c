import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl.data.json_codec import decode, encode
from rayrl.records import Completion, GroupSummary, Prompt, ScoredGroup


def round_trip(value):
    return decode(json.loads(json.dumps(encode(value), allow_nan=False)))


KEYS = st.none() | st.booleans() | st.integers() | st.sampled_from(["$", "value", "tuple"]) | st.binary()
LEAVES = KEYS | st.floats() | st.decimals() | st.dates() | st.times() | st.datetimes() | st.timedeltas()


@given(
    st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner), max_leaves=8)
)
def test_values_and_types_come_back(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {"$": "tuple", "value": [1]},
        {(1, 2): {3}, "b": frozenset([4])},
        [float("nan"), float("-inf"), -0.0],
        np.float64(0.1),
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.zeros((0, 2), np.float32),
        np.array(["a", "bc"]),
    ],
    ids=repr,
)
def test_special_values(value):
    assert repr(round_trip(value)) == repr(value)


def test_records():
    prompt = Prompt(3, 1, (1, 5), "t", [{"role": "user", "content": "q"}], 7, "s", {"pair": (1, None)})
    completion = Completion(np.array([5, 2], np.int32), np.array([-0.1, -1e-30], np.float32), np.array([True, False]))
    group = ScoredGroup(prompt, (completion,), (None,), (0.5,), {"format": (1.0,)})
    summary = GroupSummary("mixed", (1.0, None), (1.0, None), (3, 4), failures={"timeout": 1})
    same_group, same_summary = round_trip([group, summary])
    assert same_summary == summary and dataclasses.replace(same_group, completions=(completion,)) == group
    assert repr(same_group) == repr(group)
    assert same_group.completions[0].logprobs.tobytes() == completion.logprobs.tobytes()


def test_an_unknown_type_is_named():
    with pytest.raises(TypeError, match=r"builtins\.complex"):
        encode({"a": [1j]})
