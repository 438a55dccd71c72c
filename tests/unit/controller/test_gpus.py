import sys

import pytest

from rayrl import UserError, load_config
from rayrl.cluster import gpus
from rayrl.cluster.placement import Resources, available_resources, place_actors
from rayrl.config import with_options
from rayrl.prepare.resolve import hardware_settings
from tests.fake_programs import path_with_gpu, write_program


@pytest.fixture
def resolve_on(tmp_path, monkeypatch):
    def resolve(options=None, wheel=13, **card):
        monkeypatch.setenv("PATH", path_with_gpu(tmp_path, **card))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(gpus, "_torch_cuda", lambda: wheel)
        config = load_config(None, options)
        placement = place_actors(config, Resources((8,), (1,)))
        return with_options(config, hardware_settings(config, placement, gpus.local_gpus()))

    return resolve


@pytest.mark.parametrize("card", [{"driver": "570.86.10"}, {"driver": "470.57.02", "capability": ""}])
def test_an_old_driver_is_refused_with_the_one_that_is_needed(resolve_on, card):
    with pytest.raises(UserError, match=f"driver {card['driver']}, .* needs driver 580 or newer. Update"):
        resolve_on(cuda="12.8", **card)


@pytest.mark.parametrize(
    "machine",
    [{}, {"driver": "570.86.10", "cuda": "12.8", "wheel": 12}, {"driver": "535.104.05", "cuda": "13.0"}],
    ids=["new driver", "older wheel", "compatibility package"],
)
def test_what_can_work_runs_in_bfloat16(resolve_on, machine):
    config = resolve_on(**machine)
    assert config.model.dtype == config.rollout.dtype == "bfloat16"


def test_without_bfloat16_auto_means_float32(resolve_on, caplog):
    config = resolve_on(capability="7.5")
    assert config.model.dtype == config.rollout.dtype == "float32" and "uses float32" in caplog.text


@pytest.mark.parametrize("key", ["model.dtype", "rollout.dtype"])
def test_without_bfloat16_asking_for_it_is_refused(resolve_on, key):
    with pytest.raises(UserError, match=f"capability 7.5, .* Give --{key} float32"):
        resolve_on({key: "bfloat16"}, capability="7.5")


def test_a_card_that_the_wheel_has_no_kernels_for_is_refused(resolve_on):
    with pytest.raises(UserError, match=r"capability 7.0, .* builds for CUDA 12"):
        resolve_on(capability="7.0")
    assert resolve_on(capability="7.0", wheel=12).model.dtype == "float32"


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "which is no program"), ("echo 'fatal error: Python.h: No such file' >&2; exit 1", "Python.h: No such")],
)
def test_a_node_that_cannot_compile_is_refused(resolve_on, tmp_path, monkeypatch, script, cause):
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    if script:
        write_program(tmp_path / "cc", script)
    with pytest.raises(UserError, match=f"cannot build Triton's launcher.*{cause}.*gcc and python3"):
        resolve_on()


def test_the_wheels_cuda_version_is_read_as_torch_gives_it():
    import torch

    assert gpus._torch_cuda() == int((torch.version.cuda or "13").partition(".")[0])


def test_the_gpus_that_are_listed_count_though_nvidia_smi_fails(tmp_path, monkeypatch):
    write_program(tmp_path / "nvidia-smi", "echo 'GPU 0: H100 (UUID: GPU-a)'; echo 'Unable to find GPU 1'; exit 15")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delitem(sys.modules, "ray", raising=False)  # or a cluster of other tests would be asked
    assert available_resources().gpus == (1,)
