import logging
import pickle
from collections import Counter

import pytest
from pydantic import ValidationError

from rayrl.config.sampling import SamplingConfig
from rayrl.errors import RunError
from tests.unit.sampling.driver import Driver, by_chance


def always(verdict):
    return lambda request: verdict


def mixed_rows(*rows):
    return lambda request: "mixed" if request.prompt.id in rows else "all_wrong"


def ids(launches):
    return [launch.request.prompt.id for launch in launches]


def test_a_zero_variance_group_is_replaced_at_once_and_a_mixed_one_is_not():
    run = Driver(mixed_rows(0), prompts_per_step=3, max_staleness=0)
    first = run.launch()
    assert ids(first) == [0, 1, 2]
    run.finish(first[0].key)
    assert run.launch() == []
    run.finish(first[1].key)
    assert ids(run.launch()) == [3]


def test_requests_carry_the_sampling_options():
    run = Driver(always("mixed"), group_size=5, max_new_tokens=9, temperature=0.5, top_p=0.8, top_k=7, stop=("!",))
    r = run.launch()[0].request
    assert (r.num_completions, r.max_new_tokens, r.temperature, r.top_p, r.top_k, r.stop) == (5, 9, 0.5, 0.8, 7, ("!",))


def test_seeds_differ_by_run_pass_prompt_attempt_and_part():
    options = {"rows": 20, "epochs": 2, "max_staleness": 0, "probe_size": 2, "max_attempts": 3, "deterministic": True}
    seeds = [x.request.seed for seed in (0, 1) for x in Driver(by_chance(0.4), seed=seed, **options).run().launched]
    assert len(set(seeds)) == len(seeds) > 160


def test_launches_follow_the_keep_rate():
    run = Driver(lambda request: "all_wrong" if request.prompt.id % 4 else "mixed", prompts_per_step=32)
    while run.version < 4:
        run.launch()
        run.finish_all()
        if run.take():
            run.sync()
    assert run.policy._keep_rate.value == pytest.approx(0.25, abs=0.01)
    room = min(48, 64 - len(run.policy.waiting))
    assert 2.5 * room < len(run.launch()) < 4 * room


def test_generating_overlaps_training_only_with_staleness():
    for staleness, expected in [(0, []), (1, [2, 3]), (2, [2, 3, 4, 5])]:
        run = Driver(always("mixed"), mode="off", prompts_per_step=2, max_staleness=staleness)
        first = run.launch()
        run.finish(first[0].key)
        run.finish(first[1].key)
        assert run.take()
        run.launch()
        assert ids(run.running.values()) == expected


def test_a_long_group_blocks_only_the_step_at_which_it_is_due():
    run = Driver(always("mixed"), prompts_per_step=2, max_staleness=2)
    slow = run.launch()[0].key
    for _ in range(3):
        for _ in range(3):
            run.launch()
            for key in set(run.running) - {slow}:
                run.finish(key)
        if run.take():
            run.sync()
    assert run.trained_ids() == [[1, 2], [3, 4]]
    assert len(run.policy.waiting) >= 2
    run.finish(slow)
    run.take()
    assert run.trained_ids()[-1] == [0, 5]


def test_after_a_step_that_was_held_up_launches_wait_for_the_new_weights():
    for held_up in (False, True):
        run = Driver(mixed_rows(0, 1, 2), mode="oversample", prompts_per_step=1)
        slow, fast = run.launch()
        run.finish(fast.key)
        run.take()
        run.sync()
        run.finish(run.launch()[0].key)
        if held_up:
            assert run.take() is None
        run.finish(slow.key)
        assert run.take() == [slow.key]
        run.lose(run.policy.waiting[0])
        run.judge = always("all_wrong")
        run.finish(run.launch()[0].key)
        assert bool(run.launch()) != held_up
        run.sync()
        assert run.launch()


def test_mode_off_trains_on_zero_variance_groups_but_not_on_failed_ones():
    verdicts = ["all_wrong", "failed", "all_right", "mixed"]
    run = Driver(lambda request: verdicts[request.prompt.id], rows=4, mode="off").run()
    assert run.trained_ids() == [[0, 2, 3]]
    assert run.fates(1) == ["failed"]


def test_resample_waits_for_whole_rounds_and_puts_the_surplus_back():
    run = Driver(mixed_rows(0, 3, 4, 5), mode="resample", prompts_per_step=3)
    for expected in ([0, 1, 2], [3, 4, 5]):
        launches = run.launch()
        assert ids(launches) == expected
        for launch in reversed(launches):
            assert run.take() is None
            assert run.launch() == []
            run.finish(launch.key)
    run.take()
    assert run.trained_ids() == [[0, 3, 4]]
    assert run.launch() == []
    run.sync()
    run.drain()
    assert run.fates(5) == ["expired"]
    assert ids(run.launch()) == [5, 6, 7]


def test_resample_trains_on_what_it_has_at_the_limit_of_rounds_and_says_so_once(caplog):
    judge = mixed_rows(0, 7, 8, 30)
    with caplog.at_level(logging.WARNING, "rayrl"):
        run = Driver(judge, mode="resample", prompts_per_step=3, prompts_per_round=4, max_rounds=2, max_steps=3).run()
    assert run.trained_ids() == [[0, 7], [8], [30]]
    assert ["gave only 2 of 3 groups" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("mode", ["oversample", "resample"])
def test_a_half_full_batch_is_trained_when_the_data_ends(mode):
    assert Driver(mixed_rows(1, 5), rows=8, prompts_per_step=4, mode=mode).run().trained_ids() == [[1, 5]]


@pytest.mark.parametrize(
    ("verdict", "counts", "option"),
    [
        ("all_wrong", "800 were all wrong, 0 all right, 0 failed", "sampling.max_new_tokens"),
        ("all_right", "0 were all wrong, 800 all right, 0 failed", "sampling.temperature"),
        ("failed", "0 were all wrong, 0 all right, 800 failed", "reward.timeout"),
    ],
)
def test_a_constant_reward_stops_with_a_diagnosis(verdict, counts, option):
    with pytest.raises(RunError, match=f"{counts} and 0 kept.*{option}.*sampling.min_keep_rate"):
        Driver(always(verdict), epochs=1000).run()


@pytest.mark.parametrize("options", [{}, {"mode": "resample"}, {"max_staleness": 0, "deterministic": True}])
def test_progress_survives_the_stop(options):
    run = Driver(mixed_rows(0, 1), rows=200, prompts_per_step=4, min_keep_rate=0.2, max_rounds=99, **options)
    with pytest.raises(RunError, match="Almost no group"):
        run.run()
    run.resume()
    run.judge = always("mixed")
    run.run()
    assert run.fates(0) == run.fates(1) == ["trained"]
    assert sorted(outcome.prompt.id for outcome in run.outcomes if outcome.final) == list(range(200))


def test_data_that_ends_with_nothing_to_train_on_is_an_error():
    with pytest.raises(RunError, match=r"before the first step.*10 all right"):
        Driver(always("all_right"), rows=10).run()


def test_a_low_keep_rate_above_the_limit_goes_on():
    assert len(Driver(by_chance(0.06), epochs=99, prompts_per_step=1, max_steps=60).run().batches) == 60


def test_the_group_grows_by_one_every_few_steps():
    options = {"group_size": 2, "max_group_size": 4, "group_size_every": 2}
    run = Driver(always("mixed"), prompts_per_step=1, max_staleness=0, max_steps=8, **options).run()
    assert [len(summary.lengths) for ((_, summary),) in run.batches] == [2, 2, 3, 3, 4, 4, 4, 4]


def test_a_zero_variance_prompt_is_retried_up_to_max_attempts():
    run = Driver(mixed_rows(1), rows=2, max_attempts=3).run()
    assert run.fates(0) == ["retried", "retried", "flat"]
    assert run.fates(1) == ["trained"]


def test_only_a_mixed_probe_is_finished_and_on_the_same_engine():
    run = Driver(mixed_rows(1), rows=2, group_size=16, probe_size=4).run()
    assert [(x.key, x.engine, x.request.num_completions, x.continues) for x in run.launched] == [
        (0, 0, 4, False),
        (1, 1, 4, False),
        (1, 1, 12, True),
    ]
    assert (run.fates(0), run.fates(1)) == (["flat"], ["trained"])


def test_a_probe_continues_elsewhere_if_its_engine_has_gone():
    run = Driver(always("mixed"), rows=1, probe_size=2)
    run.finish(run.launch()[0].key)
    run.policy.available.remove(0)
    assert [(launch.engine, launch.continues) for launch in run.launch()] == [(1, True)]


def test_a_probe_that_is_lost_before_it_continues_starts_again():
    run = Driver(always("mixed"), rows=1, probe_size=2)
    (probe,) = run.launch()
    run.finish(probe.key)
    run.lose(probe.key)
    assert [(launch.request, launch.continues) for launch in run.launch()] == [(probe.request, False)]


def test_prompts_that_keep_zero_variance_are_skipped_and_sometimes_return():
    def judge(request):
        prompt = request.prompt
        return "mixed" if prompt.id < 20 or (prompt.id < 30 and prompt.epoch % 2) else "all_right"

    run = Driver(judge, rows=100, epochs=10, skip_after=2, skip_return_chance=0.2, prompts_per_step=2, max_staleness=0)
    skipped = [outcome.prompt for outcome in run.run().outcomes if outcome.fate == "skipped"]
    assert min(prompt.id for prompt in skipped) == 30
    assert min(prompt.epoch for prompt in skipped) == 2
    assert len(skipped) / (70 * 8) == pytest.approx(0.8, abs=0.05)
    assert not {(p.id, p.epoch) for p in skipped} & {
        (x.request.prompt.id, x.request.prompt.epoch) for x in run.launched
    }


def test_groups_go_to_the_least_loaded_engine_up_to_the_limit():
    run = Driver(always("mixed"), num_engines=3, max_groups_per_engine=2)
    launches = run.launch()
    assert [launch.engine for launch in launches] == [0, 1, 2, 0, 1, 2]
    run.finish(launches[1].key)
    assert [launch.engine for launch in run.launch()] == [1]


def test_a_dead_engines_groups_go_to_the_others_with_their_seeds():
    run = Driver(always("mixed"), prompts_per_step=4, max_staleness=0)
    dead = [launch for launch in run.launch() if launch.engine == 0]
    run.policy.available.clear()
    for launch in dead:
        run.lose(launch.key)
    assert run.launch() == []
    assert run.take() is None
    run.policy.available.add(1)
    again = run.launch()
    assert {(x.engine, x.request.seed) for x in again} == {(1, x.request.seed) for x in dead}
    assert not {x.key for x in again} & {x.key for x in dead}
    assert run.run().trained_ids()[0] == [0, 1, 2, 3]
    assert run.fates(0) == ["aborted", "trained"]


@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"mode": "resample"}, {"probe_size": 2}])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_group_that_takes_its_actor_down_each_time_fails_after_three_launches(options, resumes, caplog):
    run = Driver(always("mixed"), rows=5, prompts_per_step=2, max_staleness=0, **options)
    for _ in range(3):
        [first] = [launch for launch in run.launch() if launch.request.prompt.id == 0]
        run.lose(first.key)
        if resumes:
            run.resume()
    assert run.run().fates(0) == ["aborted", "aborted", "failed"] and "row 0 of train" in caplog.text
    assert run.trained_ids() == [[1, 2], [3, 4]]


def test_a_spare_group_does_not_take_the_place_of_a_lost_one():
    run = Driver(always("mixed"), mode="resample", prompts_per_step=2, prompts_per_round=3, max_steps=1)
    run.launch()
    run.finish_all()
    run.lose(run.policy.waiting[0])
    assert run.take() is None
    assert run.run().trained_ids()[0] == [0, 1]


@pytest.mark.parametrize("num_finished", [2, 3, 4])
def test_a_resume_uses_each_prompt_that_was_not_trained_once(num_finished):
    run = Driver(always("mixed"), rows=8, prompts_per_step=2, mode="off")
    launches = run.launch()
    assert ids(launches) == [0, 1, 2, 3]
    for launch in launches[:num_finished]:
        run.finish(launch.key)
    run.take()
    run.sync()
    run.resume(num_engines=1)
    run.launched.clear()
    run.run()
    assert run.trained_ids()[0] == [0, 1]
    assert Counter(row for batch in run.trained_ids() for row in batch) == Counter(range(8))
    assert sorted(ids(run.launched)) == list(range(num_finished, 8))


def test_a_resume_with_less_staleness_regenerates_the_groups_that_are_now_too_old():
    run = Driver(always("mixed"), rows=4, prompts_per_step=2, mode="off", max_steps=2)
    run.launch()
    run.finish_all()
    run.take()
    run.sync()
    run.resume({"max_staleness": 0}, max_steps=5)
    run.run()
    assert run.fates(2) == ["expired", "trained"]
    assert {outcome.staleness for outcome in run.outcomes if outcome.fate == "trained"} == {0}


def test_closing_in_mid_step_leaves_the_batch_unused():
    run = Driver(always("mixed"), prompts_per_step=2, mode="off")
    for launch in run.launch()[:3]:
        run.finish(launch.key)
    run.take()
    run.policy.close()
    run.drain()
    assert [(outcome.prompt.id, outcome.fate) for outcome in run.outcomes] == [(row, "unused") for row in range(4)]
    assert run.launch() == run.take() == []


def test_nothing_is_launched_for_steps_beyond_the_last():
    assert len(Driver(always("mixed"), prompts_per_step=3, max_staleness=4, max_steps=2).run().launched) == 6


def test_the_policy_does_not_grow_with_the_steps():
    def size(max_steps):
        policy = Driver(by_chance(0.5), epochs=99, prompts_per_step=4, max_steps=max_steps).run().policy
        return len(pickle.dumps({name: value for name, value in vars(policy).items() if name != "_prompts"}))

    assert size(200) < 1.05 * size(20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probe_size": 1}, "at least 2"),
        ({"probe_size": 8}, "below sampling.group_size"),
        ({"max_group_size": 4}, "below sampling.group_size"),
        ({"mode": "off", "probe_size": 2}, "sampling.probe_size avoids zero-variance groups"),
        ({"mode": "off", "max_attempts": 2}, "sampling.max_attempts avoids zero-variance groups"),
        ({"mode": "off", "skip_after": 2}, "sampling.skip_after avoids zero-variance groups"),
    ],
)
def test_options_that_cannot_work_together_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        SamplingConfig(**options)
