"""What a start takes over from a run that began under other defaults, or another form of its recipe."""

import json

import pytest
import yaml

from rayrl import UserError, load_config
from rayrl.runs import RunFolder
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


def released(**options):
    return load_config(None, yaml.safe_load(RELEASED) | options)


def begin(config, folder, state):
    with RunFolder(folder, config) as run:
        run.restore()
        if state == "saved":
            with run.saving(5, {}):
                pass


@pytest.mark.parametrize(("then", "cause"), [({"sampling.mode": "off"}, r"sampling\.mode"), ({}, "past max_steps")])
def test_a_run_whose_recipe_has_changed_resumes_from_its_own_options(tmp_path, then, cause):
    options = {"output_dir": str(tmp_path)}
    begin(released(**options, **then), tmp_path, "saved")
    with pytest.raises(UserError, match=rf"{cause} .* --config {tmp_path}/config\.yaml"):
        check_folder(tmp_path, as_begun(load_config("quickstart", options)), Inputs())
    config = as_begun(load_config(tmp_path / "config.yaml"))
    assert check_folder(tmp_path, config, Inputs()) == []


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


def test_a_run_that_saved_nothing_starts_again_with_todays_recipe(tmp_path):
    options = {"output_dir": str(tmp_path)}
    begin(released(**options), tmp_path, "nothing")
    assert as_begun(load_config("quickstart", options)) == load_config("quickstart", options)
