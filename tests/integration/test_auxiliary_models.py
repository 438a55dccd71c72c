"""The teacher, the critic and reward models on real backends and ranks, against the float64 reference and TRL."""

from functools import partial

import numpy as np
import pytest
import torch

from rayrl.config.data import DataConfig
from rayrl.data import open_data
from rayrl.device import CPU
from rayrl.learners.learner import Learner
from tests import reference
from tests.integration.learner_cases import (
    BASE,
    LR,
    OFF_POLICY,
    check_gradient,
    last_update,
    make_config,
    random_groups,
    to_records,
    train_step,
    weights_of,
)
from tests.integration.local_session import LocalSession
from tests.integration.test_gradients import BACKENDS, SMALL, _with_shares
from tests.tiny import FAMILIES, SHAPE, save_tiny_model, save_tiny_scorer, tiny_tokenizer

LORA = {"lora.rank": 4, "lora.alpha": 12}
UNEVEN = partial(_with_shares, (3, 1))


@pytest.fixture
def ranks(rank_pool):
    return lambda size: rank_pool(size, CPU)


@pytest.mark.parametrize(
    ("algo", "num_ranks", "options", "step"),
    [
        ("distill", 1, {**OFF_POLICY, "sampling.temperature": 0.7}, train_step),
        ("distill", 2, BACKENDS["zero3"], UNEVEN),
        ("distill", 2, {**OFF_POLICY, **BACKENDS["fsdp"], **LORA}, train_step),
        ("grpo", 2, {**OFF_POLICY, "loss.distill_coeff": 0.3, "loss.kl_coeff": 0.5}, train_step),
    ],
)
def test_distillation(ranks, tiny_llama, tiny_teacher, algo, num_ranks, options, step):
    options = {**SMALL, "teacher.name": tiny_teacher, **options}
    outcomes, _ = check_gradient(ranks(num_ranks), tiny_llama, algo, options, nudge=0.1, step=step)
    assert "policy/teacher_kl" in outcomes[0].metrics


@pytest.mark.parametrize(
    "options", [{"model.dtype": "bfloat16", "sampling.temperature": 0.7}, {**LORA, **BACKENDS["zero3"]}]
)
def test_distilled_from_itself_the_gradient_is_zero(ranks, tiny_llama, options):
    config = make_config(tiny_llama, "distill", {**SMALL, "teacher.name": tiny_llama, **options})
    outcome = ranks(2).run(train_step, config, random_groups(tiny_llama, "distill", {}))[0]
    assert outcome.metrics["train/tokens_computed"] > 0
    assert outcome.metrics["train/grad_norm"] == outcome.metrics["policy/teacher_kl"] == 0


@pytest.mark.parametrize(
    ("algo", "num_ranks", "options", "step"),
    [
        ("dppo", 1, {**OFF_POLICY, "loss.dppo_threshold": 1e-3, "sampling.top_k": 200}, train_step),
        ("dppo", 2, {"loss.dppo_threshold": 4e-4, "loss.dppo_divergence": "kl", "loss.kl_coeff": 0.5}, UNEVEN),
        ("dapo", 1, {**OFF_POLICY, "loss.importance_band": (0.7, 1.5)}, train_step),
        ("grpo", 2, {"loss.importance_band": (0.7, 1.5)}, UNEVEN),
    ],
)
def test_corrections_for_mismatch(ranks, tiny_llama, algo, num_ranks, options, step):
    _, counts = check_gradient(ranks(num_ranks), tiny_llama, algo, SMALL | options, nudge=0.1, step=step)
    assert counts["high"] and counts["low"] if algo == "dppo" else counts["capped"]


def _merged(folder, outcome, options, **kind):
    scale = options["lora.alpha"] / options["lora.rank"] if "lora.rank" in options else 0
    return reference.load(folder, reference.merge_lora(outcome.weights, scale), **kind), scale


def _assert_gradient(outcome, loss, model, scale):
    expected = reference.gradient(loss, model)
    expected = reference.lora_gradient(expected, outcome.weights, scale) if scale else expected
    assert reference.relative_error(outcome.gradient, expected) < 1e-5


def _after_a_step(config, groups, rates):
    """On a rank: as `train_step`, but the policy has already left the starting model."""
    begin = Learner.__init__

    def moved(learner, *arguments):
        begin(learner, *arguments)
        for parameter in learner.backend.model.parameters():
            parameter.data.mul_(1.25)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "__init__", moved)
        return train_step(config, groups, rates)


@pytest.mark.parametrize(
    ("num_ranks", "options", "step"),
    [
        (1, {**OFF_POLICY, "loss.gamma": 0.9, "loss.gae_lambda": 0.7, "loss.value_clip": 0.02}, train_step),
        (1, {"loss.kl_in_reward": True, "loss.kl_coeff": 0.5, **BACKENDS["zero0"]}, _after_a_step),
        (2, {"loss.gae_length_alpha": 0.5, **BACKENDS["zero2"]}, UNEVEN),
        (2, {"loss.gae_lambda": 0.5, **BACKENDS["zero3"]}, partial(_with_shares, (1, 0))),
        (2, {**BACKENDS["fsdp"], "learner.gradient_checkpointing": True}, UNEVEN),
        (2, {**OFF_POLICY, **LORA, **BACKENDS["zero3"], "loss.kl_coeff": 0.5}, train_step),
        (2, {**OFF_POLICY, **LORA, **BACKENDS["fsdp"]}, train_step),
    ],
)
def test_ppo_and_its_critic(ranks, tiny_llama, tiny_scorer, num_ranks, options, step):
    options = {**SMALL, "critic.name": tiny_scorer, **options}
    config, groups = make_config(tiny_llama, "ppo", options), random_groups(tiny_llama, "ppo", options)
    groups[3]["completions"][1] |= {"turns": (2, 1), "turn_rewards": (-0.75, 0.5)}  # with an observation between
    groups[4]["completions"].pop()  # and a group of one
    rates = (0.002, 0.002, 0, LR) if config.learner.passes_per_step > 1 else (LR,)
    outcome = ranks(num_ranks).run(step, config, groups, rates)[0]

    (policy, scale), (critic, _) = (
        _merged(tiny_llama, outcome, options),
        _merged(tiny_scorer, outcome.critic, options, scores=True),
    )
    start = reference.load(tiny_llama)
    old = policy if step is _after_a_step else start
    keys = [
        (g, i) for g, group in enumerate(groups) for i, c in enumerate(group["completions"]) if c["reward"] is not None
    ]
    rows, targets = reference.with_gae(
        reference.sequences("ppo", groups), reference.load(tiny_scorer, scores=True), old, start, options
    )
    pairs = [pair for own in targets for pair in own.values()]
    rows, targets = ([each[keys.index(key)] for key in last_update(config, groups)] for each in (rows, targets))
    _assert_gradient(outcome, reference.token_loss("ppo", rows, policy, old, start, BASE | options)[0], policy, scale)
    loss, num_clipped = reference.value_loss(rows, targets, critic, config.loss.value_clip)
    _assert_gradient(outcome.critic, loss, critic, scale)

    assert num_clipped or "loss.value_clip" not in options
    values, returns = np.array(pairs).T
    assert outcome.metrics["critic/explained_variance"] == pytest.approx(
        1 - (returns - values).var() / returns.var(), abs=1e-4
    )
    assert len(rates) > 1 or outcome.metrics["critic/loss"] == pytest.approx(loss.item(), abs=1e-5)


def _warm_up(config, groups):
    """On a rank: how far each model has moved, after each of two steps."""
    run = LocalSession(config, CPU)
    models = [run.learner, *run.learner.others]
    first, moved = list(map(weights_of, models)), []
    for _ in range(2):
        metrics = run.train(to_records(groups), 0.1)
        now = map(weights_of, models)
        moved.append([max(abs(a[name] - b[name]).max() for name in a) for a, b in zip(first, now, strict=True)])
        assert metrics["train/skipped_updates"] == 0 and abs(metrics["critic/mean_value"]) < 0.3
    return moved


@pytest.mark.parametrize("options", [BACKENDS["zero3"], {**LORA, "lora.quantize": True}])
def test_a_critic_from_the_policy_warms_up_at_its_own_rate(ranks, tiny_llama, options):
    options = {"optim.name": "adamw", "critic.lr": 1e-4, "critic.warmup_steps": 1, **options}
    first, second = ranks(2).run(
        _warm_up, make_config(tiny_llama, "ppo", options), random_groups(tiny_llama, "ppo", {})
    )[0]
    assert first == [0, pytest.approx(1e-4, rel=0.01)] and second[0] == pytest.approx(0.1, rel=0.01)


def test_a_decoder_for_which_transformers_has_no_classifier_is_a_critic_too(ranks, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", SHAPE)
    folder = save_tiny_model(tmp_path, "granite")
    [outcome] = ranks(1).run(train_step, make_config(folder, "ppo", {}), groups := random_groups(folder, "ppo", {}))
    critic = reference.load(folder)
    critic.score = torch.nn.Linear(128, 1, bias=False, dtype=torch.float64)
    critic.score.weight.data = torch.as_tensor(outcome.critic.weights["score.weight"])
    del critic.lm_head
    rows, targets = reference.with_gae(reference.sequences("ppo", groups), critic, None, None, {})
    _assert_gradient(outcome.critic, reference.value_loss(rows, targets, critic, 0.5)[0], critic, 0)
    assert not outcome.notices


@pytest.mark.parametrize(
    ("cell", "margin"), [(" 0.5", 0.5), ("", 0), (float("nan"), 0), (None, 0), (2, 2), ("1,5", None)]
)
def test_a_margin_as_tables_hold_it(cell, margin):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B", "Margin": each} for each in (1, cell)]
    data = open_data(
        DataConfig(shuffle=False), "preference", tiny_tokenizer(), seed=0, num_epochs=1, dataset=rows, use="scoring"
    )
    assert [pair.prompt.columns["margin"] for pair in data.train] == ([1] if margin is None else [1, margin])


PAIRS = [
    {"prompt": "2 + 2?", "chosen": "It is four.", "rejected": "It is 5", "margin": 0.5},
    {"prompt": "Say hello.", "chosen": "hello", "rejected": "hello there", "margin": 0.0},
    {"prompt": "Why?", "chosen": "Because it must.", "rejected": "Hm", "margin": 2.0},
    {"prompt": "A longer question, for once?", "chosen": "No.", "rejected": "Yes.", "margin": 0.25},
]


def _conversations(row):
    asked = {"role": "user", "content": row["prompt"]}
    return [[asked, {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")]


def _pairs(tokenizer):
    return list(
        open_data(
            DataConfig(shuffle=False), "preference", tokenizer, seed=0, num_epochs=1, dataset=PAIRS, use="scoring"
        ).train
    )


@pytest.mark.parametrize(
    ("num_ranks", "options", "step"),
    [
        (1, {"loss.centering_coeff": 0.1, "loss.reward_margin": 0.25}, train_step),
        (2, BACKENDS["zero3"], partial(_with_shares, (2, 1))),
        (2, {**BACKENDS["fsdp"], **LORA}, train_step),
        (1, {"padded": True}, train_step),
    ],
)
def test_a_reward_model_reads_the_token_that_transformers_does(ranks, tmp_path, monkeypatch, num_ranks, options, step):
    """The pad token is the one that ends a turn, as in many models."""
    tokenizer, options = tiny_tokenizer(), dict(options)
    tokenizer.pad_token, padded = "</s>", options.pop("padded", False)
    monkeypatch.setitem(FAMILIES, "bloom", SHAPE)
    folder = save_tiny_scorer(tmp_path, "bloom" if padded else "llama", pad_token_id=2)
    outcome = ranks(num_ranks).run(step, make_config(folder, "reward_model", options), _pairs(tokenizer), (LR,))[0]

    model, scale = _merged(folder, outcome, options, scores=True)
    texts = [[tokenizer.apply_chat_template(each)["input_ids"] for each in _conversations(row)] for row in PAIRS]
    pairs = [
        (*ids, row["margin"] + options.get("loss.reward_margin", 0)) for ids, row in zip(texts, PAIRS, strict=True)
    ]
    loss = reference.ranking_loss(model, pairs, options.get("loss.centering_coeff", 0))
    _assert_gradient(outcome, loss, model, scale)
    assert outcome.metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    if num_ranks == 1 and not padded:
        prefixes = {tuple(ids[: n + 1]) for pair in texts for ids in pair for n in range(len(ids) - 1)}
        assert outcome.metrics["train/tokens_computed"] == len(prefixes)


def test_the_reward_models_loss_equals_trls(ranks, tiny_scorer, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    tokenizer, config = tiny_tokenizer(), make_config(tiny_scorer, "reward_model", {"loss.centering_coeff": 0.1})
    [outcome] = ranks(1).run(train_step, config, _pairs(tokenizer))
    rows = [dict(zip(("chosen", "rejected"), _conversations(row), strict=True), margin=row["margin"]) for row in PAIRS]
    settings = trl.RewardConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to="none", center_rewards_coefficient=0.1
    )
    model = reference.load(tiny_scorer, scores=True).float()
    trainer = trl.RewardTrainer(model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    assert outcome.metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
