"""Loops of one's own, and sessions by hand, on real actors."""

import asyncio
import json
import os
import signal
import sys
from collections import Counter

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayrl
from rayrl.algorithms import ppo_loss
from rayrl.cluster.engines import EngineWorkerGroup
from rayrl.runs.jsonl import read_rows
from tests import reference
from tests.integration.commands import ROOT
from tests.integration.warm.runs import OPTIONS, ROWS, assert_as_if_unbroken, train, weights_of


def example(name, function):
    return f"{ROOT}/examples/loop_{name}.py:{function}"


def update(run, groups, **options):
    run.forward_backward(run.load(groups, **options))
    run.optim_step()


def logged(folder, name):
    return [row[name] for row in read_rows(folder / "metrics.jsonl") if name in row]


def parity(token_ids):
    return token_ids[0] % 2


def test_the_grpo_example_gives_the_weights_of_algo_grpo(tiny_llama, tmp_path):
    result = train(tiny_llama, tmp_path, {"algo": "grpo", "loop": example("grpo", "grpo")})
    assert_as_if_unbroken(result, tiny_llama, "grpo")


def test_a_stop_or_an_error_in_mid_loop_resumes_with_the_state_of_the_steps_start(tiny_llama, tmp_path):
    seen = []

    def loop(run):
        for groups in run.rollouts():
            run.state["ids"] = run.state.get("ids", []) + [group.prompt.id for group in groups]
            seen.append(run.step)
            batch = run.load(groups)
            if seen == [0, 1]:
                raise KeyError("mine")
            if seen == [0, 1, 1, 2]:
                os.kill(os.getpid(), signal.SIGTERM)
            run.forward(batch, into="old_logprobs")
            run.forward_backward(batch, loss=ppo_loss)
            run.optim_step()
            run.end_step()  # with no sync, so the rollouts make one
        seen.append(run.state["ids"])

    with pytest.raises(KeyError, match="mine"):
        train(tiny_llama, tmp_path, {"algo": "grpo"}, loop=loop)
    assert train(tiny_llama, tmp_path, {"algo": "grpo"}, loop=loop).stopped
    assert_as_if_unbroken(train(tiny_llama, tmp_path, {"algo": "grpo"}, loop=loop), tiny_llama, "grpo")
    assert seen == [0, 1, 1, 2, 2, list(range(12))]


def test_a_loop_that_samples_loses_no_step_to_a_stop_or_a_bad_metric(tiny_llama, tmp_path):
    trained, starts = [], []

    def loop(run):
        starts.append(run.step)
        while not run.done:
            row = run.state["row"] = run.state.get("row", -1) + 1
            if (len(starts), row) == (1, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            update(run, run.score(run.sample(ROWS[row], n=3)))
            trained.append(row)
            run.end_step({"none": None, "mine": "text" if (len(starts), row) == (2, 1) else 1})

    assert train(tiny_llama, tmp_path, loop=loop, dataset=None).stopped
    with pytest.raises(rayrl.UserError, match="mine must be a number"):
        train(tiny_llama, tmp_path, loop=loop, dataset=None)
    train(tiny_llama, tmp_path, loop=loop, dataset=None)
    assert starts == trained == [0, 1, 2]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_curriculum_sees_every_result_and_its_choices_are_no_older_than_the_staleness(
    staleness, tiny_llama, tmp_path
):
    seen, ages = [], []

    def loop(run):
        run.state["steps_seen"] = 0
        for groups in run.rollouts(lambda: {"prompt": "Go", "knew": run.state["steps_seen"]}):
            seen.extend(group.prompt.id for group in groups + groups.dropped)
            ages.extend(run.step - group.prompt.columns["knew"] for group in groups)
            run.state["steps_seen"] += 1
            update(run, groups)
            run.sync()
            run.end_step()

    options = {"deterministic": False, "max_steps": 8, "cluster.colocate": False, "optim.lr": 1e-6}
    options |= {"sampling.mode": "oversample", "sampling.max_staleness": staleness, "sampling.group_size": 2}
    train(tiny_llama, tmp_path, options, loop=loop, dataset=None)
    assert max(ages) == staleness
    rows = [row for row in read_rows(tmp_path / "groups.jsonl") if row["scores"]]
    assert len(seen) == len(set(seen)) and {row["prompt_id"] for row in rows if row["step"] < 8} <= set(seen)
    assert sum(row["fate"] == "flat" for row in rows) > 8


def test_syncs_and_batches_are_counted_apart_from_steps(tiny_llama, tmp_path, monkeypatch):
    sync, versions = EngineWorkerGroup.sync, []
    monkeypatch.setattr(EngineWorkerGroup, "sync", lambda engines, v: versions.append(v) or sync(engines, v))

    def loop(run):
        batches = run.rollouts()
        while True:  # max_steps ends it
            if run.step != 2:
                next(batches, None)  # is left unused
                groups = next(batches, None) or [{"token_ids": [1, 7], "advantages": 1}]
                update(run, groups)
            if run.step == 4:
                run.sync()
                update(run, groups)
            run.end_step()

    options = {"deterministic": False, "max_steps": 7, "cluster.colocate": False, "sampling.max_staleness": 2}
    assert train(tiny_llama, tmp_path, options, loop=loop).metrics["step"] == 7
    rows = list(read_rows(tmp_path / "groups.jsonl"))
    trained = [row for row in rows if row["fate"] == "trained"]
    assert sorted(row["step"] for row in trained) == sorted([1, 2, 4, 5, 6, 7] * 4)
    assert {row["staleness"] for row in trained} <= {0, 1, 2}
    assert versions == [0, 3, 5, 5]  # at the staleness limit; in mid-step, and again after that step's last update
    assert sum(row["fate"] == "unused" and row["step"] == 1 for row in rows) == 4


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_a_session_by_hand_samples_the_present_weights_and_can_be_reopened(engine, tiny_llama, tmp_path):
    options = OPTIONS | {"model.name": tiny_llama, "output_dir": str(tmp_path / "run"), "rollout.engine": engine}
    config = rayrl.load_config(None, options | {"max_steps": None})
    with rayrl.session(config, rewards=parity, eval_dataset=ROWS[:3]) as run:
        run.tokenizer("Hello", truncation=True, max_length=1)
        forms = ["Hello", [{"role": "user", "content": "Hello"}], run.tokenize("Hello"), {"question": "Hello"}]
        groups = run.sample(forms, n=3)
        assert len({group.prompt.token_ids for group in groups}) == 1 and groups[0].rewards == [None] * 3
        assert run.tokenizer is not run._ready.data.chat.tokenizer
        assert len({tuple(c.token_ids) for group in groups for c in group.completions}) == 12
        for group in run.score(groups):
            assert group.rewards == [parity(completion.token_ids) for completion in group.completions]
        update(run, groups, advantages=[[1, -1, 0.5]] * 4)
        [after] = run.sample("Hello", n=2)
        model = reference.load(run.export(tmp_path / "model"))
        run.end_step({"mine": 3})
        assert 0 <= run.evaluate()["eval/accuracy"] <= 1
        run.state["best"] = (1, np.arange(3))
        assert run.save() == tmp_path / "run/checkpoints/step-1"

        (tmp_path / "model/notes.txt").touch()
        mistakes = {
            "would delete its notes.txt": lambda: run.export(tmp_path / "model"),
            "did not export": lambda: run.export(tmp_path),
            "belongs to the run": lambda: run.export(tmp_path / "run/checkpoints/step-9"),
            "has no prompts": lambda: next(run.rollouts()),
            "function that returns the next prompt": lambda: next(run.rollouts(["Hello"])),
            "one call at a time": lambda: next(run.rollouts(lambda: run.sample("Hello"))),
            "whole numbers": lambda: run.sample([[1, 10**6]]),
            "room for": lambda: run.sample([[7] * 10**5]),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(rayrl.UserError, match=message):
                mistake()
        assert (tmp_path / "model/notes.txt").exists()
        update(run, groups)  # leaving the block ends this step

    for completion in after.completions:
        tokens = completion.token_ids.tolist()
        for weights, is_same in ((model, True), (reference.load(tiny_llama), False)):
            expected = reference.distributions(weights, after.prompt.token_ids, tokens)[range(len(tokens)), tokens]
            assert np.allclose(completion.logprobs, expected.detach(), atol=1e-4) == is_same
    assert logged(tmp_path / "run", "mine") == [3] and len(logged(tmp_path / "run", "eval/accuracy")) == 2
    assert len(logged(tmp_path / "run", "reward/mean")) == 1
    with pytest.raises(rayrl.UserError, match="session has ended"):
        run.sample("Hello")
    if engine == "transformers":
        with rayrl.session(config, rewards=parity, eval_dataset=ROWS[:3]) as run:
            assert (run.step, run.state["best"][1].tolist()) == (2, [0, 1, 2])
            update(run, [after, *run.sample("Hello", n=2)], advantages=[[1, -1]] * 2)  # a group outlives its session
            run.state["counts"] = [Counter()]
            with pytest.raises(rayrl.UserError, match="Counter would come back as a plain dict"):
                run.end_step()
            del run.state["counts"]


def test_ctrl_c_between_two_minibatches_of_a_session_loses_nothing(tiny_llama, tmp_path):
    config = rayrl.load_config(None, {"algo": "sft", "model.name": tiny_llama, "output_dir": str(tmp_path)})
    with pytest.raises(KeyboardInterrupt), rayrl.session(config) as run:
        update(run, [{"token_ids": [1, 7, 8]}])
        raise KeyboardInterrupt
    assert os.listdir(tmp_path / "checkpoints") == ["step-1"]


def test_the_curriculum_example_keeps_its_level_and_its_weights_through_a_crash(tiny_llama, tmp_path, monkeypatch):
    options = {"loop": example("curriculum", "curriculum"), "loop_kwargs": {"promote_at": 0.3}, "checkpoint.every": 2}
    options |= {"max_steps": 4}
    want = train(tiny_llama, tmp_path / "whole", options, dataset=None)

    with monkeypatch.context() as patch, pytest.raises(rayrl.RunError):
        patch.setattr("rayrl.sessions.ledger.Ledger.save_after_error", lambda ledger: asyncio.sleep(0))
        train(
            tiny_llama, tmp_path / "cut", options, dataset=None, callbacks=[lambda step, _: step == 3 and sys.exit(1)]
        )
    assert os.listdir(tmp_path / "cut/checkpoints") == ["step-2"]
    got = train(tiny_llama, tmp_path / "cut", options, dataset=None)
    levels = logged(tmp_path / "cut", "curriculum/level")
    assert levels == logged(tmp_path / "whole", "curriculum/level") and levels[1] > 1
    assert all(weights.allclose(weights_of(want)[name], atol=1e-6) for name, weights in weights_of(got).items())


def test_the_notebook(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads((ROOT / "examples/live_model.ipynb").read_text())["cells"]
    options, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(options, names := {})
    names["options"] |= {"model.name": tiny_llama, "rollout.engine": "transformers", "sampling.max_new_tokens": 4}
    for cell in rest:
        exec(cell, names)
    assert names["losses"] == sorted(set(names["losses"]), reverse=True)
    assert (
        AutoModelForCausalLM.from_pretrained(names["folder"])
        and (tmp_path / "runs/notebook/checkpoints/step-4").is_dir()
    )


def recorded_loads(monkeypatch):
    loads, load = [], rayrl.Session.load

    def recording(run, groups, advantages=None, **options):
        if advantages is not None:
            loads.append(([(group.prompt, group.completions, group.rewards) for group in groups], advantages))
        return load(run, groups, advantages, **options)

    monkeypatch.setattr(rayrl.Session, "load", recording)
    return loads


def test_the_token_advantages_example(tiny_llama, tmp_path, monkeypatch):
    loads = recorded_loads(monkeypatch)
    options = {"loop": example("token_advantages", "token_advantages"), "loop_kwargs": {"gamma": 0.5}, "max_steps": 2}
    train(tiny_llama, tmp_path, options)
    groups, advantages = loads[0]  # the KL is still 0
    returns = [
        r * 0.5 ** np.arange(len(c.token_ids))[::-1] for _, cs, rs in groups for c, r in zip(cs, rs, strict=True)
    ]
    expected = (np.concatenate(returns) - np.concatenate(returns).mean()) / np.concatenate(returns).std()
    np.testing.assert_allclose(np.concatenate([each for group in advantages for each in group]), expected, atol=1e-4)
    assert logged(tmp_path, "returns/kl")[0] == 0 != logged(tmp_path, "returns/kl")[1]


def test_the_self_distillation_example(tiny_llama, tmp_path, monkeypatch):
    loads = recorded_loads(monkeypatch)
    result = train(tiny_llama, tmp_path, {"loop": example("self_distillation", "self_distillation"), "max_steps": 1})
    model, tokenizer = reference.load(tiny_llama), AutoTokenizer.from_pretrained(tiny_llama)
    for (prompt, completions, _), advantages in zip(*loads[0], strict=True):
        hinted = prompt.text.replace(prompt.content, f"{prompt.content}\nHint: the answer is {prompt.answer}.")
        for completion, found in zip(completions, advantages, strict=True):
            tokens = completion.token_ids.tolist()
            taught = reference.distributions(model, tokenizer.encode(hinted, add_special_tokens=False), tokens)
            np.testing.assert_allclose(
                found, taught[range(len(tokens)), tokens].detach().numpy() - completion.logprobs, atol=1e-4
            )
    assert result.metrics["train/grad_norm"] > 0
