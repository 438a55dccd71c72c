"""A model that rayrl saved is asked, and loaded, as in its run."""

import shutil

import pytest

from rayrl.config import load_config
from rayrl.errors import UserError
from rayrl.models.notes import NOTES_FILE, Notes
from rayrl.prepare.preflight import prepare
from tests.unit.prepare.test_identity import write_adapter

ROWS = [{"prompt": "Why?", "answer": "4"}]
QLORA = {"lora.rank": 2, "lora.quantize": True}


def noted(folder, **notes):
    (folder / NOTES_FILE).write_text(Notes(**notes).model_dump_json())
    return folder


@pytest.fixture
def final(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "final")


def prepared(model, options=(), *, trains):
    options = {"model.name": model, "sampling.max_new_tokens": 8, "rollout.engine": "transformers", **dict(options)}
    rows = {"dataset" if trains else "eval_dataset": ROWS}
    return prepare(load_config(None, options), trains=trains, starts_here=False, **rows)


def question(ready):
    return ready.data.chat.tokenizer.decode(ready.first_rows[0].token_ids)


def test_evaluation_asks_as_the_run_did_unless_told_otherwise(final):
    noted(final, system_prompt="Be brief.", prompt_template="Q: {prompt}", stop=["END"])
    ready = prepared(final, trains=False)
    assert question(ready) == "<s><|system|>Be brief.</s><|user|>Q: Why?</s><|assistant|>"
    assert ready.config.sampling.stop == ("END",)
    ready = prepared(final, {"data.system_prompt": None, "data.prompt_template": "{prompt}!"}, trains=False)
    assert question(ready) == "<s><|user|>Why?!</s><|assistant|>"


def test_training_inherits_no_prompt_and_says_so(final, caplog):
    caplog.set_level("INFO", "rayrl")
    ready = prepared(noted(final, system_prompt="Be brief."), trains=True)
    assert question(ready) == "<s><|user|>Why?</s><|assistant|>"
    assert 'trained with data.system_prompt "Be brief."' in caplog.text


@pytest.mark.parametrize("trains", [False, True])
def test_a_model_that_needs_float32_gets_it_unless_told_otherwise(final, tmp_path, trains):
    assert prepared(final, trains=trains).config.model.dtype == "auto"
    noted(final, needs_float32=True)
    for model in (final, noted(write_adapter(tmp_path / "on-top", final))):
        assert prepared(model, trains=trains).config.model.dtype == "float32"
    assert prepared(final, {"model.dtype": "bfloat16"}, trains=trains).config.model.dtype == "bfloat16"


def test_a_qlora_adapter_meets_only_the_base_that_it_was_trained_on(final, tiny_llama):
    noted(final, four_bit_base=True)
    with pytest.raises(UserError, match=r"lora\.quantize would round away"):
        prepared(final, QLORA, trains=True)
    adapter = noted(write_adapter(final / "adapter", tiny_llama), four_bit_base=True)
    for model in (final, adapter):
        assert prepared(model, QLORA, trains=True).config.model.name == str(adapter)
    for options, trains in (({}, True), ({}, False), (QLORA, False)):
        assert prepared(final, options, trains=trains).config.model.name == str(final)
        with pytest.raises(UserError, match=r"model\.name: .* trained on a 4-bit base"):
            prepared(adapter, options, trains=trains)
    with pytest.raises(UserError, match=r"teacher\.name: .* trained on a 4-bit base"):
        prepared(tiny_llama, QLORA | {"algo": "distill", "teacher.name": adapter}, trains=True)


def test_damaged_notes_are_named(final):
    (final / NOTES_FILE).write_text("{")
    with pytest.raises(UserError, match=r"rayrl\.json is damaged"):
        prepared(final, trains=False)
