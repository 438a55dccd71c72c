"""Settles whether a run shows its model pictures, and refuses what could not see them."""

from rayrl.algorithms.objective import Objective
from rayrl.algorithms.roles import TEACHER
from rayrl.config import Config
from rayrl.config.schema import with_options
from rayrl.data import Data
from rayrl.errors import UserError
from rayrl.models.layers import blank_model
from rayrl.models.source import load_shape
from rayrl.models.vision import Vision, has_tower
from rayrl.notices import logger
from rayrl.rewards import RewardPlan


def with_tower_settled(config: Config, objective: Objective | None, rewards: RewardPlan | None, data: Data) -> Config:
    """`objective` is None if the model is only evaluated."""
    if not (vision := data.chat.vision):
        return with_options(config, model={"vision_tower": "off"}) if has_tower(load_shape(config.model)) else config
    ours = vision.processor.image_processor.to_dict()
    for role in (role for role in objective.roles if role.option) if objective else ():
        model = config.model_of(role)
        theirs = Vision.of(model, config.data)
        if not theirs or theirs.processor.image_processor.to_dict() != ours:
            problem = f"{model.name} does not read images as {config.model.name} does"
        elif role is TEACHER and config.teacher.num_actors:
            problem = "a teacher sees images only beside the learners, with teacher.num_actors 0"
        elif not hasattr(blank_model(model, role.head).base_model, "get_image_features"):
            problem = f"transformers cannot give {model.name} a `score` head and keep its vision tower"
        else:
            continue
        raise UserError(f"{role.option}: {problem}. For text alone, give --model.vision_tower off.")
    if rewards and (config.reward.model or config.reward.url or any(each.style == "judge" for each in rewards.rewards)):
        logger.warning("A reward model, server or judge reads the text alone, without the images.")
    return config
