"""A saved model is the one that was trained, on every backend."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rayrl.config.schema import Config
from rayrl.learners.backends import base, create_backend
from tests.integration.rank_pool import own_device
from tests.integration.test_backends import (
    LEARNERS,
    LORA,
    ROWS,
    close,
    each_layout,
    exact,
    logits,
    make,
    plain,
    saved_state,
    train,
    weights,
    with_peft,
)
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer

SMALL_STEP, LARGE_STEP = 1e-5, 0.02


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """In bfloat16, with sizes that two ranks cannot split evenly."""
    folder = tmp_path_factory.mktemp("published")
    tiny_model(vocab_size=1001, intermediate_size=131).to(torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tensors_in(folder):
    return {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}


def notes_in(folder):
    return json.loads((folder / "rayrl.json").read_text())


def masters(backend, folder):
    state = saved_state(backend, folder / "state")
    return {key.removeprefix("weight/"): x for key, x in state.items() if key.startswith("weight/")}


def check_small_steps(model, learner, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "SAMPLE_SIZE", 10_000)
        backend = make(model, learner, "bfloat16")
        backend.export(folder / "start")
        exact(tensors_in(folder / "start"), tensors_in(model))

        train(backend, ROWS[:2], SMALL_STEP)
        backend.export(folder / "small")
        exact(tensors_in(folder / "small"), trained := masters(backend, folder))
        exact(dict(AutoModelForCausalLM.from_pretrained(folder / "small").named_parameters()), trained)
        assert not notes_in(folder / "small")["needs_float32"]  # the run itself computed with the rounded weights
        exact(masters(make(folder / "small", learner, "bfloat16"), folder / "small"), trained)

        train(backend, ROWS[:2], LARGE_STEP)
        backend.export(folder / "large")
        exact(tensors_in(folder / "large"), {name: x.bfloat16() for name, x in masters(backend, folder).items()})
        assert AutoModelForCausalLM.from_pretrained(folder / "large").dtype == torch.bfloat16


@pytest.mark.parametrize("learner", ["zero0", "zero2", "zero3", "fsdp", "zero2-offload"])
def test_steps_that_bfloat16_would_lose_are_saved_in_float32_and_trained_on(ranks, published, learner, tmp_path):
    ranks(check_small_steps, published, learner, tmp_path)


def check_resumed(model, folder):
    first = make(model, "zero0", "bfloat16")
    train(first, ROWS[:2], LARGE_STEP)
    first.save(folder)
    (resumed := make(model, "zero0", "bfloat16")).load(folder)
    resumed.export(folder / "final")
    assert {x.dtype for x in tensors_in(folder / "final").values()} == {torch.bfloat16}


def test_what_was_learned_before_a_resume_counts(one, published, tmp_path):
    one(check_resumed, published, tmp_path)


def check_merge(model, learner, folder):
    merged, apart = (make(model, learner, "bfloat16", lora=LORA | {"export": form}) for form in ("merged", "adapter"))
    for name, backend in {"merged": merged, "adapter": apart}.items():
        train(backend, ROWS[:2], SMALL_STEP)
        backend.export(folder / name)
    expected = dict(with_peft(folder / "adapter").merge_and_unload().named_parameters())
    close(tensors_in(folder / "merged"), expected, rtol=0, atol=1e-7)
    assert notes_in(folder / "merged")["needs_float32"]
    close(masters(make(folder / "adapter", learner, "bfloat16"), folder), expected, rtol=0, atol=1e-7)

    train(merged, ROWS[:2], LARGE_STEP)
    merged.export(folder / "large")
    assert {x.dtype for x in tensors_in(folder / "large").values()} == {torch.bfloat16}
    assert not notes_in(folder / "large")["needs_float32"]


@each_layout
def test_a_small_adapter_is_merged_in_float32(ranks, published, learner, tmp_path):
    ranks(check_merge, published, learner, tmp_path)


def check_chosen_type(model, folder):
    for dtype, saved, needs_float32 in (
        ("bfloat16", "bfloat16", False),
        ("float32", "bfloat16", False),
        ("float32", "auto", True),
    ):
        config = Config(model={"name": str(model), "dtype": dtype, "save_dtype": saved}, learner=LEARNERS["zero0"])
        train(backend := create_backend(config, own_device()), ROWS[:2], SMALL_STEP)
        backend.export(folder)
        expected = torch.float32 if needs_float32 else torch.bfloat16
        assert {x.dtype for x in tensors_in(folder).values()} == {expected}
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == expected
        assert notes_in(folder)["needs_float32"] == needs_float32


def test_the_saved_type_can_be_chosen(one, published, tmp_path):
    one(check_chosen_type, published, tmp_path)


def check_parts(model, folder):
    config = Config(model={"name": model, "dtype": "bfloat16", "save_dtype": "float32"}, learner=LEARNERS["zero0"])
    create_backend(config, own_device()).export(folder)
    assert tensors_in(folder).keys() == tensors_in(model).keys()
    assert "bfloat16" not in (folder / "config.json").read_text()
    assert {p.dtype for p in AutoModelForImageTextToText.from_pretrained(folder).parameters()} == {torch.float32}


def test_every_part_of_a_config_has_the_saved_type(one, tiny_vlm, tmp_path):
    one(check_parts, tiny_vlm(), tmp_path)


def check_qlora(model, folder):
    from peft import PeftModel
    from transformers import BitsAndBytesConfig

    backend = make(model, "zero0", lora=LORA | {"quantize": True})
    train(backend, ROWS[:2], 0.01)
    backend.export(folder)
    trained = logits(backend.policy.run)
    close(logits(plain(folder)), trained, atol=1e-4)
    assert notes_in(folder)["four_bit_base"] and notes_in(folder / "adapter")["four_bit_base"]
    close(logits(make(folder / "adapter", "zero0", lora=LORA | {"quantize": True}).policy.run), trained)

    # As docs/serving.md has it.
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantised = AutoModelForCausalLM.from_pretrained(model, quantization_config=nf4, dtype="float32").dequantize()
    PeftModel.from_pretrained(quantised.float(), folder / "adapter").merge_and_unload().save_pretrained(folder / "m")
    close(logits(plain(folder / "m")), trained, atol=1e-4)


def test_qlora_saves_a_model_that_needs_no_quantised_base(one, tiny_llama, tmp_path):
    one(check_qlora, tiny_llama, tmp_path)


def check_unloaded(model, learner, folder, extra):
    backend = make(model, learner, data={"system_prompt": "Be brief.", "prompt_template": "Q: {prompt}"})
    train(backend, ROWS[:2], 0.01)
    backend.export(folder)
    exact(tensors_in(folder), weights(backend) | extra)
    close(logits(plain(folder)), logits(backend.policy.run), atol=1e-4)
    assert notes_in(folder).items() >= {"system_prompt": "Be brief.", "prompt_template": "Q: {prompt}"}.items()


@pytest.mark.parametrize(
    ("family", "learner", "prefix"),
    [("qwen3_5_text", "zero0", "mtp.layers.0."), ("qwen3_moe", "fsdp", "model.layers.2.")],
)
def test_layers_that_transformers_never_loads_are_kept(ranks, family, learner, prefix, tmp_path):
    stored = tensors_in(model := Path(save_tiny_model(tmp_path / "start", family)))
    last = {name: x for name, x in stored.items() if "layers.1." in name}
    extra = {name.replace("model.layers.1.", prefix): x.bfloat16() for name, x in last.items()}
    (model / "model.safetensors").unlink()
    shards = {"main.safetensors": stored, "draft.safetensors": extra}
    for file, tensors in shards.items():
        save_file(tensors, model / file)
    index = {"metadata": {}, "weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    ranks(check_unloaded, model, learner, tmp_path / "final", extra)


def test_weights_stored_under_other_names_are_not_kept_beside_the_trained_ones(one, tmp_path):
    """GPT-2's files have no `transformer.` in their names, and older files hold a tied head as well."""
    stored = tensors_in(model := Path(save_tiny_model(tmp_path / "start", "gpt2")))
    (model / "model.safetensors").unlink()
    extra = {"value_head.weight": torch.ones(1, 128)}
    renamed = {name.removeprefix("transformer."): x for name, x in stored.items()}
    torch.save(renamed | extra | {"lm_head.weight": renamed["wte.weight"]}, model / "pytorch_model.bin")
    one(check_unloaded, model, "zero0", tmp_path / "final", extra)
