"""Refuses a DeepSpeed file that asks for another update than the options do. rayrl's own optimizer, schedule and
batches are what runs."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rayrl.algorithms import ALGORITHMS
from rayrl.config import Config
from rayrl.config.deepspeed_file import read_deepspeed_file
from rayrl.errors import UserError

OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "sgd": "sgd"}  # DeepSpeed's Adam decouples the decay by default
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
KERNEL_CHOICES = ("torch_adam", "fused", "foreach", "fp32_optimizer_states")  # they change no update


class Setting(NamedTuple):
    key: str  # in the file
    value: Any
    ours: Any  # the value that would describe the run; None if there is none
    options: str  # that decide it


def check_deepspeed_file(config: Config) -> None:
    file = read_deepspeed_file(config.learner)
    settings = (*_optimizer(file, config), *_scheduler(file, config), *_batch(file, config), *_types(file, config))
    for key, value, ours, options in settings:
        if value is not None and not _same(value, ours):
            used = "" if ours is None else f", which here means {ours}"
            raise UserError(
                f"learner.deepspeed_config: {config.learner.deepspeed_config} sets {key} to {value}, but the run "
                f"follows {options}{used}. Make the two agree, or take the key out of the file."
            )


def _optimizer(file: dict[str, Any], config: Config) -> Iterator[Setting]:
    optim, given = config.optim, file.get("optimizer", {})
    yield Setting("gradient_clipping", file.get("gradient_clipping"), optim.max_grad_norm, "optim.max_grad_norm")
    if OPTIMIZERS.get(str(given.get("type", optim.name)).lower()) != optim.name:
        yield Setting("optimizer.type", given["type"], optim.name, "optim.name")
    own = {"lr": optim.lr, "betas": list(optim.betas), "eps": optim.eps, "weight_decay": optim.weight_decay}
    fixed = {"bias_correction": True, "amsgrad": False, "momentum": 0, "nesterov": False, "adam_w_mode": True}
    for key, value in given.get("params", {}).items():
        if key in own:
            yield Setting(f"optimizer.params.{key}", value, own[key], f"optim.{key}")
        elif key not in KERNEL_CHOICES:
            yield Setting(f"optimizer.params.{key}", value, fixed.get(key), "the `optim` options")


def _scheduler(file: dict[str, Any], config: Config) -> Iterator[Setting]:
    optim, given = config.optim, file.get("scheduler", {})
    if "type" in given and SCHEDULES.get(str(given["type"])) != optim.schedule:
        yield Setting("scheduler.type", given["type"], optim.schedule, "optim.schedule")
    learner = config.learner
    num_updates = config.max_steps and config.max_steps * learner.updates_per_step * learner.passes_per_step
    num_warmup = num_updates and round(num_updates * optim.warmup_ratio) if optim.warmup_ratio else 0
    own = {
        "warmup_max_lr": (optim.lr, "optim.lr"),
        "warmup_min_lr": (0, "optim.warmup_ratio"),
        "warmup_min_ratio": (0, "optim.warmup_ratio"),
        "warmup_type": ("linear", "optim.warmup_ratio"),
        "warmup_num_steps": (num_warmup, "optim.warmup_ratio"),
        "total_num_steps": (num_updates, "max_steps"),
        "cos_min_ratio": (optim.min_lr_ratio, "optim.min_lr_ratio"),
        "last_batch_iteration": (-1, "its own checkpoints"),
    }
    for key, value in given.get("params", {}).items():
        yield Setting(f"scheduler.params.{key}", value, *own.get(key, (None, "optim.schedule")))


def _batch(file: dict[str, Any], config: Config) -> Iterator[Setting]:
    """The file's minibatch size: given as such, or as a micro-batch's size times their number."""
    sampling, learner = config.sampling, config.learner
    size = sampling.prompts_per_step * (sampling.group_size if ALGORITHMS[config.algo].online else 1)
    ours, options = size // learner.updates_per_step, "sampling.prompts_per_step and learner.updates_per_step"
    micro, count = file.get("train_micro_batch_size_per_gpu"), file.get("gradient_accumulation_steps")
    if "train_batch_size" in file:
        yield Setting("train_batch_size", file["train_batch_size"], ours, options)
    elif isinstance(micro, int) and isinstance(count, int) and micro * count > 1:  # DeepSpeed's placeholders are 1
        key = "train_micro_batch_size_per_gpu x gradient_accumulation_steps"
        yield Setting(key, micro * count, ours // (learner.num_actors or 1), f"{options}, over learner.num_actors")


def _types(file: dict[str, Any], config: Config) -> Iterator[Setting]:
    yield Setting("fp16.enabled", file.get("fp16", {}).get("enabled"), False, "model.dtype (float32 or bfloat16)")
    dtype = config.model.dtype
    yield Setting("bf16.enabled", file.get("bf16", {}).get("enabled"), dtype != "float32", f"model.dtype ({dtype})")


def _same(value: Any, ours: Any) -> bool:
    if isinstance(value, int | float) and isinstance(ours, int | float):
        return math.isclose(value, ours)
    return bool(value == ours)
