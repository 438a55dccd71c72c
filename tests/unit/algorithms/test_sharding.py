from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl import RunError, UserError, load_config
from rayrl.algorithms.sharding import asks_for_group, make_units, plan_step
from rayrl.config.objective import objective_of
from rayrl.learners.sample import Sample
from rayrl.records import Completion, GroupMetadata, Prompt, ScoredGroup, deal


def metadata(rewards, lengths=None, number=0, truncated=(), prompt_length=2):
    lengths = tuple(lengths or [3] * len(rewards))
    cut_off = tuple(i in truncated for i in range(len(rewards)))
    return GroupMetadata(number, prompt_length, tuple(rewards), lengths, lengths, cut_off)


def objective(algo, advantage=None, **loss):
    return objective_of(load_config(None, {"algo": algo, "loss": loss}), advantage)


def advantages(algo, *groups, **options):
    return {key: value for unit in make_units(groups, objective(algo, **options)) for key, value in unit.items()}


def keys_of(update):
    return [key for unit in update.units for key in unit]


def test_a_completion_without_a_reward_is_left_out():
    found = advantages("dr_grpo", metadata([1, 0, None, 1]), metadata([None, None]))
    assert found == pytest.approx({(0, 0): 1 / 3, (0, 1): -2 / 3, (0, 3): 1 / 3})


@pytest.mark.parametrize(("algo", "denominator"), [("grpo", 4), ("dapo", 12), ("dr_grpo", 4 * 512)])
def test_a_flat_group_is_not_computed_but_counts_in_the_denominator(algo, denominator):
    (share,) = plan_step([metadata([1, 0]), metadata([1, 1])], objective(algo), 1)
    ((update,),) = share.passes
    assert (keys_of(update), update.denominator) == ([(0, 0), (0, 1)], denominator)


def test_a_masked_truncated_completion_still_sets_the_baseline():
    assert advantages("dr_grpo", metadata([1, 0], truncated=[1]), mask_truncated=True) == {(0, 0): 0.5}


@pytest.mark.parametrize(
    ("mask", "tokens", "trained"), [([1, 1, 1], [1, 100, 5, 6, 2], [2, 3, 4]), ([0, 1, 0], [1, 100, 5, 6], [3])]
)
def test_the_mask_alone_decides_what_is_trained(mask, tokens, trained):
    completion = Completion(np.int32([5, 6, 2]), -np.float32([5, 6, 2]), np.array(mask, bool), "text")
    group = ScoredGroup(Prompt(7, 0, (1, 100), "", ""), (completion,) * 2, (1, 0), (1, 0))
    assert group.metadata == GroupMetadata(7, 2, (1, 0), (3, 3), (sum(mask),) * 2, (False, False))
    nothing, one = deal({4: group}, [[(3, 0)], [(4, 1)]])
    assert nothing == {} and list(one) == [(4, 1)] and one[4, 1][1].text == ""
    sample = Sample.of(one[4, 1], 1.0)
    assert [(each.token_ids.tolist(), each.trained.tolist()) for each in sample.sequences] == [(tokens, trained)]
    assert sample.columns["sampler_logprobs"].tolist() == [-tokens[i] for i in trained]


def test_a_pair_is_the_best_and_the_worst():
    units = make_units([metadata([0.5, 0, None, 2]), metadata([1, 1]), metadata([1, None])], objective("online_dpo"))
    assert [list(unit.items()) for unit in units] == [[((0, 3), 1), ((0, 1), -1)], [((1, 0), 0), ((1, 1), 0)]]


@pytest.mark.parametrize("result", [[1.0], [1.0, np.nan], None, ["a", "b"], [[1.0], [1.0, 2.0]]])
def test_a_wrong_advantage_names_the_row(result):
    with pytest.raises(UserError, match=r"2 finite numbers .* row 7"):
        advantages("grpo", metadata([1, 0], number=7), advantage=lambda rewards: result)


def test_an_advantage_function_that_raises_stops_the_run_with_its_traceback():
    with pytest.raises(RunError, match=r"(?s)row 7.*ZeroDivisionError"):
        advantages("grpo", metadata([1, 0], number=7), advantage=lambda rewards: 1 / 0)


def test_shuffled_updates_mix_prompts():
    def plan(*shuffle):
        groups = [metadata([2, 1, -1, -2])] * 8
        [share] = plan_step(groups, objective("dr_grpo"), 1, num_updates=4, num_passes=2, shuffle=shuffle)
        return [[keys_of(update) for update in each] for each in share.passes]

    first, second = plan(0, 0)
    assert [len(keys) for keys in first + second] == [8] * 8 and first != second
    assert plan(1, 0) != plan(0, 0) == [first, second] != plan(0, 1)
    assert all(len({group for group, _ in keys}) > 2 for keys in first + second)


@pytest.mark.parametrize(("count", "expected"), [(2, [[0, 1], [2]]), (9, [[0], [1], [2]])])
def test_without_shuffling_and_with_few_completions(count, expected):
    [share] = plan_step([metadata([1, 0, 0])], objective("grpo"), 1, num_updates=count)
    assert [[place for _, place in keys_of(update)] for update in share.passes[0]] == expected


GROUPS = st.lists(
    st.lists(st.tuples(st.sampled_from([0, 1, 2, None]), st.integers(1, 500)), min_size=2, max_size=6), max_size=8
).map(lambda groups: [metadata(*zip(*group, strict=True)) for group in groups])


@given(GROUPS, st.sampled_from(["dapo", "grpo", "online_dpo"]), st.integers(2, 7), st.integers(1, 4))
def test_ranks_change_no_update_and_a_completion_never_changes_its_rank(groups, algo, num_ranks, num_updates):
    options = {"num_updates": num_updates, "num_passes": 3, "shuffle": (0, 0)}
    [whole], shares = (plan_step(groups, objective(algo), size, **options) for size in (1, num_ranks))
    for number, updates in enumerate(whole.passes):
        for update, *parts in zip(updates, *(share.passes[number] for share in shares), strict=True):
            assert Counter(key for part in parts for key in keys_of(part)) == Counter(keys_of(update))
            assert {part.denominator for part in parts} == {update.denominator}
        for share in shares:
            assert {key for update in share.passes[number] for key in keys_of(update)} == share.advantages.keys()


def test_flat_groups_count_in_the_denominator_and_go_to_no_rank_unless_a_term_needs_them():
    groups = [metadata([1, 0]), metadata([1, 1], [10, 20])]
    for options, needed in (({}, 2), ({"kl_coeff": 0.1}, 4), ({"entropy_coeff": 0.1}, 4)):
        [share] = plan_step(groups, objective("dapo", **options), 1)
        assert (len(share.advantages), share.passes[0][0].denominator) == (needed, 36)


def test_ranks_are_balanced_by_tokens_and_groups_stay_whole_where_they_can():
    shares = plan_step([metadata([1] + [0] * 6, [60] + [10] * 6, prompt_length=0)], objective("dapo"), 2)
    assert [len(share.advantages) for share in shares] == [1, 6]
    shares = plan_step([metadata([1, 0] * 4, prompt_length=500)] * 16, objective("dapo"), 2)
    assert [len({group for group, _ in share.advantages}) for share in shares] == [8, 8]


def test_only_a_second_parameter_asks_for_the_group():
    asking = [lambda rewards, group: 0, lambda rewards, *, group=None: 0]
    others = [lambda group: 0, lambda rewards, group=8: 0, np.sign, None]
    assert [asks_for_group(function) for function in asking + others] == [True] * 2 + [False] * 4
