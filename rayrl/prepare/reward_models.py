"""Refuses a reward model or a local judge that cannot be loaded, or cannot read all that the policy does."""

from rayrl.config import Config
from rayrl.errors import UserError
from rayrl.rewards import RewardSpec

from .model import completion_limit


def check_reward_models(config: Config, rewards: RewardSpec, trains: bool, longest_prompt: int | None = None) -> None:
    """Refuses a reward model or a local judge whose context is too short.

    `longest_prompt` is that of the rows that have been read. Lengths are in the policy's tokens; a text that proves
    too long in the model's own fails then, and is never cut.
    """
    styles = {reward.style for reward in rewards.where(in_episode=False).rewards if reward.source is None}
    if not styles:
        return
    from rayrl.rewards.models import LocalModel, ModelJudge, RewardModel

    def check_length(model: LocalModel, length: int, parts: str, remedy: str = "") -> None:
        if length > model.max_length:
            raise UserError(
                f"{model.option}: {model.name} reads at most {model.max_length} tokens, and {parts} is {length}. "
                f"Text is never cut, so use a model with a longer context, or lower those limits{remedy}."
            )

    prompt = config.longest_prompt if longest_prompt is None else longest_prompt
    prompts = f"the longest prompt ({prompt} tokens; see data.max_prompt_tokens)"
    if "simple" in styles:
        model, limit = RewardModel(config.reward, "meta"), completion_limit(config, with_evaluation=True)
        completion = config.longest_rollout - config.longest_prompt
        if config.reward.model_input == "completion":
            check_length(model, completion, limit)
        else:
            remedy = ", or give --reward.model_input completion if it needs no prompt"
            check_length(model, prompt + completion, f"{prompts} + {limit}", remedy)
    if "judge" in styles:
        judge, limit = ModelJudge(config.reward, "meta"), completion_limit(config, with_evaluation=False)
        if trains:  # evaluation asks no judge
            length = judge.num_own_tokens + prompt + 2 * config.longest_completion
            check_length(judge, length, f"its question + {prompts} + 2 x {limit}")
