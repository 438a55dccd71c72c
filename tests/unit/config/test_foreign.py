import re
from pathlib import Path

import pytest

from rayrl.cli.base_rl import ALIASES
from rayrl.cli.main import main
from rayrl.config import load_config
from rayrl.config.foreign import OURS
from rayrl.config.options import all_options
from rayrl.errors import UserError


def test_every_name_leads_to_an_option():
    assert set(OURS.values()) <= all_options().keys()


@pytest.mark.parametrize(
    ("words", "ours"),
    [
        ("--max_completion_length 5", "sampling.max_new_tokens"),
        ("--beta 0.1", "loss.kl_coeff"),
        ("actor_rollout_ref.rollout.n=8", "sampling.group_size"),
        ("--data.train_batch_size 8", "sampling.prompts_per_step"),
        ("--train_batch_size 8", "learner.updates_per_step"),
        ("+trainer.total_epochs=2", "max_epochs"),
        ("--n-samples-per-prompt 8", "sampling.group_size"),
    ],
)
def test_another_frameworks_option_gets_the_name_of_ours(words, ours, capsys):
    assert main(["train", *words.split()]) == 2
    assert f"Did you mean `{ours}`?" in capsys.readouterr().err


def test_in_a_file_too(tmp_path):
    (tmp_path / "verl.yaml").write_text("actor_rollout_ref:\n  actor:\n    optim:\n      lr: 1e-6")
    with pytest.raises(UserError, match=r"Did you mean `optim\.lr`"):
        load_config(tmp_path / "verl.yaml")


def test_every_verl_option_in_the_manual_is_known():
    page = (Path(__file__).parents[3] / "docs/migration.md").read_text()
    section = page.partition("## verl")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]
    assert len(rows) > 20
    for theirs, ours in rows:
        for name in set(re.findall(r"`([\w.]+)`", theirs)) - ALIASES.keys():
            with pytest.raises(UserError) as refusal:
                load_config(None, {name: 1})
            assert re.search("Did you mean `([^`]+)`", str(refusal.value))[1] in ours, name


def test_trls_batch_flags_say_what_a_step_holds(capsys):
    flags = "--per_device_train_batch_size 8 --gradient_accumulation_steps 4 --num_generations 8 --learner.num_actors 1"
    main(["check", *flags.split()])
    said = capsys.readouterr().err
    assert "32 prompts x 8 = 256 completions" in said and "32 completions of 4 prompts" in said
