"""Gives the model a calculator. The reward reads its last reply."""

from typing import Literal

import rayrl


def calculate(a: float, operator: Literal["+", "-", "*", "/"], b: float) -> float:
    """Works out one step of arithmetic.

    Args:
        a: The first number.
        operator: What to do with the two.
        b: The second number.
    """
    return a / b if operator == "/" else {"+": a + b, "-": a - b, "*": a * b}[operator]


def main(overrides=None):
    options = {"output_dir": "runs/agent_tool", "max_steps": 15, "sampling.max_new_tokens": 64}
    config = rayrl.load_config("quickstart", options | {"agent.max_turns": 3} | (overrides or {}))
    result = rayrl.train(config, tools=[calculate])
    print(f"{result.metrics['agent/tool_calls']:.1f} calls an episode. The model is in {result.final_dir}")
    return result


if __name__ == "__main__":
    main()
