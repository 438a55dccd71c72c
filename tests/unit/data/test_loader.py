import itertools
import json
from collections import Counter

import pytest

from rayrl.data import json_codec, source_state
from rayrl.data import survey as survey_module
from rayrl.errors import UserError
from rayrl.seeds import derive_fraction


def rows(count, name="q"):
    return [{"prompt": f"{name}{i}", "answer": i} for i in range(count)]


def stream(count, name="q"):
    return lambda: iter(rows(count, name))


def endless():
    row = {}
    for i in itertools.count():
        row.update(prompt=f"q{i}", answer=i)  # the same dict each time
        yield row


def write(path, count):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows(count)))
    return path


def take(loader, count=None):
    return list(itertools.islice(loader, count))


def through_json(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize("make", [rows, stream])
def test_each_pass_has_every_row_once_with_its_own_answer(load, make):
    loader = load(make(6), num_epochs=2, shuffle_buffer=4).train
    prompts = take(loader)
    assert [prompt.epoch for prompt in prompts] == [0] * 6 + [1] * 6
    assert all((prompt.content, prompt.answer) == (f"q{prompt.id}", prompt.id) for prompt in prompts)
    first, second = [prompt.id for prompt in prompts[:6]], [prompt.id for prompt in prompts[6:]]
    assert sorted(first) == sorted(second) == list(range(6)) and first != second
    assert loader.num_rows == (6 if make is rows else None) and take(loader) == []


@pytest.mark.parametrize("make", [rows, stream])
def test_the_seed_decides_the_order(load, make):
    def order(**options):
        return [prompt.id for prompt in load(make(20), **options).train]

    assert order(seed=1) == order(seed=1) != order(seed=2)
    assert order(shuffle=False) == list(range(20))


def test_an_endless_stream_is_read_only_one_buffer_ahead(load):
    prompts = take(load(endless, num_epochs=None, shuffle_buffer=5).train, 50)
    assert all(prompt.id < i + 5 and prompt.columns["answer"] == prompt.id for i, prompt in enumerate(prompts))


def test_an_endless_stream_of_unusable_rows_is_an_error(load, monkeypatch):
    for module in (survey_module, source_state):
        monkeypatch.setattr(module, "MAX_FRUITLESS_ROWS", 20)
    with pytest.raises(UserError, match="no usable row: skipped 20 rows"):
        load(endless, max_prompt_tokens=1)
    with pytest.raises(UserError, match="too few different prompts"):
        load(lambda: itertools.repeat({"prompt": "q"}), holdout=0.5, max_eval_prompts=1)


@pytest.mark.parametrize("second", [rows, stream])
def test_mixed_sources_give_every_row_once_under_its_own_id(load, second):
    prompts = take(load({"a": rows(10, "a"), "b": second(5, "b")}, num_epochs=2).train)
    assert [prompt.epoch for prompt in prompts] == [0] * 15 + [1] * 15
    assert len({p.id for p in prompts}) == len({(p.id, p.content) for p in prompts}) == 15
    assert all(prompt.source == prompt.content[0] for prompt in prompts)
    assert len(list(itertools.groupby(prompt.source for prompt in prompts[:15]))) > 2


def test_weights_set_the_shares_and_small_sources_repeat(load):
    loader = load({"a": rows(100, "a"), "b": rows(10, "b")}, weights=[1, 3]).train
    prompts = take(loader)
    counts = Counter(prompt.source for prompt in prompts)
    assert counts["a"] == 100 and 230 < counts["b"] < 370 and loader.num_rows == 400
    assert len({(prompt.id, prompt.epoch) for prompt in prompts}) == len(prompts)


@pytest.mark.parametrize("make", [rows, stream])
def test_held_out_rows_are_never_trained_on(load, make):
    data, other = (load(make(50), holdout=0.2, seed=seed, max_eval_prompts=50) for seed in (0, 1))
    held_out = [prompt.id for prompt in data.eval_sets["holdout"]]
    assert sorted(held_out + [prompt.id for prompt in data.train]) == list(range(50))
    assert data.eval_sets == other.eval_sets
    assert len(held_out) == 10 if make is rows else 4 < len(held_out) < 16


def test_a_repeated_prompt_is_on_one_side_of_the_holdout(load):
    data = load(rows(10) * 3, holdout=0.3)
    assert not {prompt.content for prompt in data.train} & {prompt.content for prompt in data.eval_sets["holdout"]}


def test_evaluation_sets(load, tmp_path):
    path = write(tmp_path / "val.jsonl", 4)
    data = load(eval_path=[path, f"hard={path}"], max_eval_prompts=3)
    assert data.train is None
    assert {name: [p.id for p in s] for name, s in data.eval_sets.items()} == {"val": [0, 1, 2], "hard": [0, 1, 2]}
    sets = load(eval_path=path, eval_dataset={"a": endless, "b": rows(2)}, max_eval_prompts=3).eval_sets
    assert {name: len(prompts) for name, prompts in sets.items()} == {"a": 3, "b": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_dataset": endless}, "set eval.max_prompts"),
        ({"eval_path": ["builtin:arithmetic:test"] * 2}, "Two evaluation sets"),
        ({"dataset": endless()}, "without calling it"),
        ({"dataset": {"train": rows(1), "test": rows(1)}}, r"dataset\['train'\]"),
        ({"dataset": rows(1), "weights": [1, 2]}, "2 values for 1"),
        ({"dataset": rows(1), "holdout": 0.5}, "too small to split"),
        ({"dataset": rows(1), "max_row_chars": 1}, "row 1: the row is longer"),
        ({"dataset": []}, "has no rows"),
        ({"path": "builtin:algebra"}, "is unknown"),
        ({"path": "data/missing.jsonl"}, "No file matches"),
    ],
)
def test_mistakes(load, options, message):
    with pytest.raises(UserError, match=message):
        load(**options)


SKIPPED = [{"prompt": "", "answer": 0}]


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": rows(4) + SKIPPED},
        {"dataset": stream(7), "shuffle_buffer": 3},
        {"dataset": {"a": rows(3) + SKIPPED, "b": stream(3)}},
        {"dataset": {"a": rows(4), "b": rows(2)}, "weights": [2, 1], "holdout": 0.25},
    ],
    ids=["list", "stream", "mixed", "weighted"],
)
def test_a_resume_at_any_row_gives_what_an_unbroken_loader_does(load, options):
    unbroken, states, prompts = load(num_epochs=2, **options).train, [], []
    while len(states) == len(prompts):
        states.append(through_json(unbroken.state_dict()))
        prompts += take(unbroken, 1)
    for i, state in enumerate(states):
        resumed = load(num_epochs=2, **options).train
        resumed.load_state_dict(state)
        assert take(resumed) == prompts[i:]
        assert resumed.state_dict() == unbroken.state_dict()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("old", "new"), [('"answer": 0', '"answer": 9'), ("q1", "q11")])
def test_a_changed_file_is_refused_and_a_moved_one_is_not(load, tmp_path, streaming, old, new):
    options = {"streaming": streaming, "shuffle": False}
    loader = load(path=write(tmp_path / "a.jsonl", 6), **options).train
    take(loader, 2)
    path = write(tmp_path / "b.jsonl", 6)
    load(path=path, **options).train.load_state_dict(loader.state_dict())
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=r"b\.jsonl does not give the rows"):
        load(path=path, **options).train.load_state_dict(loader.state_dict())


def test_a_generator_that_gives_other_rows_resumes_only_if_it_is_meant_to(load):
    take(loader := load(stream(9), shuffle=False).train, 2)
    with pytest.raises(UserError, match=r"Seed it, or set data\.repeatable"):
        load(stream(9, "other"), shuffle=False).train.load_state_dict(loader.state_dict())
    resumed = load(stream(9, "other"), shuffle=False, repeatable=False).train
    resumed.load_state_dict(loader.state_dict())
    assert next(resumed).id == 2


@pytest.mark.parametrize("as_stream", [False, True])
def test_objects_that_json_cannot_hold_come_back_from_their_rows(load, as_stream):
    a, b = ([{"prompt": "q", "answer": object(), "more": [object()]} for _ in range(3)] for _ in "ab")
    loader = load({"a": a, "b": (lambda: iter(b)) if as_stream else b}).train
    state = {"queue": [(prompt, 0) for prompt in loader]}
    saved = json_codec.decode(through_json(json_codec.encode(state)))
    assert saved != state and loader.restore(saved) == state


def test_objects_come_back_in_the_one_pass_that_finds_the_position(load):
    passes = []

    def generate():
        passes.append(None)
        return ({"prompt": f"q{i}", "tool": object()} for i in range(50))

    loader, resumed = (load(generate, shuffle_buffer=4).train for _ in range(2))
    saved = json_codec.decode(json_codec.encode(take(loader, 32)))
    passes.clear()
    resumed.load_state_dict(loader.state_dict(), saved)
    assert [type(prompt.columns["tool"]) for prompt in resumed.restore(saved)] == [object] * 32 and len(passes) == 1


@pytest.mark.parametrize(("streaming", "drawn"), [(False, 0), (True, 2), (True, 7)])
def test_an_edit_in_any_column_of_a_drawn_row_is_refused(load, tmp_path, streaming, drawn):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"prompt": "q", "tests": [f"t{i}"]}) + "\n" for i in range(6)))
    options = {"path": path, "streaming": streaming, "shuffle": False, "num_epochs": 2}
    take(loader := load(**options).train, drawn)
    path.write_text(path.read_text().replace("t1", "x1"))
    with pytest.raises(UserError, match="does not give the rows"):
        load(**options).train.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("buffer", [1, 4, 100])
def test_a_stream_may_grow_between_resumes_and_no_row_is_lost(load, tmp_path, caplog, buffer):
    state, seen = None, []
    for size, count in ((8, 6), (12, 4), (16, None)):
        loader = load(path=write(tmp_path / "a.jsonl", size), streaming=True, shuffle_buffer=buffer).train
        if state:
            loader.load_state_dict(state)
        seen += take(loader, count)
        state = through_json(loader.state_dict())
    assert sorted(prompt.answer for prompt in seen) == list(range(16))
    assert caplog.text.count("has changed in size") == 2


def weighted(text):
    return [{"role": "user", "content": text, "weight": 0}]


@pytest.mark.parametrize(
    ("make", "question"),
    [
        (lambda text: {"question": text, "context": "It is so.", "choices": ["x", "y"], "answer": "A"}, str),
        (lambda text: {"instruction": text, "input": "x", "history": [["Q", "A"]]}, lambda text: f"{text}\n\nx"),
        (lambda text: {"messages": weighted(text)}, lambda text: str(weighted(text))),
    ],
)
def test_the_holdout_follows_the_question_as_stored_so_that_stored_runs_keep_their_split(load, make, question):
    texts = [f"q{i}" for i in range(20)]
    lowest = sorted(range(20), key=lambda i: derive_fraction("holdout", question(texts[i])))[:5]
    assert [prompt.id for prompt in load(list(map(make, texts)), holdout=0.25).eval_sets["holdout"]] == sorted(lowest)


def test_rows_that_share_a_question_are_split_by_their_context_and_a_resume_keeps_that_split(load):
    table = [{"question": "Why?", "context": f"It is {i}.", "id": i} for i in range(20)]
    data = load(table, holdout=0.25)
    assert len(data.eval_sets["holdout"]) == 5
    other = load(table, holdout=0.25, ignore_columns="context", train_on_eval=True).train
    with pytest.raises(UserError, match="does not give the rows"):
        other.load_state_dict(through_json(data.train.state_dict()))
