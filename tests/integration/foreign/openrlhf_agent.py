"""An agent file as OpenRLHF's `--train.agent_func_path` takes it."""

import torch
from openrlhf.utils.agent import AgentExecutorBase, AgentInstanceBase, MultiTurnAgentExecutor


class AgentInstance(AgentInstanceBase):
    def __init__(self, *args, **kwargs):
        self.tries = 0

    async def reset(self, states, **kwargs):
        return {"observation": states["observation"]}

    async def step(self, states, **kwargs):
        self.tries += 1
        found = f'"{states["label"]}"' in states["action_text"]
        return {
            "rewards": torch.tensor([1.0 if found else -0.25]),
            "scores": torch.tensor(float(found)),
            "environment_feedback": "<|user|>Again</s><|assistant|>",
            "done": found or self.tries == 3,
            "sampling_params": states["sampling_params"],
            "extra_logs": {"tries": torch.tensor(self.tries)},
        }


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(AgentInstance)


class OwnExecutor(AgentExecutorBase):
    async def execute(self, prompt, label, sampling_params, max_length, hf_tokenizer, llm_engine, images=None):
        ids = hf_tokenizer(prompt, add_special_tokens=False)["input_ids"]
        (output,) = (await llm_engine.generate(ids, sampling_params)).outputs
        logprobs = [by_id[id].logprob for by_id, id in zip(output.logprobs, output.token_ids, strict=True)]
        return {
            "prompt": prompt,
            "label": label,
            "observation_tokens": ids + output.token_ids,
            "action_ranges": [(len(ids), len(ids) + len(logprobs))],
            "rollout_log_probs": [0.0] * len(ids) + logprobs,
            "reward": len(logprobs),
        }
