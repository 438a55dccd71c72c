import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rayrl import api
from rayrl.cli.main import main
from rayrl.config.options import all_options
from rayrl.errors import RunError, UserError


@pytest.fixture
def rayrl(capsys):
    def run(*words):
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def rows(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "rows.jsonl"

    return write


def test_help_lists_every_option_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rayrl", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"--{key}" in done.stdout for key in all_options())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rayrl.cli.main" in imported
    assert not imported & {"torch", "ray", "transformers"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Unknown command `trian`"),
        (["train", "quickstart"], "Unexpected `quickstart`"),
        (["train", "--optim.lr", "-1"], "`optim.lr` cannot be '-1'"),
        (["data"], "rayrl data FILE"),
        (["data", "./missing.jsonl"], "missing.jsonl"),
        (["report"], "rayrl report RUN_DIR"),
        (["check"], "data.path"),
        (["check", "--gpus", "many"], "`--gpus` cannot be 'many'"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(rayrl, words, message):
    done = rayrl(*words)
    assert (done.code, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert message in done.err


@pytest.mark.parametrize(("error", "code"), [(UserError, 2), (RunError, 1), (KeyboardInterrupt, 130)])
def test_exit_codes_and_no_secret_in_the_message(rayrl, monkeypatch, error, code):
    def fail(config):
        raise error("refused made-up-token")

    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    monkeypatch.setattr(api, "train", fail)
    done = rayrl("train")
    assert (done.code, len(done.err.splitlines())) == (code, 1)
    assert "made-up-token" not in done.err


def test_train_ends_with_a_summary(rayrl, monkeypatch):
    result = SimpleNamespace(
        final_dir=Path("out/final"),
        initial_metrics={"eval/accuracy": 0.08},
        metrics={"eval/accuracy": 0.335},
        sample=("1 + 1?", "\x1b[2J2"),
        stopped=False,
    )
    monkeypatch.setattr(api, "train", lambda config: result)
    done = rayrl("train")
    assert done.code == 0
    assert done.out.splitlines() == [
        "eval/accuracy: 8.0% before, 33.5% after",
        "Prompt: 1 + 1?",
        "Answer: \\x1b[2J2",
        "The model is in out/final",
    ]
    result.stopped = True
    assert rayrl("train").code == 130


def test_eval_ends_with_json(rayrl, monkeypatch):
    monkeypatch.setattr(api, "evaluate", lambda config: {"eval/accuracy": config.seed / 4})
    assert json.loads(rayrl("eval", "--seed", 1).out.splitlines()[-1]) == {"eval/accuracy": 0.25}


def test_data_prints_json_lines(rayrl, rows):
    path = rows({"q": "一加一", "a": "2", "level": 3}, {"q": "\x9b\u2028x", "a": "007", "level": None})
    done = rayrl("data", path, "--data.prompt_column", "q", "--data.answer_column", "a")
    assert [json.loads(line) for line in done.out.splitlines()] == [
        {"prompt": "一加一", "answer": "2", "level": 3},
        {"prompt": "\x9b\u2028x", "answer": "007", "level": None},
    ]
    assert "一加一" in done.out
    assert "\x9b" not in done.out


def test_data_ends_quietly_when_its_reader_leaves(rows):
    path = rows(*[{"prompt": "x" * 1000, "answer": 1}] * 1000)
    command = [sys.executable, "-m", "rayrl", "data", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 0


def test_check_shows_the_data_the_rewards_and_the_plan(rayrl, rows, tiny_llama, tmp_path):
    path = rows({"prompt": "hello", "answer": "2"}, {"prompt": "x" * 50, "answer": "3"}, {"prompt": "ab", "answer": 4})
    (tmp_path / "mine.py").write_text("def blind(completion):\n    return 0.5\n")
    done = rayrl(
        *("check", "--model.name", tiny_llama, "--data.path", path, "--data.max_prompt_tokens", 20),
        *("--reward.functions", "exact_match", "base_rl", f"{tmp_path}/mine.py:blind", "--gpus", 4, "--gpu_memory", 24),
    )
    assert done.code == 0
    for expected in [
        "3 rows, of which 1 would be skipped",
        "rows.jsonl, line 2",
        "prompt tokens: min 5, p50 5, p90 6, p99 6, max 6",
        "  | <s><|user|>hello</s><|assistant|>\nIts answer: '2'",
        "exact_match: gold 1, wrong 0, written as `ANSWER`",
        "base_rl: gold 1.15, wrong 0.15, written as `final_answer: ANSWER`",
        "blind: gold 0.5, wrong 0.5",
        "On 4 GPUs: 2 rollout actors",
        "should fit in 24 GiB",
    ]:
        assert expected in done.out
    assert done.err.count("warning:") == 1
    assert "Under blind, 2 of 2 ground truths score no better" in done.err


def test_check_shows_what_sft_trains_on(rayrl, rows, tiny_llama):
    path = rows({"prompt": "hello", "response": "world"})
    words = ("check", "--algo", "sft", "--model.name", tiny_llama, "--data.path", path)
    assert "Trained on:\n  | world</s>" in rayrl(*words).out
    assert rayrl(*words, "--data.max_tokens", 2).code == 2


def test_check_highlights_the_trained_tokens(rayrl, rows, tiny_llama):
    path = rows({"messages": [{"role": role, "content": "x"} for role in ("user", "assistant") * 2]})
    out = rayrl("check", "--algo", "sft", "--model.name", tiny_llama, "--data.path", path).out
    assert "  | <s><|user|>x</s><|assistant|>⟦x</s>⟧<|user|>x</s><|assistant|>⟦x</s>⟧\n" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data.path rows.jsonl empty.jsonl", "empty.jsonl has no usable row"),
        ("--data.path late.jsonl", "line 2501: not valid JSON"),
        ("--data.weights 1 2", "2 values for 1"),
        ("--lora.rank 8 --lora.target_modules c_attn", "c_attn is not among"),
        ("--log.wandb_project p", "pip install 'wandb"),
        ("--hub.repo me/mine", "needs a login"),
        ("--eval.max_new_tokens 9999", "eval.max_new_tokens is 9,999, but"),
        ("--rollout.engine_kwargs.dtype half", "rayrl sets it"),
        ("--rollout.engine_kwargs.max_num_seq 8", "Did you mean max_num_seqs?"),
        ("--rollout.tensor_parallel 3", "rollout.tensor_parallel is 3, but vLLM cannot split 2"),
        ("--output_dir .", "is not a run's folder"),
        ("--output_dir rows.jsonl/run", "cannot be used"),
        ("--output_dir nosuch://bucket/run", "cannot be opened"),
        ("--model.name small", "beyond the model's embedding"),
    ],
)
def test_check_refuses_what_train_refuses(rayrl, rows, tiny_llama, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr("rayrl.prepare.preflight.check_environment", lambda engine: None)
    monkeypatch.setattr(api, "connect", None)  # it must not come to that
    Path("empty.jsonl").write_text('{"prompt": ""}')
    Path("late.jsonl").write_text('{"prompt": "a"}\n' * 2500 + "{oops")
    shutil.copytree(tiny_llama, "small")
    Path("small/config.json").write_text(Path("small/config.json").read_text().replace(": 320", ": 8"))
    given = ("--model.name", tiny_llama, "--data.path", rows({"prompt": "a", "answer": 1}), *words.split())
    checked, trained = (rayrl(command, *given) for command in ("check", "train"))
    assert checked.code == trained.code == 2
    assert message in checked.err.splitlines()[-1] == trained.err.splitlines()[-1]


def test_check_accepts_all_linear(rayrl, rows, tiny_llama):
    words = (
        "check",
        "--algo",
        "sft",
        "--model.name",
        tiny_llama,
        "--data.path",
        rows({"prompt": "a", "response": "b"}),
    )
    assert rayrl(*words, "--lora.rank", 8, "--lora.target_modules", "all-linear").code == 0


def test_a_key_that_an_option_names_is_masked(rayrl, rows, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER", "made-up")
    (tmp_path / "r.py").write_text("import os\ndef reward(completion):\n    assert False, os.environ['GRADER']")
    words = ("check", "--model.name", tiny_llama, "--data.path", rows({"prompt": "a", "answer": 1}))
    words += ("--rollout.engine", "transformers")
    done = rayrl(*words, "--reward.functions", f"{tmp_path}/r.py:reward", "--reward.api_key_env", "GRADER")
    assert "AssertionError: ***" in done.err and "made-up" not in done.err
