"""A Session's training calls on real backends and ranks, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rayrl.algorithms import dpo_loss, ppo_loss
from rayrl.algorithms.auxiliary import OLD
from rayrl.config.objective import objective_of
from rayrl.device import CPU
from rayrl.errors import RunError, UserError
from rayrl.sessions import Group
from tests import reference
from tests.integration.learner_cases import LR, make_config, random_groups, to_records, weights_of
from tests.integration.local_session import LocalSession

BACKENDS = {f"zero{n}": {"learner.zero_stage": n} for n in (0, 2, 3)} | {"fsdp": {"learner.backend": "fsdp"}}
SMALL = {"learner.micro_batch_tokens": 40}
SEQUENCES = [
    {"token_ids": [1, 7, 8, 9, 2], "mask": [0, 0, 1, 0, 1], "weight": [9, 9, 0.5, 9, 2], "tag": "a"},
    {"token_ids": [1, 7, 10, 11], "mask": [1, 1, 1, 1], "weight": [1, -1, 3], "tag": "b"},
    {"token_ids": np.array([1, 20, 21]), "mask": [False, False, True], "weight": 4, "tag": "a"},
]


def _drive(function, config, *arguments):
    """On a rank: what the function returns, and the gradient that its updates at the rate LR add up to."""
    run = LocalSession(config, CPU)
    before = weights_of(run.learner)
    result = function(run, *arguments)
    return result, {name: (before[name] - after) / LR for name, after in weights_of(run.learner).items()}


def logprobs(model, groups):
    """For each completion, of its trained tokens."""
    return [
        reference.distributions(model, group["prompt"], c["tokens"])[range(len(c["tokens"])), c["tokens"]][c["mask"]]
        for group in groups
        for c in group["completions"]
    ]


def assert_close(found, expected):
    assert [len(each) for each in found] == [len(each) for each in expected]
    np.testing.assert_allclose(np.concatenate(found), torch.cat(expected).detach(), atol=2e-5)


def _train_on(run, groups, advantages):
    run.forward_backward(run.load_records(to_records(groups), advantages=advantages))
    run.optim_step(LR)


def test_an_advantage_for_each_token(ranks, tiny_llama):
    groups, rng = random_groups(tiny_llama, "dapo", {}), np.random.default_rng(0)
    completions = [c for group in groups for c in group["completions"]]
    for c in completions:
        c["given"] = c["full"] = rng.normal(size=len(c["tokens"]))
    masked = groups[3]["completions"][1]
    completions[0]["given"], completions[0]["full"] = 2, np.full(len(completions[0]["tokens"]), 2)
    completions[1]["given"], completions[2]["full"][:] = None, 0
    groups[2]["completions"][1]["given"] = float("nan")  # it has no reward
    kept = [(g["prompt"], c) for g in groups for c in g["completions"] if c["reward"] is not None]
    rows = [(prompt, c, dict(enumerate(c["full"]))) for prompt, c in kept if c["given"] is not None]
    model = reference.load(tiny_llama)
    expected = reference.gradient(reference.token_loss("dapo", rows, model, model, model, {})[0], model)
    for masked["given"] in (masked["full"], masked["full"][masked["mask"]]):  # noqa: B020
        advantages = [[c["given"] for c in group["completions"]] for group in groups]
        config = make_config(tiny_llama, "dapo", SMALL)
        _, gradient = ranks(_drive, _train_on, config, groups, advantages)[0]
        assert reference.relative_error(gradient, expected) < 1e-5


def _weighted(batch, config):
    is_a = batch.logprobs.new_tensor([[row["tag"] == "a"] for row in batch.rows])
    return -batch.columns["weight"] * batch.logprobs * (1 + is_a)


def _two_losses(run, groups):
    first = run.forward_backward(run.load(SEQUENCES), loss=_weighted)
    second = run.forward_backward(run.load_records(to_records(groups), minibatches=3))
    run.optim_step(LR)
    run.end_step({"mine": np.float32(2)})
    return first["train/loss"], second["train/loss"], run._ledger.metrics


@pytest.mark.parametrize("backend", ["zero3", "fsdp"])
def test_gradients_of_token_sequences_and_groups_add_up(ranks, tiny_llama, backend):
    groups, model = random_groups(tiny_llama, "dapo", {}), reference.load(tiny_llama)
    config = make_config(tiny_llama, "dapo", SMALL | BACKENDS[backend])
    (first, second, metrics), gradient = ranks(_drive, _two_losses, config, groups)[0]

    completions = [
        {"tokens": list(each["token_ids"][1:]), "mask": np.array(each["mask"][1:], bool)} for each in SEQUENCES
    ]
    own = -(
        torch.cat(logprobs(model, [{"prompt": [1], "completions": completions}])) * torch.tensor([1, 4, 1, -1, 3, 8])
    )
    dapo, _ = reference.token_loss("dapo", reference.sequences("dapo", groups), model, model, model, {})
    assert (first, second) == pytest.approx((own.mean().item(), dapo.item()), abs=1e-4)
    assert (metrics["train/loss"], metrics["mine"]) == (pytest.approx(first + second), 2)
    assert reference.relative_error(gradient, reference.gradient(own.mean() + dapo, model)) < 1e-5


def _columns_around_an_update(run, groups):
    batch = run.load_records(to_records(groups), minibatches=2)
    run.forward(batch, into="old_logprobs")
    run.forward_backward(batch[0], loss=ppo_loss)
    run.optim_step(0.5)
    run.forward(batch, into="new")
    run.forward(batch, into="start", model="reference")
    found = {name: run.fetch(batch, name) for name in ("old_logprobs", "new", "start", "token_ids")}
    return found, [run.fetch(minibatch, "new") for minibatch in batch], weights_of(run.learner)


@pytest.mark.parametrize("options", [*BACKENDS.values(), {"learner.sequence_parallel": 2}], ids=[*BACKENDS, "sliced"])
def test_fetch_gives_every_completion_in_order_as_of_its_forward(ranks, tiny_llama, options):
    """Also those that have no reward or a zero advantage. The reference model is loaded only after the update."""
    groups = random_groups(tiny_llama, "grpo", {})
    config = make_config(tiny_llama, "grpo", SMALL | options)
    (found, by_minibatch, weights), _ = ranks(_drive, _columns_around_an_update, config, groups)[0]
    before, after = (logprobs(reference.load(tiny_llama, each), groups) for each in (None, weights))
    assert_close(found["old_logprobs"], before)
    assert_close(found["start"], before)
    assert_close(found["new"], after)
    assert (torch.cat(before) - torch.cat(after)).abs().mean() > 0.01
    tokens = [np.array(c["tokens"])[c["mask"]].tolist() for group in groups for c in group["completions"]]
    assert [each.tolist() for each in found["token_ids"]] == tokens
    assert sum(map(len, by_minibatch)) == len(tokens) - 1


def _minibatches(run, groups, explicit):
    batch = run.load_records(to_records(groups), minibatches=3, epochs=2)
    if explicit:
        run.forward(batch, into="old_logprobs")
    for minibatch in batch:
        run.forward_backward(minibatch, loss="ppo_loss" if explicit else None)
        run.optim_step(0.1)


def test_an_explicit_forward_of_the_old_policy_changes_no_weight(ranks, tiny_llama):
    groups, config = random_groups(tiny_llama, "grpo", {}), make_config(tiny_llama, "grpo", SMALL)
    (_, plain), (_, explicit) = (ranks(_drive, _minibatches, config, groups, each)[0] for each in (False, True))
    assert all((plain[name] == explicit[name]).all() for name in plain)


def _fails_on_one_rank(batch, config):
    return -batch.logprobs / (int(batch.token_ids.eq(21).any()) - 1) ** -1


def _go_on_after_a_failure(run, groups):
    run.forward_backward(run.load(SEQUENCES), loss="sft_loss")
    with pytest.raises(UserError, match="one of ppo_loss"):
        run.forward_backward(run.load(SEQUENCES), loss="sft")
    with pytest.raises(RunError, match="ZeroDivisionError"):
        run.forward_backward(run.load(SEQUENCES), loss=_fails_on_one_rank)
    with pytest.raises(UserError, match="no gradient"):
        run.optim_step(LR)
    _train_on(run, groups, None)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loss_that_fails_leaves_no_gradient_behind(ranks, tiny_llama, backend):
    groups, model = random_groups(tiny_llama, "dapo", {}), reference.load(tiny_llama)
    _, gradient = ranks(_drive, _go_on_after_a_failure, make_config(tiny_llama, "dapo", BACKENDS[backend]), groups)[0]
    loss, _ = reference.token_loss("dapo", reference.sequences("dapo", groups), model, model, model, {})
    assert reference.relative_error(gradient, reference.gradient(loss, model)) < 1e-5


def _notes(batch, config):
    batch.metrics["moved"] = (batch.ratio - 1).abs()
    batch.metrics["tag"] = batch.logprobs.new_tensor([row["tag"] == "b" for row in batch.rows])
    return -batch.logprobs


def _two_epochs(config):
    run, found = LocalSession(config, CPU, replace(objective_of(config), on_request=frozenset({OLD}))), []
    for minibatch in run.load([SEQUENCES], epochs=2):  # one group
        found.append(run.forward_backward(minibatch, loss=_notes))
        run.optim_step(0.1)
    return found


def test_a_loops_own_loss_has_the_old_policy_and_each_row_under_any_algorithm(one, tiny_llama):
    [(first, second)] = one(_two_epochs, make_config(tiny_llama, "sft", {}))
    assert first["moved"] == 0 and second["moved"] > 0.01 and first["tag"] == pytest.approx(1 / 3)


def _shaped_advantages(run, groups):
    [group] = map(Group.of_row, to_records(groups[:1]))
    group.rewards[1] += 2.5
    return np.array([each[0] for each in run.fetch(run.load([group]), "advantages")])


def test_rewards_that_the_loop_changes_are_trained_on(one, tiny_llama):
    config, groups = make_config(tiny_llama, "dr_grpo", {}), random_groups(tiny_llama, "dr_grpo", {})
    [(advantages, _)] = one(_drive, _shaped_advantages, config, groups)
    assert advantages.tolist() == [0, 1.5, -0.5, -1]  # of the rewards 1, 2.5, 0.5 and 0


def _misuse(run, groups):
    records, plain = to_records(groups), [{"token_ids": [1, 7, 8]}]
    ones = [[1.0] * len(group.rewards) for group in records]
    batch = run.load_records(records, minibatches=2)
    mistakes = {
        "a list for each group, 6 in all": lambda: run.load_records(records, advantages=ones[1:]),
        "for each completion, 4 in all": lambda: run.load_records(records, advantages=[1.0] * 6),
        r"advantages\[0\]\[0\] must be a number, or": lambda: run.load(plain, [[np.ones(5)]]),
        "not finite": lambda: run.load_records(records, advantages=[[np.nan] * 4, *ones[1:]]),
        "column named `mask`": lambda: run.load([{"token_ids": [1, 7], "labels": [-100, 7]}]),
        "a 0 or a 1 for each of its 2": lambda: run.load([{"token_ids": [1, 7], "mask": [1]}]),
        "whole numbers from 0 to": lambda: run.load([{"token_ids": [1, 10**6]}]),
        "the same columns": lambda: run.load([*plain, {"token_ids": [1, 7], "weight": 1}]),
        "at least one": lambda: run.load([]),
        "`minibatches` must be": lambda: run.load(plain, minibatches=0),
        "needs advantages": lambda: run.forward_backward(run.load(plain)),
        "several completions": lambda: run.forward_backward(run.load([plain[0] | {"reward": 1}])),
        "cannot take the place of ppo_loss": lambda: run.forward_backward(batch, loss=dpo_loss),
        "must return a tensor of shape": lambda: run.forward_backward(batch, loss=lambda b, c: b.logprobs.mean()),
        "has no gradient": lambda: run.forward_backward(batch, loss=lambda b, c: b.logprobs.detach()),
        "would ignore this batch's advantages": lambda: run.forward_backward(run.load(plain, [[0]]), loss="sft_loss"),
        "column `sampler_logprobs`": lambda: run.forward_backward(run.load(plain, [[1]]), loss="dppo_loss"),
        "cannot use `run` itself": lambda: run.forward_backward(batch, loss=lambda b, c: b.logprobs * run.step),
        "takes a batch from run.load": lambda: run.forward_backward(records),
        "hold no model 'teacher'": lambda: run.forward(batch, into="x", model="teacher"),
        "has a column 'x'": lambda: run.fetch(batch, "x"),
        "call forward_backward first": run.optim_step,
        "must be a number": lambda: run.end_step({"mine": [1, 2]}),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()
    batch = run.load_records(records, minibatches=2)
    replayed = plain[0] | {"old_logprobs": torch.zeros(2), "sampler_logprobs": [0, 0], "advantages": 1}
    assert run.forward_backward(run.load([replayed]))["policy/capped_share"] == 0
    run.forward_backward(batch[0])
    with pytest.raises(UserError, match="before optim_step"):
        run.end_step()
    run.optim_step(0.1)
    with pytest.raises(UserError, match="call end_step"):
        run.save()
    with pytest.raises(UserError, match="needs the old log-probs"):
        run.forward_backward(batch, loss=lambda b, c: b.ratio)


def test_mistakes_are_refused_by_name_and_the_session_goes_on(ranks, tiny_llama):
    ranks(_drive, _misuse, make_config(tiny_llama, "grpo", {}), random_groups(tiny_llama, "grpo", {}))
