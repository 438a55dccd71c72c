"""One measured run of TRL's tool loop on the task of `benchmarks.slow_tools`, for `harness.run_module`."""

import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.harness import serve

RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|assistant|>",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "</s>"},
    },
}


def tool_trainer(
    model: str,
    tokenizer: Any,
    folder: Path,
    rows: list,
    rewards: list,
    episodes: int,
    steps: int,
    turns: int,
    **more: Any,
) -> GRPOTrainer:
    tokenizer.response_template, tokenizer.padding_side = RESPONSE_TEMPLATE, "left"
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        max_steps=steps,
        learning_rate=1e-6,
        num_generations=8,
        per_device_train_batch_size=min(episodes, 32),
        gradient_accumulation_steps=max(1, episodes // 32),
        max_completion_length=400,
        max_tool_calling_iterations=turns - 1,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    return GRPOTrainer(model, rewards, config, Dataset.from_list(rows), processing_class=tokenizer, **more)


def measure(folder: Path, started: float, options: dict[str, Any]) -> dict[str, Any]:
    from benchmarks import slow_tools as task

    steps = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.time()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps.append({"time/step": time.time() - self.start, **task.sleeps_since(self.start, folder)})

    model, environment = options["model"], task.environment(options["tool"], folder)
    arguments = folder, task.ROWS, [], task.NUM_EPISODES, options["steps"], task.NUM_CALLS + 1
    tool_trainer(
        model, AutoTokenizer.from_pretrained(model), *arguments, environment_factory=environment, callbacks=[Clock()]
    ).train()
    return {"steps": steps}


if __name__ == "__main__":
    serve(measure)
