"""Two recipes have changed since their release. Nothing that relied on the released ones notices."""

import json

import pytest
import yaml

from rayrl import UserError, load_config
from rayrl.config.retuned import RETUNED
from rayrl.runs import RunFolder
from rayrl.runs.options import KEPT_UNLESS_GIVEN, find_changes
from rayrl.runs.resuming import Inputs, as_begun, check_folder

RELEASED = """
algo: dapo
output_dir: runs/quickstart
max_steps: 15
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: "builtin:arithmetic", eval_path: "builtin:arithmetic:test", max_prompt_tokens: 256}
sampling: {prompts_per_step: 16, group_size: 8, max_new_tokens: 24}
learner: {updates_per_step: 2}
optim: {lr: 3.0e-5}
"""
RELEASES = [{}, {"sampling.mode": "off", "sampling.max_staleness": 0}]


def released(**options):
    return load_config(None, yaml.safe_load(RELEASED) | options)


def begin(config, folder, state):
    with RunFolder(folder, config) as run:
        run.restore()
        if state == "saved":
            with run.saving(1, {}):
                pass
        if state == "finished":
            run.finish()


@pytest.mark.parametrize("release", RELEASES)
def test_every_value_that_has_changed_is_listed(release):
    today = load_config("quickstart").model_dump(mode="json")
    changes = find_changes(released(**release).model_dump(mode="json"), today)
    assert {change.name for change in changes} <= {*RETUNED["quickstart"], *KEPT_UNLESS_GIVEN}


def test_the_quickstart_oversamples():
    assert load_config("quickstart").sampling.mode == "oversample"


@pytest.mark.parametrize("state", ["saved", "finished"])
@pytest.mark.parametrize("algo", ["dapo", "grpo", "online_dpo"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_run_goes_on_with_the_settings_that_it_began_with(tmp_path, algo, state, release):
    options = {"algo": algo, "output_dir": str(tmp_path)}
    begin(released(**options, **release), tmp_path, state)
    config = as_begun(load_config("quickstart", options))
    assert config == released(**options, **release) and check_folder(tmp_path, config, Inputs()) == []


def test_a_run_keeps_the_defaults_that_it_began_with(tmp_path):
    options = {"algo": "sft", "output_dir": str(tmp_path)}
    then = {"data.max_prompt_tokens": 512, "data.max_tokens": 1024, "optim.lr": 1e-6}
    begin(load_config(None, options | then), tmp_path, "saved")
    status = json.loads((tmp_path / "run.json").read_text())
    del status["options"]["data"]["max_skipped_share"]  # it skipped any number of rows
    (tmp_path / "run.json").write_text(json.dumps(status))
    assert as_begun(load_config(None, options)) == load_config(None, options | then | {"data.max_skipped_share": 1})
    given = as_begun(load_config(None, options | {"optim.lr": 3e-5, "data.max_tokens": None}))
    assert (given.optim.lr, given.data.max_tokens, given.data.max_prompt_tokens) == (3e-5, None, 512)


def test_what_the_user_sets_wins_over_the_runs_record(tmp_path):
    options = {"output_dir": str(tmp_path)}
    begin(released(**options), tmp_path, "saved")
    sampling = as_begun(load_config("quickstart", options | {"sampling.max_staleness": 0})).sampling
    assert (sampling.mode, sampling.max_staleness) == ("oversample", 0)
    loaded = load_config("quickstart", options)
    edited = loaded.model_copy(update={"sampling": loaded.sampling.model_copy(update={"max_staleness": 3})})
    assert as_begun(edited).sampling.max_staleness == 3
    with pytest.raises(UserError, match=r"cannot resume .* sampling\.mode"):
        check_folder(tmp_path, as_begun(load_config("quickstart", options | {"sampling.mode": "off"})), Inputs())


def test_a_run_that_saved_nothing_starts_again_with_todays_recipe(tmp_path):
    options = {"output_dir": str(tmp_path)}
    begin(released(**options), tmp_path, "nothing")
    assert as_begun(load_config("quickstart", options)) == load_config("quickstart", options)


RELEASED_32B = """
algo: dapo
max_steps: 400
model: {name: Qwen/Qwen2.5-32B}
data:
  path: BytedTsinghua-SIA/DAPO-Math-17k:train
  eval_path: BytedTsinghua-SIA/AIME-2024:train
  streaming: true
  shuffle_buffer: 20000
  max_prompt_tokens: 2048
reward: {overlong_buffer: 4096, num_actors: 4}
sampling: {prompts_per_step: 512, group_size: 16, max_new_tokens: 20480, mode: resample, prompts_per_round: 1536}
rollout: {tensor_parallel: 4}
learner: {zero_stage: 3, gradient_checkpointing: true, updates_per_step: 16}
optim: {lr: 1.0e-6, warmup_ratio: 0.05}
eval: {every: 5, temperature: 1.0, max_prompts: 960}
checkpoint: {every: 5}
"""


@pytest.mark.parametrize("state", ["saved", "finished"])
def test_a_released_run_of_the_flagship_takes_none_of_its_new_values(tmp_path, state):
    options = {"output_dir": str(tmp_path)}
    old = load_config(None, yaml.safe_load(RELEASED_32B) | options)
    begin(old, tmp_path, state)
    status = json.loads((tmp_path / "run.json").read_text())
    for key in ("reward.spread", "learner.sequence_parallel", "eval.top_p", "checkpoint.every_minutes"):
        section, name = key.split(".")
        del status["options"][section][name]  # the release had no such option
    (tmp_path / "run.json").write_text(json.dumps(status))
    config = as_begun(load_config("dapo_32b", options))
    assert config == old and check_folder(tmp_path, config, Inputs()) == []
