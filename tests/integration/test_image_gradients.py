"""From rows with images to the update, against transformers' own processor and model in float64."""

import asyncio
import copy
import json
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoProcessor

from rayrl.actors.engines.base import EngineSpec
from rayrl.actors.engines.transformers_engine import TransformersEngine
from rayrl.config.objective import objective_of
from rayrl.device import CPU
from rayrl.errors import UserError
from rayrl.learners.forward import passes
from rayrl.learners.learner import Learner
from rayrl.learners.model import loading
from rayrl.models import tower
from rayrl.models.chat import Chat
from rayrl.models.vision import FAMILIES
from rayrl.prepare.preflight import prepare
from rayrl.records import RolloutRequest
from tests import reference
from tests.integration.learner_cases import LR, OFF_POLICY, make_config, train_step, weights_of
from tests.integration.local_session import LocalSession
from tests.integration.test_gradients import BACKENDS
from tests.tiny_vision import IMAGE_ID, plain_vlm, random_image, reply_logprobs, sampled_logprobs, turn

A, B, C = random_image(0), random_image(1), random_image(2, (20, 50))
OPENINGS = [
    [turn("user", A, "What is it?")],
    [turn("user", B, "What is it?")],  # the same tokens
    [turn("user", "Only text.")],
    [turn("system", "Look."), turn("user", "First ", C, " then ", A, C)],
    [turn("user", A, "What is that?")],
]
CHATS = [[*opening, turn("assistant", "hello")] for opening in OPENINGS]
CHATS += [[*CHATS[0], turn("user", "And", C), turn("assistant", "A cup.")]]
PAIRS = [(opening, [turn("assistant", "hello")], [turn("assistant", "No")]) for opening in OPENINGS]
ROWS = {
    "sft": [{"messages": chat} for chat in CHATS],
    "dpo": [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS],
}
LORA = {"lora.rank": 4, "lora.alpha": 12}


def prepared(folder, algo, options=None, rows=None):
    config = make_config(folder, algo, {"data.shuffle": False, "rollout.engine": "transformers", **(options or {})})
    ready = prepare(config, dataset=rows or ROWS[algo])
    return ready.config, tuple(ready.data.train)


def _step(config, groups, rates, packs=True):
    """On a rank: as `train_step`, with the number of images that were encoded."""
    check = passes.ForwardPass._try_packing
    with (
        patch.object(tower, "encode", wraps=tower.encode) as encode,
        patch.object(passes.ForwardPass, "_try_packing", check if packs else lambda *_, **__: False),
    ):
        return train_step(config, groups, rates), sum(len(call.args[2]) for call in encode.call_args_list)


def check(ranks, folder, algo, options, rates=(LR,), packs=True, tolerance=1e-5):
    outcome, num_encoded = ranks.run(_step, *prepared(folder, algo, options), rates, packs)[0]
    assert bool(outcome.notices) != packs
    processor, start = AutoProcessor.from_pretrained(folder), plain_vlm(folder, torch.float64)
    policy, scale = copy.deepcopy(start), 3 if "lora.rank" in options else 0
    weights = reference.merge_lora(outcome.weights, scale)
    for name, parameter in policy.named_parameters():
        parameter.data.copy_(torch.as_tensor(weights[name]))
    if algo == "sft":
        loss = -torch.cat([reply_logprobs(policy, processor, chat) for chat in CHATS]).mean()
    else:

        def gain(chat):
            return (reply_logprobs(policy, processor, chat) - reply_logprobs(start, processor, chat).detach()).sum()

        margins = torch.stack([gain(opening + good) - gain(opening + bad) for opening, good, bad in PAIRS])
        loss = -torch.nn.functional.logsigmoid(0.1 * margins).mean()
    expected = reference.gradient(loss, policy)
    expected = reference.lora_gradient(expected, outcome.weights, scale) if scale else expected
    in_tower = {name for name in expected if "vis" in name or "connector" in name}
    is_trained = options.get("model.vision_tower", "frozen" if scale else "trained") == "trained"
    assert any(outcome.gradient[name].any() for name in in_tower) == is_trained
    for names in (expected.keys() - in_tower, *[in_tower] * is_trained):
        assert reference.relative_error(outcome.gradient, {name: expected[name] for name in names}) < tolerance
    return num_encoded


@pytest.mark.parametrize("family", FAMILIES)
def test_families(rank_pool, tiny_vlm, family):
    assert check(rank_pool(1, CPU), tiny_vlm(family), "sft", BACKENDS["zero0"]) == 3  # each image once


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_padded(rank_pool, tiny_vlm, family):
    check(rank_pool(1, CPU), tiny_vlm(family), "sft", {}, packs=False)


@pytest.mark.parametrize(
    ("family", "algo", "options"),
    [
        ("idefics3", "dpo", BACKENDS["zero3"]),
        ("idefics3", "sft", {**BACKENDS["fsdp"], "learner.gradient_checkpointing": True}),
        ("idefics3", "sft", {**BACKENDS["zero2"], "model.vision_tower": "frozen"}),
        ("idefics3", "dpo", {**BACKENDS["zero3"], **LORA, "model.vision_tower": "trained"}),
        ("qwen3_vl", "sft", {**BACKENDS["zero3"], "learner.sequence_parallel": 2}),
        ("qwen2_5_vl", "dpo", {**BACKENDS["fsdp"], **LORA, "learner.gradient_checkpointing": True}),
        ("qwen3_5", "sft", {**BACKENDS["zero2"], "learner.sequence_parallel": 2}),
    ],
)
def test_two_ranks_of_which_one_may_have_no_image(rank_pool, tiny_vlm, family, algo, options):
    options = options | {"learner.micro_batch_tokens": 30, "learner.passes_per_step": 2}
    check(rank_pool(2, CPU), tiny_vlm(family), algo, options, rates=(0.05, LR))


def test_a_frozen_tower_encodes_an_image_once_in_a_step(rank_pool, tiny_vlm):
    options = {**OFF_POLICY, **LORA, **BACKENDS["zero0"], "learner.micro_batch_tokens": 30}
    [(_, num_encoded)] = rank_pool(1, CPU).run(_step, *prepared(tiny_vlm(), "dpo", options), (0.0,) * 4)
    assert num_encoded == 3


def _columns(config, groups):
    """On a rank: each completion's columns, one from each auxiliary model."""
    run = LocalSession(config, CPU)
    batch, names = run.load_records(groups), ("ref_logprobs", "teacher_logprobs", "values")
    return [dict(zip(names, own, strict=True)) for own in zip(*(run.fetch(batch, name) for name in names), strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_text_with_another_image_is_another_sample_to_every_model(rank_pool, tiny_vlm, family):
    _, groups = prepared(folder := tiny_vlm(family), "sft")
    assert groups[0].prompt.token_ids == groups[1].prompt.token_ids
    options = {"loss.kl_coeff": 0.1, "loss.distill_coeff": 0.1, "teacher.name": folder}
    config, _ = prepared(folder, "ppo", options, [{"prompt": OPENINGS[0], "answer": "1"}])
    [(first, second)] = rank_pool(1, CPU).run(_columns, config, groups[:2])
    assert len(first) == 3 and all(np.abs(first[name] - second[name]).max() > 1e-5 for name in first)


def test_gemma_is_refused_with_the_reason(tiny_vlm):
    with pytest.raises(UserError, match=r"gemma3\) cannot be given images: .* both ways.*--model.vision_tower off"):
        prepared(tiny_vlm("gemma3"), "sft")


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_the_transformers_engine_sees_the_same(tiny_vlm, family):
    folder, rows = tiny_vlm(family), [{"prompt": opening, "answer": "1"} for opening in OPENINGS]
    config, prompts = prepared(folder, "grpo", {"rollout.dtype": "float32"}, rows)

    async def generate():
        spec = EngineSpec(config.model, config.rollout, CPU, 500, 0, "gloo")
        engine = TransformersEngine(spec, Chat.of(config.model, config.data))
        return await asyncio.gather(*(engine.generate(RolloutRequest(prompt, 2, 0, 6, 1.0)) for prompt in prompts))

    model, processor = plain_vlm(folder), AutoProcessor.from_pretrained(folder)
    model.lm_head.register_forward_hook(lambda *found: found[2].index_fill(2, torch.tensor(IMAGE_ID), -torch.inf))
    for prompt, generations in zip(prompts, asyncio.run(generate()), strict=True):
        for each in generations:
            expected = sampled_logprobs(model, processor, [*prompt.token_ids, *each.token_ids], prompt.images)
            assert each.logprobs == pytest.approx(expected[len(prompt.token_ids) - 1 :], abs=1e-4)


TEXT_ROWS = [{"prompt": "Hi", "response": "hello"}]


def _train_and_export(config, groups, folder):
    run = LocalSession(config, CPU)
    run.train(groups, 0.1)
    run.learner.backend.export(folder)
    return run.learner.notices


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", BACKENDS["zero3"]),
        ("qwen3_5", BACKENDS["fsdp"]),
        ("idefics3", {**LORA, "lora.export": "merged", "lora.quantize": True}),
    ],
)
def test_text_alone_leaves_the_tower_as_it_is_and_exports_it(rank_pool, tiny_vlm, tmp_path, family, options):
    folder = tiny_vlm(family)
    config, groups = prepared(folder, "sft", options | {"optim.weight_decay": 0.1}, TEXT_ROWS)
    assert config.model.vision_tower == "off"
    assert not rank_pool(2, CPU).run(_train_and_export, config, groups, tmp_path)[0]
    before, after = (safetensors.torch.load_file(f"{each}/model.safetensors") for each in (folder, tmp_path))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed
    assert not any(part in name for name in changed for part in ("vis", "connector", "projector"))
    if family != "gemma3":
        assert AutoProcessor.from_pretrained(tmp_path).image_processor.size


def _across_releases(config, groups, folder):
    """The first release loaded whatever AutoModelForCausalLM does, and trained all of it."""
    old_config = config.model_copy(update={"model": config.model.model_copy(update={"vision_tower": "trained"})})
    with (
        patch.object(loading, "class_of", lambda *_: AutoModelForCausalLM),
        patch("rayrl.learners.learner.Vision.of") as of,
    ):
        of.return_value = None
        run = LocalSession(old_config, CPU, objective_of(config))
    run.train(groups, 0.1)
    (old := run.learner).save(folder)
    new = Learner(config, objective_of(config), CPU)
    new.load(folder)
    return [{name.replace("language_model.", ""): value for name, value in weights_of(x).items()} for x in (old, new)]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("options", [{}, LORA])
def test_checkpoints_from_before_images_load(rank_pool, tiny_vlm, tmp_path, family, options):
    config, groups = prepared(tiny_vlm(family), "sft", options | BACKENDS["zero0"], TEXT_ROWS)
    [(old, new)] = rank_pool(1, CPU).run(_across_releases, config, groups, tmp_path)
    saved = json.loads((tmp_path / "learner.json").read_text())["shapes"]
    names = [name.replace("language_model.", "") for name in saved if "vision" not in name]
    assert names and all(np.array_equal(old[name], new[name]) for name in names)
