"""OpenRLHF's agent files: the classes that they import, and an engine for them to call."""

import inspect
import logging
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from rayrl.errors import LimitReached, UserError
from rayrl.images import pixels_of, read_unless_stored
from rayrl.records import Image
from rayrl.rewards.results import Score, read_score

from .protocol import EpisodeResult, Job, RemoteConversation
from .spec import PORTING

STANDS_IN_FOR = ("AgentExecutorBase", "AgentInstanceBase", "MultiTurnAgentExecutor", "init_logger")

init_logger = logging.getLogger


class AgentExecutorBase:
    """Stands in for OpenRLHF's class of this name. A subclass defines `execute`."""


class AgentInstanceBase:
    """Stands in for OpenRLHF's class of this name. A subclass defines `step`."""

    def __init__(self, *_: Any, **__: Any) -> None:
        """Ignores its arguments: subclasses pass on whatever they were given."""

    async def reset(self, states: dict[str, Any], **_: Any) -> dict[str, Any]:
        return states


class MultiTurnAgentExecutor(AgentExecutorBase):
    def __init__(self, agent_instance_cls: Any) -> None:
        self.agent_instance_cls = agent_instance_cls

    async def execute(
        self,
        prompt: str,
        label: Any,
        sampling_params: Any,
        max_length: int,
        hf_tokenizer: Any,
        llm_engine: Any,
        **_: Any,
    ) -> dict[str, Any]:
        """Alternates model calls and steps until the instance is done.
        The feedback writes its own turn markers, so its special tokens are read as such."""
        instance, rewards = self.agent_instance_cls(), llm_engine.turn_rewards
        step: dict[str, Any] = {}
        try:
            text = (await instance.reset({"observation": prompt, "label": label}))["observation"]
            token_ids = hf_tokenizer.encode(text, add_special_tokens=False)
            with suppress(LimitReached):
                while not step.get("done"):
                    action = (await llm_engine.generate(token_ids, sampling_params)).outputs[0]
                    states = {"observation_text": text, "action_text": action.text, "label": label}
                    step = await instance.step(states | {"sampling_params": sampling_params})
                    llm_engine.images += map(read_unless_stored, step.get("environment_images") or ())
                    rewards.append(_number(step["rewards"]))
                    if not isinstance(feedback := step["environment_feedback"] or "", str):
                        raise UserError(f"`environment_feedback` must be text, not {feedback!r:.80}.")
                    feedback = llm_engine.cut(str(feedback))
                    text += action.text + feedback
                    token_ids = token_ids + action.token_ids + hf_tokenizer.encode(feedback, add_special_tokens=False)
                    sampling_params = step.get("sampling_params") or sampling_params
        finally:
            if hasattr(instance, "close") and inspect.isawaitable(closing := instance.close()):
                await closing
        return {"reward": sum(rewards), "scores": step.get("scores"), "extra_logs": step.get("extra_logs")}


class _Engine:
    """All that an executor may use of OpenRLHF's `llm_engine`. What it generates is what is trained on."""

    def __init__(self, conversation: RemoteConversation, episode: EpisodeResult, images: list[Image]) -> None:
        self._conversation, self.turn_rewards, self.cut, self.images = (
            conversation,
            episode.turn_rewards,
            conversation.cut,
            images,
        )

    async def generate(self, token_ids: list[int], sampling_params: Any, multi_modal_data: Any = None, **_: Any) -> Any:
        given = (multi_modal_data or {}).get("image")
        listed = given if isinstance(given, list) else [given]
        images: list[Any] = self.images if given is None else list(map(read_unless_stored, listed))
        names = ("max_tokens", "stop", "temperature", "top_p", "top_k")
        reply = self._conversation.complete(
            list(map(int, token_ids)), {name: getattr(sampling_params, name, None) for name in names}, images
        )
        ids = reply.token_ids.tolist()
        logprobs = [
            {id: SimpleNamespace(logprob=value)} for id, value in zip(ids, reply.logprobs.tolist(), strict=True)
        ]
        output = SimpleNamespace(token_ids=ids, text=reply.text, logprobs=logprobs, finish_reason=reply.finish_reason)
        return SimpleNamespace(outputs=[output], prompt_token_ids=list(token_ids), finished=True)

    def __getattr__(self, name: str) -> Any:
        raise UserError(f"The executor uses `llm_engine.{name}`, which reaches into OpenRLHF's trainer. {PORTING}")


async def run(cls: Any, job: Job, conversation: RemoteConversation, episode: EpisodeResult, tokenizer: Any) -> None:
    """Runs one episode of an OpenRLHF agent. `cls` is the file's `AgentExecutor`, or its `AgentInstanceBase`."""
    executor = cls() if hasattr(cls, "execute") else MultiTurnAgentExecutor(cls)
    arguments = {
        "prompt": conversation.as_text(),
        "label": job.prompt.answer,
        "sampling_params": SimpleNamespace(**job.sampling, logprobs=1, n=1, min_tokens=1),
        "max_length": job.max_length,
        "hf_tokenizer": tokenizer,
        "llm_engine": _Engine(conversation, episode, list(job.prompt.images)),
    }
    if "images" in inspect.signature(executor.execute).parameters:
        arguments["images"] = list(map(pixels_of, job.prompt.images)) or None
    result = await executor.execute(**arguments)
    episode.is_done = True  # unless a limit says otherwise
    if result.get("reward") is None:
        return
    reward = _number(result["reward"])
    logs = {
        name: value.item() if hasattr(value, "item") else value
        for name, value in (result.get("extra_logs") or {}).items()
    }
    score = read_score(logs | {"reward": reward if result.get("scores") is None else _number(result["scores"])})
    assert isinstance(score, Score) and score.value is not None
    episode.score = replace(score, shaping=reward - score.value)  # the filter judges `scores`; `reward` is trained on


def _number(value: Any) -> float:
    score = read_score(value.item() if hasattr(value, "item") else value)
    if not isinstance(score, Score) or score.value is None:
        raise UserError(f"The agent gave {value!r:.80} as a reward or score, which is no finite number.")
    return score.value
