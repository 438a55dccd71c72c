"""An agent on the official OpenAI client: it asks, then has the model check its own answer."""

from openai import AsyncOpenAI

import rayrl
from rayrl.rewards import math_answer


async def run(base_url, api_key, model, prompt, answer):
    # With no timeout, since a call may wait for a whole training step.
    async with AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None) as client:
        messages = []
        for question in (prompt, "Check that, and give the number alone."):
            messages.append({"role": "user", "content": question})
            reply = await client.chat.completions.create(model=model, messages=messages)
            messages.append(reply.choices[0].message)
    return math_answer(completion=messages[-1].content, answer=answer)


def main(overrides=None):
    config = rayrl.load_config("quickstart", {"output_dir": "runs/agent_endpoint", "max_steps": 15} | (overrides or {}))
    result = rayrl.train(config, agent=run)
    print(f"Accuracy: {result.initial_metrics['eval/accuracy']:.1%} -> {result.metrics['eval/accuracy']:.1%}")
    return result


if __name__ == "__main__":
    main()
