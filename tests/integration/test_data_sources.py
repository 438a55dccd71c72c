"""Data through `datasets`, real tokenizers and public files."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from rayrl.cli.arguments import parse_arguments
from rayrl.config import load_config
from rayrl.config.data import DataConfig
from rayrl.data import open_data, read_rows
from rayrl.errors import UserError
from tests.tiny import tiny_tokenizer

ROWS = [{"question": f"q{i}", "answer": f"00{i}"} for i in range(5)]
ANSWERS = [row["answer"] for row in ROWS]


def load(kind="prompt", dataset=None, **options):
    return open_data(DataConfig(**options), kind, tiny_tokenizer(), seed=0, num_epochs=1, dataset=dataset)


@pytest.mark.parametrize("is_stream", [False, True])
def test_dataset_objects_resume(is_stream):
    dataset = datasets.Dataset.from_list(ROWS)
    first, second = (load(dataset=dataset.to_iterable_dataset() if is_stream else dataset).train for _ in range(2))
    prompts = [next(first), next(first)]
    second.load_state_dict(first.state_dict())
    assert sorted(prompt.answer for prompt in [*prompts, *second]) == ANSWERS
    assert first.num_rows == (None if is_stream else 5)


def test_a_folder_saved_by_datasets(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS[:3]), "test": datasets.Dataset.from_list(ROWS[3:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    data = load(path=tmp_path, eval_path=f"mine={tmp_path}", shuffle=False)
    assert [prompt.answer for prompt in [*data.train, *data.eval_sets["mine"]]] == ANSWERS
    with pytest.raises(UserError, match="no split 'dev', only train, test"):
        load(path=f"{tmp_path}:dev")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real loader reads a repository laid out as on the hub; only its address is replaced."""
    repository = tmp_path / "repository"
    repository.mkdir()
    (repository / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n  - split: extra\n    path: a.parquet\n"
        "- config_name: other\n  data_files: b.parquet\n---\n"
    )
    datasets.Dataset.from_list(ROWS).to_parquet(repository / "a.parquet")
    datasets.Dataset.from_list(ROWS[:1]).to_parquet(repository / "b.parquet")
    load_dataset = datasets.load_dataset

    def from_folder(name, *args, **options):
        assert name == "someone/sums"
        return load_dataset(str(repository), *args, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("streaming", [False, True])
def test_hub_ids_give_their_config_and_split_to_datasets(hub, streaming):
    prompts = load(path="someone/sums:main:extra", streaming=streaming, shuffle=False).train
    assert [(prompt.source, prompt.answer) for prompt in prompts] == [("sums", answer) for answer in ANSWERS]
    with pytest.raises(UserError, match="ID:CONFIG:SPLIT"):
        load(path="someone/sums:extra", streaming=streaming)


@pytest.mark.parametrize(
    ("split", "rows"),
    [("extra[:2]", [0, 1]), ("extra[-2:]", [3, 4]), ("extra[20%:60%]", [1, 2]), ("extra[:1]+extra[4:]", [0, 4])],
)
def test_a_hub_split_takes_a_slice(hub, split, rows):
    config = load_config(None, parse_arguments(["--data.path", f"someone/sums:main:{split}"]).overrides)
    prompts = load(path=config.data.path, shuffle=False).train
    assert [(prompt.source, prompt.answer) for prompt in prompts] == [("sums", ANSWERS[row]) for row in rows]


def test_streams_and_saved_sets_take_slices(hub, tmp_path):
    datasets.DatasetDict({"train": datasets.Dataset.from_list(ROWS)}).save_to_disk(tmp_path / "saved")
    for options in (
        {"path": "someone/sums:main:extra[:2]", "streaming": True},
        {"path": f"{tmp_path}/saved:train[:2]"},
    ):
        assert [prompt.answer for prompt in load(shuffle=False, **options).train] == ANSWERS[:2]
    with pytest.raises(UserError, match="a stream's length is unknown"):
        load(path="someone/sums:main:extra[-2:]", streaming=True)


def test_a_float32_ground_truth_in_a_dataset_is_the_number_that_was_written():
    features = datasets.Features({"prompt": datasets.Value("string"), "answer": datasets.Value("float32")})
    rows = datasets.Dataset.from_list([{"prompt": "Q", "answer": 0.1}], features)
    for dataset in (rows, rows.to_iterable_dataset()):
        assert next(load(dataset=dataset).train).answer == 0.1


def test_verl_parquet(tmp_path):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "Q"}],
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"index": 0},
    }
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "train.parquet")
    (prompt,) = load(path=tmp_path / "train.parquet").train
    assert (prompt.content, prompt.answer, prompt.source, prompt.columns) == (row["prompt"], "72", "openai/gsm8k", row)


def test_reading_a_plain_file_imports_no_heavy_library(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(ROWS[0]))
    script = (
        "import sys; from rayrl.data import read_rows; from rayrl.config.data import DataConfig\n"
        "assert len(list(read_rows(DataConfig(path=sys.argv[1])))) == 1\n"
        "assert not {'datasets', 'pyarrow', 'ray', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.jsonl"], check=True)


@pytest.mark.slow
def test_a_streams_memory_does_not_grow(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "stream_memory.py"
    subprocess.run([sys.executable, script, "--rows", "3000", "--formats", "jsonl", "--output", tmp_path], check=True)


def test_gsm8k_answers(public_data):
    answers = [row["answer"] for row in read_rows(DataConfig(path=public_data / "gsm8k_test.jsonl"))]
    same = [row["answer"] for row in read_rows(DataConfig(path=public_data / "gsm8k_model_outputs.jsonl"))]
    assert answers[:3] == ["18", "3", "70000"] and len(answers) == 660
    assert answers == same == [str(int(answer)) for answer in answers]


def test_math500(public_data):
    prompts = list(load(path=public_data / "math500_first_half.json", shuffle=False, max_prompt_tokens=9999).train)
    assert len(prompts) == 250 and prompts[0].answer == r"\left( 3, \frac{\pi}{2} \right)"


@pytest.mark.parametrize(("kind", "num_rows"), [("sft", 900), ("preference", 894)])
def test_alpaca(public_data, kind, num_rows):
    loader = load(kind, path=public_data / "alpaca_preference.json").train
    assert len(list(loader)) == loader.num_rows == num_rows == 900 - loader.num_skipped
