"""Tools and a reward as verl takes them; verl_tools.yaml names the first."""

from dataclasses import dataclass

from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op


@dataclass
class Visit:
    key: str
    num_open: int


class Look(BaseTool):
    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
        self.wanted = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.wanted[instance_id] = kwargs["create_kwargs"]["wanted"]
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        found = parameters["key"] == self.wanted[instance_id]
        kwargs["agent_data"].extra_fields["last"] = Visit(parameters["key"], len(self.wanted))
        return ToolResponse(text=self.config["thing"] if found else "dust"), float(found), {}

    async def release(self, instance_id, **kwargs):
        del self.wanted[instance_id]


@function_tool("count")
def count_letters(word: str) -> dict:
    """Counts a word's letters.

    Args:
        word: Any word.
    """
    return {"letters": len(word)}


def compute_score(data_source, solution_str, ground_truth, extra_info):
    assert "dust" not in solution_str and ("<tool_call>" in solution_str or not extra_info["tool_rewards"])
    assert extra_info.get("last", {"num_open": 1})["num_open"] >= 1
    return {"score": max(extra_info["tool_rewards"], default=0.0), "turns": extra_info["num_turns"]}
