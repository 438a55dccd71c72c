import pytest

from rayrl.config.reward import RewardConfig
from rayrl.rewards.view import GroupView
from tests.tiny import tiny_model, tiny_tokenizer


def test_a_reward_model_scores_as_on_cpu(device, tmp_path):
    from transformers import AutoModelForSequenceClassification

    from rayrl.rewards.models import RewardModel

    AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    group = GroupView("Q", "Q", None, "train", {}, ["a much longer answer", "b"], [], [], 20)
    models = [RewardModel(RewardConfig(model=str(tmp_path)), kind) for kind in ("cpu", device.kind)]
    on_cpu, on_gpu = ([score.value for score in model.score([group])[0]] for model in models)
    assert on_gpu == pytest.approx(on_cpu, abs=0.05)
