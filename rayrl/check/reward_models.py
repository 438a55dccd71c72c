"""Refuses a reward model or a local judge that cannot be loaded, or cannot read all that the policy does."""

from rayrl.config import Config
from rayrl.errors import UserError
from rayrl.rewards import RewardPlan

from .model import completion_limit


def check_reward_models(config: Config, rewards: RewardPlan, trains: bool) -> None:
    """Lengths are in the policy's tokens. A text that proves too long in the model's own fails, and is never cut."""
    styles = {reward.style for reward in rewards.where(in_episode=False).rewards if reward.source is None}
    if not styles:
        return
    from rayrl.rewards.models import LocalModel, ModelJudge, RewardModel

    def check_length(model: LocalModel, length: int, parts: str, remedy: str = "") -> None:
        if length > model.max_length:
            raise UserError(
                f"{model.option}: {model.name} reads at most {model.max_length} tokens, and {parts} is {length}. "
                f"A score of cut text would mean something else: lower those limits{remedy}."
            )

    if "simple" in styles:
        model, limit = RewardModel(config.reward, "meta"), completion_limit(config, with_evaluation=True)
        if config.reward.model_input == "completion":
            check_length(model, config.longest_rollout - config.longest_prompt, limit)
        else:
            remedy = ", or give --reward.model_input completion if it needs no prompt"
            check_length(model, config.longest_rollout, f"data.max_prompt_tokens + {limit}", remedy)
    if "judge" in styles:
        judge, limit = ModelJudge(config.reward, "meta"), completion_limit(config, with_evaluation=False)
        length = judge.num_own_tokens + config.longest_prompt + 2 * config.longest_completion
        if trains:  # evaluation asks no judge
            check_length(judge, length, f"its question + data.max_prompt_tokens + 2 x {limit}")
