"""Batches for the learner's tests, what the ranks do with them, and the comparison with the reference."""

import copy
import random
from contextlib import ExitStack
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch

from rayrl.algorithms.sharding import make_units, shard_batch
from rayrl.config.loading import load_config
from rayrl.config.objective import objective_of
from rayrl.learners.forward import passes
from rayrl.records import Completion, Episode, Prompt, ScoredGroup
from tests import reference
from tests.integration.local_session import LocalSession
from tests.integration.rank_pool import own_device
from tests.tiny import VOCAB_SIZE

# Plain SGD, so that a gradient can be read off the weights. At this rate their rounding does not matter.
LR = 1024.0
BASE = {"model.dtype": "float32", "optim.name": "sgd", "optim.max_grad_norm": 0, "sampling.max_new_tokens": 16}
# Four updates. The first two move the policy with and against half of the samples each, and the last is measured.
OFF_POLICY = {"learner.updates_per_step": 2, "learner.passes_per_step": 2}


def completion(tokens, reward, mask=None, sampler=None, truncated=False, version=0):
    mask, sampler = mask or [True] * len(tokens), sampler or [0.0] * len(tokens)
    return dict(tokens=tokens, reward=reward, mask=mask, sampler=sampler, truncated=truncated, version=version)  # noqa: C408


def random_groups(folder, algo, options, noise=0.5):
    """Uneven lengths, shared openings, twins, masked turns, a flat group, a lost reward and a cut-off completion."""
    rng, model = random.Random(0), reference.load(folder)

    def tokens(low, high):
        return [rng.randrange(6, VOCAB_SIZE) for _ in range(rng.randint(low, high))]

    system, groups = [1, *tokens(3, 3)], []
    for rewards in ([1, 0, 0.5, 0], [0.35] * 3, [1, None, 0, 1], [0, 2, 0, -1, 0.5], [0, 1], [1, 0, 0]):
        opening = tokens(2, 2)
        completions = [completion(opening[: i % 3] + tokens(1, 9), reward) for i, reward in enumerate(rewards)]
        groups.append({"prompt": system + tokens(1, 9), "completions": completions})
    groups[0]["completions"][3] = completion(groups[0]["completions"][0]["tokens"], 0)
    groups[3]["completions"][1] = completion(tokens(7, 7), 2, [False, True, True, False, False, True, False])
    groups[3]["completions"][2]["truncated"] = True
    if algo == "sft":
        groups = [{**g, "completions": [{**c, "reward": 1}]} for g in groups for c in g["completions"][:2]]
    if algo == "dpo":
        pairs = [(g, g["completions"][0], g["completions"][1]) for g in groups]
        groups = [{**g, "completions": [{**a, "reward": 1}, {**b, "reward": 0}]} for g, a, b in pairs]

    temperature, top_k, top_p = (options.get(f"sampling.{key}") for key in ("temperature", "top_k", "top_p"))
    for group in groups:
        for c in group["completions"]:
            rows = reference.distributions(model, group["prompt"], c["tokens"], temperature or 1).detach()
            exact = [reference.as_sampled(*at, top_k or 0, top_p or 1) for at in zip(rows, c["tokens"], strict=True)]
            c["sampler"] = [value.item() + rng.gauss(0, noise) for value in exact]
    return groups


def to_records(groups):
    if groups and isinstance(groups[0], ScoredGroup):
        return groups

    def convert(c):
        arrays = np.array(c["tokens"], np.int32), np.array(c["sampler"], np.float32), np.array(c["mask"])
        episode = Episode("done", turn_lengths=c["turns"], turn_rewards=c["turn_rewards"]) if "turns" in c else None
        ending = "length" if c["truncated"] else "stop"
        return Completion(*arrays, "", ending, c["version"], c["version"], episode=episode)

    records = []
    for number, group in enumerate(groups):
        rewards = tuple(c["reward"] for c in group["completions"])
        prompt = Prompt(number, 0, tuple(group["prompt"]), "", "")
        records.append(ScoredGroup(prompt, tuple(map(convert, group["completions"])), rewards, rewards))
    return tuple(records)


def make_config(folder, algo, options):
    return load_config(None, {**BASE, "model.name": folder, "algo": algo, **options})


@dataclass
class Outcome:
    metrics: dict
    weights: dict  # before the last update
    gradient: dict  # of the last update
    num_backward: int
    notices: list
    critic: "Outcome | None" = None


def weights_of(learner):
    """By parameter. `backend.weights` follows the model's files instead, which store experts one by one."""
    backend = learner.backend

    def whole(name):
        state = getattr(backend._parameters[name], "quant_state", None)
        if state is None:
            return backend._gather(name)
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(backend._gather(name), state)

    return {name: whole(name).detach().cpu().double().numpy() for name in backend._parameters}


def train_step(config, groups, rates=(LR,), chunk_rows=None, version=0, objective=None, **functions):
    """On a rank: one step of a new session, through its public calls. The updates take `rates` in turn."""
    objective = objective or objective_of(config, **functions)
    run = LocalSession(config, own_device(), objective)
    learner = run.learner
    models = [learner, *learner.others]
    before = list(map(weights_of, models))

    def stepping(model, weights):
        real_step, remaining = model.backend.step, list(rates)

        def step(_):
            weights.update(weights_of(model))
            return real_step(remaining.pop(0))

        return step

    with ExitStack() as patches:
        for model, weights in zip(models, before, strict=True):
            patches.enter_context(patch.object(model.backend, "step", stepping(model, weights)))
        backward = patches.enter_context(patch.object(learner.backend, "backward", wraps=learner.backend.backward))
        chunk = chunk_rows * VOCAB_SIZE if chunk_rows else passes.CHUNK_LOGITS
        patches.enter_context(patch.object(passes, "CHUNK_LOGITS", chunk))
        metrics = run.train(to_records(groups), LR, version)
    outcome = None
    for model, weights in reversed(list(zip(models, before, strict=True))):
        gradient = {name: (weights[name] - after) / LR for name, after in weights_of(model).items()}
        outcome = Outcome(metrics, weights, gradient, backward.call_count, learner.notices, outcome)
    return outcome


def last_update(config, groups):
    """The group and place of those that take part in it, skipped or not. Only this comes from rayrl."""
    counts = {"minibatches": config.learner.updates_per_step, "epochs": config.learner.passes_per_step}
    metadata = [group.metadata for group in to_records(groups)]
    (shard,) = shard_batch(metadata, objective_of(config), 1, **counts, shuffle=(config.seed, 0))
    return [next(iter(unit)) for unit in shard.minibatches[-1].units]


def check_gradient(ranks, folder, algo, options, *, nudge=0.05, tolerance=1e-5, step=train_step, **arguments):
    """Asserts that the last update has the reference's gradient. Returns each rank's outcome, and token counts."""
    config = make_config(folder, algo, options)
    groups = arguments.pop("groups", None) or random_groups(folder, algo, options)
    off_policy = config.learner.passes_per_step > 1
    outcomes = ranks.run(step, config, groups, (nudge, -nudge, 0, LR) if off_policy else (LR,), **arguments)
    outcome = outcomes[0]
    assert all(other.metrics == outcome.metrics for other in outcomes)

    metadata = [group.metadata for group in to_records(groups)]
    units, last = [next(iter(unit)) for unit in make_units(metadata, objective_of(config))], last_update(config, groups)
    start = reference.load(folder, reference.merge_lora(outcome.weights, 0) if "lora.quantize" in options else None)
    scale = options["lora.alpha"] / options["lora.rank"] if "lora.rank" in options else 0
    policy, weights = copy.deepcopy(start), reference.merge_lora(outcome.weights, scale)
    for name, parameter in policy.named_parameters():
        parameter.data.copy_(torch.as_tensor(weights[name]))
    if "dpo" in algo:
        loss, counts = reference.pair_loss([groups[number] for number, _ in last], policy, start, options), None
    else:
        rows = reference.sequences(algo, groups, options.get("loss.mask_truncated", False))
        assert len(rows) == len(units)
        rows = [rows[units.index(unit)] for unit in last]
        loss, counts = reference.token_loss(algo, rows, policy, start, start, {**BASE, **options})
    expected = reference.gradient(loss, policy)
    if scale:
        expected = reference.lora_gradient(expected, outcome.weights, scale)
    assert reference.relative_error(outcome.gradient, expected) < tolerance
    if not off_policy:
        assert abs(outcome.metrics["train/loss"] - loss.item()) < tolerance * max(1, abs(loss.item()))
    return outcomes, counts


def long_groups(lengths, prompt_length, group_size=4):
    """For SFT's loss, which needs no sampler. Answers share an opening with every other one of their group."""
    rng = np.random.default_rng(0)
    groups = []
    for own in np.reshape(lengths, (-1, group_size)):
        prompt, opening = rng.integers(6, VOCAB_SIZE, prompt_length).tolist(), rng.integers(6, VOCAB_SIZE, 2).tolist()
        answers = [opening * (i % 2) + rng.integers(6, VOCAB_SIZE, size).tolist() for i, size in enumerate(own)]
        groups += [{"prompt": prompt, "completions": [completion(tokens, 1)]} for tokens in answers]
    return groups
