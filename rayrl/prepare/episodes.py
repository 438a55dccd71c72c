"""What tools, an environment or an agent settle about a run."""

from dataclasses import replace
from typing import Any

from rayrl.agents.calls import choose_parser
from rayrl.agents.spec import AgentSpec
from rayrl.config import Config
from rayrl.config.schema import with_options
from rayrl.data.shapes import Kind
from rayrl.errors import UserError
from rayrl.models.chat import Chat
from rayrl.rewards import RewardSpec

NUM_BLANK_ROWS = 1024


def with_episodes(config: Config, agent: AgentSpec | None) -> Config:
    """An environment or agent brings its own score, so the default reward does not apply."""
    if agent and agent.form != "tools" and "functions" not in config.reward.model_fields_set:
        return with_options(config, reward={"functions": ()})
    return config


def ready_to_run(agent: AgentSpec, config: Config, rewards: RewardSpec, chat: Chat) -> AgentSpec:
    name = config.agent.tool_parser
    try:
        parser = choose_parser(chat, name, agent.may_call_tools)
    except UserError:
        if name or agent.form != "agent":  # an agent may never ask for tools
            raise
        parser = agent.tool_parser
    return replace(agent, config=config, rewards=rewards.where(in_episode=True), tool_parser=parser)


def kind_of_rows(agent: AgentSpec | None) -> Kind:
    return "task" if agent and agent.form != "tools" else "prompt"


def rows_for(config: Config, agent: AgentSpec | None, dataset: Any) -> Any:
    """An environment or agent that makes up its own tasks needs no data."""
    if dataset is not None or config.data.path or kind_of_rows(agent) != "task" or not config.max_steps:
        return dataset
    return [{}] * NUM_BLANK_ROWS
