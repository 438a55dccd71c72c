"""Settles whether a run shows its model pictures, and refuses what could not see them."""

import logging

from rayrl.algorithms.objective import Objective
from rayrl.algorithms.roles import TEACHER
from rayrl.config import Config
from rayrl.config.schema import with_options
from rayrl.data import Data
from rayrl.errors import UserError
from rayrl.models.layers import blank_model
from rayrl.models.vision import FAMILIES, Vision

logger = logging.getLogger("rayrl")


def with_tower_settled(config: Config, objective: Objective | None, data: Data, has_episodes: bool) -> Config:
    """`objective` is None if the model is only evaluated. A stream or an episode may bring a picture at any time."""
    if not (vision := data.chat.vision):
        return config
    may_have = has_episodes or bool(data.train and data.train.has_stream) or config.model.vision_tower != "auto"
    is_scorer = objective and objective.head == "number"
    if not (data.has_images or (may_have and vision.family in FAMILIES and not is_scorer)):
        return with_options(config, model={"vision_tower": "off"})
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
    if config.reward.model or config.reward.judge:
        logger.warning("A reward model or judge reads the text alone, without the images.")
    return config
