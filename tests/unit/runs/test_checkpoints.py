import hashlib
import json
from dataclasses import replace

import msgpack
import numpy as np
import pytest

from rayrl.errors import RunError, UserError
from rayrl.runs import RunFolder
from rayrl.runs.atomic import recover
from rayrl.runs.group_file import read_groups, write_groups
from tests.unit.runs.samples import make_config, make_group


def save(run, step, state=None):
    with run.saving(step, state or {"at": step}) as draft:
        folder = draft.learner_dir
        assert list(folder.iterdir()) == []
        (folder / "rank-0").mkdir()
        (folder / "rank-0/weights").write_text(f"weights {step}")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def run(tmp_path):
    with RunFolder(tmp_path, make_config()) as run:
        yield run


def test_the_newest_is_restored_and_the_oldest_pruned(run):
    assert run.restore() is None
    for step in (8, 9, 10):
        save(run, step)
    checkpoint = run.restore()
    assert (checkpoint.step, checkpoint.state) == (10, {"at": 10})
    assert (checkpoint.learner_dir / "rank-0/weights").read_text() == "weights 10"
    assert names(run.path / "checkpoints") == ["step-10", "step-9"]


def test_state_and_groups_come_back_exactly(run):
    groups = {7: make_group("a", "é \ud83d"), 3: make_group("b")}
    with run.saving(1, {"position": (3, float("inf"))}, groups.items):
        pass
    checkpoint = run.restore()
    assert checkpoint.state == {"position": (3, float("inf"))}
    for (key, group), (saved_key, saved) in zip(checkpoint.groups, groups.items(), strict=True):
        assert (key, replace(group, completions=())) == (saved_key, replace(saved, completions=()))
        for got, want in zip(group.completions, saved.completions, strict=True):
            for name, value in vars(want).items():
                np.testing.assert_array_equal(getattr(got, name), value, strict=True)


def test_the_forks_of_format_2_are_read_as_branches(tmp_path):
    write_groups(path := tmp_path / "groups", {0: make_group("a")}.items)
    key, rest, [fields] = msgpack.unpackb(path.read_bytes())
    del fields["branches"]
    path.write_bytes(msgpack.packb([key, rest, [fields | {"forks": [[1, 2]]}]]))
    [(_, group)] = read_groups(path)
    assert group.completions[0].branches == ((1, 2),)


def test_a_file_that_its_writer_has_hashed_is_not_read_again(run):
    with run.saving(1, {}) as draft:
        (draft.learner_dir / "weights").write_text("weights")
        draft.checksums["weights"] = "the writer's"
    manifest = json.loads((run.path / "checkpoints/step-1/manifest.json").read_text())
    assert manifest["sha256"]["learner/weights"] == "the writer's"


def test_a_run_that_was_saved_before_its_first_step_starts_again_with_any_options(tmp_path):
    with RunFolder(tmp_path, make_config()) as run:
        save(run, 0)
    with RunFolder(tmp_path, make_config(optim={"lr": 0.5})) as run:
        assert run.restore().step == 0
    with RunFolder(tmp_path, make_config(seed=5)) as run:
        assert run.restore() is None


def test_the_manifest_covers_every_file(run):
    save(run, 1)
    manifest = json.loads((run.path / "checkpoints/step-1/manifest.json").read_text())
    assert (manifest["format_version"], manifest["step"]) == (3, 1)
    assert list(manifest["sha256"]) == ["groups.msgpack", "learner/rank-0/weights", "logs.json", "state.json"]
    assert manifest["sha256"]["learner/rank-0/weights"] == hashlib.sha256(b"weights 1").hexdigest()


def test_with_keep_1_a_failed_second_save_leaves_the_first(tmp_path):
    config = make_config(checkpoint={"keep": 1})
    with RunFolder(tmp_path, config) as run:
        save(run, 1)
        with pytest.raises(OSError, match="No space"), run.saving(2, {}) as draft:
            (draft.learner_dir / "half").write_text("x")
            raise OSError(28, "No space left on device")
        assert names(tmp_path / "checkpoints") == ["step-1"]
    with RunFolder(tmp_path, config) as run:
        assert run.restore().state == {"at": 1}


def test_a_learners_file_that_the_controller_cannot_see_fails_the_save(run):
    save(run, 1)
    with pytest.raises(OSError, match=r"lacks learner/weights.*share"), run.saving(2, {}) as draft:
        draft.checksums["weights"] = "written to another node's disk"
    assert names(run.path / "checkpoints") == ["step-1"]


def test_a_death_while_a_step_is_saved_again_leaves_the_old_or_the_new(run):
    save(run, 2)
    (run.path / "checkpoints/step-2").rename(run.path / "checkpoints/.step-2.old")
    recover(run.path / "checkpoints")
    assert run.restore().state == {"at": 2}


def test_a_failed_export_leaves_the_old_model(run):
    with run.publishing("snapshots/step-2") as folder:
        (folder / "model").write_text("old")
    with pytest.raises(KeyboardInterrupt), run.publishing("snapshots/step-2") as folder:
        (folder / "model").write_text("new")
        raise KeyboardInterrupt
    assert names(run.path / "snapshots") == ["step-2"]
    assert (run.path / "snapshots/step-2/model").read_text() == "old"


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("learner/rank-0/weights", "weights 3", "weights does not match its checksum"),
        ("learner/rank-0/weights", None, "weights is missing"),
        ("state.json", "", "state.json does not match"),
        ("manifest.json", None, "manifest.json is missing"),
        ("manifest.json", '{"format_ver', "unreadable"),
        ("manifest.json", "[]", "unreadable"),
        ("manifest.json", '{"format_version": 1, "step": 2, "sha256": {}}', "does not describe it"),
    ],
)
def test_a_damaged_one_is_reported_and_the_one_before_used(run, caplog, name, content, reason):
    save(run, 1)
    save(run, 2)
    path = run.path / "checkpoints/step-2" / name
    path.unlink() if content is None else path.write_text(content)
    assert run.restore().step == 1
    assert reason in caplog.text
    save(run, 2)
    assert names(run.path / "checkpoints") == ["step-1", "step-2", "step-2.damaged"]


def test_all_damaged_is_an_error_every_time(tmp_path):
    with RunFolder(tmp_path, make_config()) as run:
        run.logs.write_metrics(1, {})
        save(run, 1)
    (tmp_path / "checkpoints/step-1/state.json").write_text("{}")
    for _ in range(2):
        with RunFolder(tmp_path, make_config()) as run, pytest.raises(RunError, match=r"step-1: state\.json"):
            run.restore()
    assert run.history() == [{"step": 1}]


def test_a_newer_format_is_refused_and_left_alone(run):
    save(run, 1)
    save(run, 2)
    (run.path / "checkpoints/step-2/manifest.json").write_text('{"format_version": 4}')
    with pytest.raises(UserError, match=r"format version 4.*Upgrade rayrl"):
        run.restore()
    assert names(run.path / "checkpoints") == ["step-1", "step-2"]


def test_private_files_get_the_permissions_of_all_others(run):
    with run.publishing("final") as folder:
        (folder / "config.json").touch()
        (folder / "model.safetensors").touch(0o600)
    assert len({path.stat().st_mode for path in run.final_dir.iterdir()}) == 1
