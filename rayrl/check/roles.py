"""Checks the teacher, the critic, and a model that is to give scores."""

from typing import Any

from rayrl.algorithms.critic import CRITIC
from rayrl.algorithms.objective import Objective
from rayrl.algorithms.roles import TEACHER
from rayrl.config import Config
from rayrl.config.model import ModelConfig
from rayrl.errors import UserError
from rayrl.models.layers import blank_model, has_own_scorer, is_classifier
from rayrl.models.source import load_shape, load_tokenizer
from rayrl.notices import logger


def check_roles(config: Config, objective: Objective, tokenizer: Any) -> None:
    if objective.head == "number":
        _check_head(config.model)
        if not has_own_scorer(load_shape(config.model)):
            raise UserError(f"model.name: transformers has no class for a reward model made from {config.model.name}.")
    names = {role.name for role in objective.roles}
    for section, remedy in (("teacher", "--algo distill or loss.distill_coeff"), ("critic", "--algo ppo")):
        if getattr(config, section).name and section not in names:
            logger.warning(f"{section}.name has no effect without {remedy}.")
    if TEACHER in objective.roles:
        _check_teacher(config)
    if CRITIC in objective.roles and config.critic.warmup_steps >= (config.max_steps or float("inf")):
        logger.warning("critic.warmup_steps takes up all of max_steps, so the policy is never trained.")
    for role in (role for role in objective.roles if role.option):
        model = config.model_of(role)
        try:
            if model != config.model:
                _check_reads_the_same(model, config, tokenizer, role is TEACHER and config.teacher.num_actors > 0)
            (_check_head if role.head == "number" else check_writes)(model)
        except UserError as error:
            raise UserError(f"{role.option}: {str(error).removeprefix('model.name: ')}") from None


def check_writes(model: ModelConfig) -> None:
    """With tied embeddings a reward model would load as a language model, and write nonsense."""
    if is_classifier(load_shape(model)):
        raise UserError(
            f"model.name: {model.name} gives scores, and writes no text. Give it as reward.model or critic.name; "
            "`rayrl train --algo reward_model` evaluates it on data.eval_path."
        )


def _check_teacher(config: Config) -> None:
    if not config.teacher.name:
        raise UserError("Distillation needs a teacher: set teacher.name.")
    if config.teacher.num_actors and config.sampling.temperature != 1:
        raise UserError(
            "An engine scores given tokens at temperature 1 only, and the teacher's must be the policy's. Set "
            "sampling.temperature to 1, or teacher.num_actors to 0."
        )


def _check_reads_the_same(model: ModelConfig, config: Config, ours: Any, on_engines: bool) -> None:
    """It gets the policy's token ids, so each must mean the same to it."""
    theirs, shape = load_tokenizer(model).get_vocab(), load_shape(model)
    if differing := [(id, token) for token, id in ours.get_vocab().items() if theirs.get(token) != id]:
        id, token = min(differing)
        raise UserError(
            f"{model.name} has another tokenizer than {config.model.name}: {len(differing):,} tokens differ, such as "
            f"{token!r}, which is {id} to the policy and {theirs.get(token, 'unknown')} to it. It reads the policy's "
            "token ids, so its output would mean nothing. Use a model of the same family."
        )
    if getattr(shape, "quantization_config", None) and not on_engines:
        raise UserError(f"the learners cannot load {model.name}, whose weights are quantised.")
    own, policy = shape.get_text_config(), load_shape(config.model).get_text_config()
    if own.vocab_size < policy.vocab_size:
        raise UserError(f"{model.name} has {own.vocab_size} embeddings, and the policy can sample {policy.vocab_size}.")
    length = config.longest_rollout + on_engines  # an engine writes one more token
    if length > (positions := getattr(own, "max_position_embeddings", None) or length):
        raise UserError(
            f"{model.name} reads at most {positions} tokens, and a prompt with its completion may need {length}."
        )


def _check_head(model: ModelConfig) -> None:
    if is_classifier(shape := load_shape(model)) and shape.num_labels != 1:
        raise UserError(f"model.name: {model.name} has {shape.num_labels} outputs, and must have one.")
    if not hasattr(getattr(blank_model(model, "number"), "score", None), "weight"):
        raise UserError(f"model.name: {model.name} must be a decoder, which transformers can give a `score` head.")
