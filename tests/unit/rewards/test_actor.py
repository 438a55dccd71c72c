import asyncio

import pytest

from rayrl.errors import RunError
from tests.unit.rewards.scoring import group, running, summaries


def test_parts_are_joined_and_evaluation_has_no_penalties():
    async def main():
        async with running(overlong_buffer=4, missing_eos_penalty=0.5) as actor:
            parts = group("4", "5", version=3), group("#### 4", lengths=[20], version=2)
            return await actor.score(*parts), await actor.score(parts[1], evaluation=True)

    (summary, scored), (evaluated, _) = asyncio.run(main())
    assert [completion.text for completion in scored.completions] == ["4", "5", "#### 4"]
    assert (scored.scores, scored.rewards, scored.details["math_answer"]) == ((1, 0, 1), (1, 0, -0.5), (1, 0, 1))
    assert (summary.verdict, summary.lengths, summary.oldest_version) == ("mixed", (2, 2, 20), 2)
    assert (evaluated.verdict, evaluated.rewards) == ("all_right", (1,))


def test_token_ids_reach_a_function_as_lists():
    def one(token_ids):
        return token_ids == [0, 1, 2]

    def many(completion_ids):
        return [ids == [0, 1, 2] for ids in completion_ids]

    assert summaries([group("a", "b", lengths=[3, 2])], [one, many])[0].scores == (2, 0)


def test_built_in_rules():
    options = {"format_pattern": r"^<t>.*</t>", "length_target": 5, "shaping": ("regex_format", "length")}
    groups = [group(" 4\n", "<t>\n</t> #### 4", lengths=[5, 15]), group("4", "5", answer=None)]
    functions = ["exact_match", "math_answer", "regex_format", "length"]
    answered, unanswered = summaries(groups, functions, weights=(1, 2, 0.25, 1), **options)
    assert (answered.scores, answered.rewards) == ((3, 2), (3, 1.75))
    assert (unanswered.verdict, unanswered.failures) == ("failed", {})


def test_concurrent_groups_keep_their_own_scores_when_some_are_cancelled():
    async def main():
        async with running([lambda completion, k: {"reward": int(completion) + k, "k": k}], num_workers=2) as actor:
            tasks = [asyncio.create_task(actor.score(group("0", "1", columns={"k": k}))) for k in range(50)]
            for _ in range(3):
                await asyncio.sleep(0)
            tasks[0].cancel()
            return await asyncio.gather(*tasks[1:])

    for k, (summary, _) in enumerate(asyncio.run(main()), start=1):
        assert (summary.scores, summary.details["custom/k"]) == ((k, k + 1), k)


def test_a_judge_scores_training_and_the_functions_evaluate():
    def second_wins(prompts, pairs):
        return [1] * len(pairs)

    won, tied = summaries([group("4", "5"), group("5", "5")], pairwise=second_wins)
    assert (won.verdict, won.scores, tied.scores) == ("mixed", (0, 1), (0.5, 0.5)) and tied.verdict != "mixed"
    assert summaries([group("4", "5")], pairwise=second_wins, evaluation=True)[0].scores == (1, 0)


def test_an_exception_in_a_batch_costs_one_score_and_a_wrong_length_costs_all(caplog):
    def parse(completions):
        return [1] if "short" in completions else [int(text) for text in completions]

    raised, short = summaries([group("1", "x", "0"), group("short", "short")], [parse])
    assert (raised.scores, raised.failures) == ((1, 0, 0), {"error": 1})
    assert (short.scores, short.failures) == ((None, None), {"invalid": 2})
    assert "parse failed on row 7 of train (error)" in caplog.text


def test_only_a_function_that_keeps_failing_stops_the_run():
    def fragile(completion):
        return 1 / int(completion)

    async def main():
        async with running([fragile], max_failures=4) as actor:
            for texts in ["0" * 9, "00", "01", "0", "0", "0"]:
                await actor.score(group(*texts))
            with pytest.raises(RunError, match=r"(?s)fragile failed on 4 .* row 12 .*1 / int.*ZeroDivisionError"):
                await actor.score(group("0", id=12))

    asyncio.run(main())
