"""Settles whether a run shows its model images, and refuses what could not see them."""

from rayrl.algorithms.auxiliary import TEACHER
from rayrl.algorithms.objective import Objective
from rayrl.config import Config, Settings
from rayrl.data import Data
from rayrl.errors import UserError
from rayrl.models.layers import meta_model
from rayrl.models.source import load_model_config
from rayrl.models.vision import Vision, has_tower
from rayrl.rewards import RewardSpec


def vision_settings(config: Config, data: Data) -> Settings:
    """Turns the model's vision tower off if the run has no images."""
    is_unused = not data.chat.vision and has_tower(load_model_config(config.model))
    return {"model.vision_tower": "off"} if is_unused else {}


def check_image_readers(config: Config, objective: Objective | None, rewards: RewardSpec | None, data: Data) -> None:
    """Refuses an auxiliary model or a reward that could not see the run's images. `objective` is None if the model is
    only evaluated."""
    if not (vision := data.chat.vision):
        return
    ours = vision.processor.image_processor.to_dict()
    for auxiliary in (each for each in objective.auxiliary if each.option) if objective else ():
        model = config.model_of(auxiliary)
        theirs = Vision.of(model, config.data)
        if not theirs or theirs.processor.image_processor.to_dict() != ours:
            problem = f"{model.name} does not read images as {config.model.name} does"
        elif auxiliary is TEACHER and config.teacher.num_actors:
            problem = "a teacher sees images only beside the learners, with teacher.num_actors 0"
        elif not hasattr(meta_model(model, auxiliary.head).base_model, "get_image_features"):
            problem = f"transformers cannot give {model.name} a `score` head and keep its vision tower"
        else:
            continue
        raise UserError(f"{auxiliary.option}: {problem}. For text alone, give --model.vision_tower off.")
    readers = _text_readers(config, rewards, trains=objective is not None) if rewards else []
    if readers and not config.reward.without_images:
        raise UserError(
            f"The reward {readers[0]} reads only text, so it would score answers about images that it has not seen. "
            "If it needs none, give --reward.without_images true. If the run has none, give --model.vision_tower off."
        )


def _text_readers(config: Config, rewards: RewardSpec, trains: bool) -> list[str]:
    """The names of the reward model, the server and the judge, as far as they are used and read the prompt."""
    readers = {"http"} | ({"reward_model"} if config.reward.model_input == "conversation" else set())
    return [each.name for each in rewards.rewards if each.name in readers or (trains and each.style == "judge")]
