"""What users' scripts depend on. Names may be added here, and never removed."""

import dataclasses
import inspect

import rayrl


def test_exports():
    assert rayrl.__all__ == [
        "Config",
        "RunError",
        "TrainResult",
        "UserError",
        "evaluate",
        "load_config",
        "rewards",
        "train",
    ]
    assert all(getattr(rayrl, name) for name in rayrl.__all__)
    assert rayrl.rewards.math_answer(completion="#### 42", answer="42") == 1.0


def test_signatures():
    def parameters(function):
        return " ".join(inspect.signature(function).parameters)

    episodes = "tools environment agent"
    assert (
        parameters(rayrl.train)
        == f"config rewards dataset eval_dataset judge advantage loss callbacks filter {episodes}"
    )
    assert parameters(rayrl.evaluate) == f"config rewards eval_dataset {episodes}"
    assert parameters(rayrl.load_config) == "name_or_path overrides"
    fields = [field.name for field in dataclasses.fields(rayrl.TrainResult)]
    assert fields == ["final_dir", "metrics", "initial_metrics", "sample", "stopped"]
