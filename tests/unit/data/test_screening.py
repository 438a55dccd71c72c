"""Every row is used whole, or counted against the cap; no evaluation set shrinks, and none is trained on."""

import itertools
import json

import pytest

from rayrl.config.data import DataConfig
from rayrl.data import open_data
from rayrl.data import survey as survey_module
from rayrl.data.screening import Room
from rayrl.errors import UserError

EMPTY = {"prompt": "", "answer": 0}


def rows(count, name="q"):
    return [{"prompt": f"{name}{i}", "answer": i} for i in range(count)]


def contents(loader):
    return sorted(prompt.content for prompt in loader)


def through_json(value):
    return json.loads(json.dumps(value))


@pytest.fixture
def load_with(tokenizer):
    def load_with(dataset, kind="prompt", config=None, **arguments):
        return open_data(config or DataConfig(), kind, tokenizer, seed=0, num_epochs=1, dataset=dataset, **arguments)

    return load_with


@pytest.mark.parametrize("as_stream", [False, True])
def test_with_no_limit_a_long_prompt_is_used_and_given_room(load, as_stream):
    table = [*rows(3), {"prompt": "x" * 5000, "answer": 1}]
    data = load((lambda: iter(table)) if as_stream else table, eval_dataset=[{"prompt": "y" * 6000, "answer": 1}])
    assert max(len(prompt.token_ids) for prompt in data.train) > 5000
    longest = len(data.eval_sets["eval"][0].token_ids)
    assert longest > 6000 and (data.max_row_tokens > longest if as_stream else data.max_row_tokens == longest)


@pytest.mark.parametrize("kind", ["sft", "preference"])
def test_with_no_limit_a_long_response_is_whole(load, tokenizer, kind):
    long = "x" * 3000 + "END"
    row = {"prompt": "q", "response": long} if kind == "sft" else {"prompt": "q", "chosen": long, "rejected": "no"}
    data = load([row], kind)
    (group,) = data.train
    assert tokenizer.decode(group.completions[0].token_ids).endswith("END</s>")
    assert data.max_row_tokens == len(group.prompt.token_ids) + len(group.completions[0].token_ids)


def test_a_large_table_is_measured_by_its_longest_rows_too(load, monkeypatch):
    monkeypatch.setattr(survey_module, "MAX_ROWS", 10)
    data = load([*rows(500), {"prompt": "x" * 20_000, "answer": 1}])
    assert data.surveys[0].num_rows == 10 and data.longest_found > 20_000
    assert len(list(data.train)) == data.train.num_rows == 501


def test_a_streams_row_beyond_the_room_made_stops_the_loader_which_resumes_under_a_limit(load):
    table = [*rows(2), {"prompt": "x" * 9000, "answer": 1}]
    loader = load(lambda: iter(table), shuffle=False).train
    next(loader), next(loader)
    state = through_json(loader.state_dict())
    with pytest.raises(UserError, match=r"row 3 has 9,00\d tokens.* Set data\.max_prompt_tokens"):
        next(loader)
    resumed = load(lambda: iter(table), shuffle=False, max_prompt_tokens=9100).train
    resumed.load_state_dict(state)
    assert [prompt.id for prompt in resumed] == [2]


def test_a_limit_on_prompts_does_not_shrink_an_evaluation_set(load):
    data = load(rows(2), eval_dataset=[*rows(1, "e"), {"prompt": "x" * 100, "answer": 1}], max_prompt_tokens=20)
    assert len(data.eval_sets["eval"]) == 2 and data.max_row_tokens > 100


def test_a_row_beyond_the_models_context_is_skipped_in_training_and_refused_in_evaluation(load_with):
    long, room = {"prompt": "x" * 100, "answer": 1}, Room(50, "it does not fit")
    assert contents(load_with([*rows(2), long], room=room).train) == ["q0", "q1"]
    with pytest.raises(UserError, match="eval_dataset, row 3 cannot be evaluated, because it does not fit"):
        load_with(None, eval_dataset=[*rows(2), long], room=room)


def test_a_row_that_no_reward_can_score_is_unusable(load_with):
    def problem(prompt):
        return "it has no answer" if prompt.answer < 2 else None

    with pytest.raises(UserError, match=r"2 of 9 rows.* dataset, row 1, the cause is that it has no answer"):
        load_with(rows(9), reward_problem=problem)
    with pytest.raises(UserError, match="row 1 cannot be evaluated, because it has no answer"):
        load_with(None, eval_dataset=rows(9), eval_reward_problem=problem)


@pytest.mark.parametrize(
    ("num_good", "num_bad", "share", "trains"),
    [
        (4, 1, 0.01, True),
        (4, 2, 0.01, False),
        (297, 3, 0.01, True),
        (296, 4, 0.01, False),
        (4, 1, 0, False),
        (2, 8, 1, True),
    ],
)
@pytest.mark.parametrize("as_stream", [False, True])
def test_the_cap_on_unusable_rows(load, num_good, num_bad, share, trains, as_stream):
    table = rows(num_good) + [EMPTY] * num_bad

    def count():
        return len(
            list(load((lambda: iter(table)) if as_stream else table, max_skipped_share=share, shuffle=False).train)
        )

    if trains:
        assert count() == num_good
    else:
        with pytest.raises(UserError, match=r"prompt is empty.* data\.max_skipped_share"):
            count()


def test_the_cap_is_for_each_source(load):
    with pytest.raises(UserError, match=r"2 of 4 rows read from dataset\['small'\]"):
        load({"large": rows(1000), "small": [*rows(2, "s"), EMPTY, EMPTY]})


def test_an_endless_stream_that_goes_bad_stops_and_its_count_survives_a_resume(load):
    def generate():
        return itertools.chain.from_iterable([row, EMPTY] for row in rows(10_000))

    loader = load(generate, shuffle=False).train
    assert len(list(itertools.islice(loader, 8))) == 8
    resumed = load(generate, shuffle=False).train
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert len(list(itertools.islice(resumed, 3))) == 3
    with pytest.raises(UserError, match=r"11 of 22 rows.* The last is dataset, row 22"):
        next(resumed)


def test_an_unusable_row_among_those_held_out_is_only_skipped(load):
    sizes = {len(load([*rows(20), EMPTY], holdout=share).eval_sets["holdout"]) for share in (0.1, 0.95)}
    assert sizes == {2, 19}


@pytest.mark.parametrize("as_stream", [False, True])
def test_evaluation_prompts_are_left_out_of_training(load, as_stream):
    dataset = (lambda: iter(rows(5))) if as_stream else rows(5)
    evaluated = [{"prompt": " Q1", "answer": 7}, {"prompt": [{"role": "user", "content": "q2"}]}, *rows(4)[3:]]
    assert contents(load(dataset, eval_dataset=evaluated).train) == ["q0", "q4"]
    assert len(contents(load(dataset, eval_dataset=evaluated, train_on_eval=True).train)) == 5


def test_an_evaluation_set_that_is_the_training_data_leaves_out_nothing_but_others_do(load, caplog):
    data = load(rows(3), eval_dataset={"fit": rows(4), "held": [*rows(1), *rows(1, "e")]})
    assert contents(data.train) == ["q1", "q2"] and "fit is the training data" in caplog.text


def test_the_same_question_under_another_system_message_is_left_out(load):
    assert contents(load(rows(2), eval_dataset=[{"system": "Be brief.", **rows(1)[0]}]).train) == ["q1"]


def conversation(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


@pytest.mark.parametrize(
    ("make", "kind", "options"),
    [
        (
            lambda text: {"prompt": "Good?", "review": text, "answer": "yes"},
            "prompt",
            {"prompt_template": "{review} {prompt}"},
        ),
        (lambda text: {"prompt": "Good?", "system": text, "answer": "yes"}, "prompt", {}),
        (lambda text: conversation("Hi", "Hello", text, "Yes"), "sft", {}),
        (lambda text: {"text": text}, "sft", {}),
    ],
    ids=["a column in the template", "the system message", "a later turn", "running text"],
)
def test_rows_that_only_begin_alike_are_different_questions(load, make, kind, options):
    loader = load([make(text) for text in "abc"], kind, eval_dataset=[make("c"), make("d")], **options).train
    assert sorted(getattr(row, "prompt", row).id for row in loader) == [0, 1]


def test_a_holdout_keeps_its_prompts_out_of_every_source(load):
    data = load({"lower": rows(40, "q"), "upper": rows(40, "Q")}, holdout=0.25)
    held_out = {prompt.content.lower() for prompts in data.eval_sets.values() for prompt in prompts}
    trained = {prompt.content.lower() for prompt in data.train}
    assert not held_out & trained and len(held_out | trained) == 40


@pytest.mark.parametrize("shared", [{}, {"prompt": "Play."}])
def test_a_holdout_splits_tasks_by_the_whole_row(load_with, shared):
    tasks = [{"level": level, **shared} for level in range(20)]
    data = load_with(tasks, "task", DataConfig(holdout=0.25), use="episodes")
    held_out = [prompt.columns["level"] for prompt in data.eval_sets["holdout"]]
    assert len(held_out) == 5 and sorted(held_out + [prompt.columns["level"] for prompt in data.train]) == [*range(20)]
