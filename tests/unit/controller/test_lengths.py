"""The engines' context and the learners' longest sequence follow the data and the model."""

import pytest

from rayrl import UserError, load_config
from rayrl.prepare.preflight import prepare
from tests.tiny import save_tiny_model

CONTEXT = 20_000
FRAME = 4  # the tokens that the tiny model's template puts around a prompt


@pytest.fixture(scope="module")
def ready(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("long") / "model", max_position_embeddings=CONTEXT)

    def ready(lengths, options=None, as_stream=False, **given):
        rows = [{"prompt": "x" * length, "answer": "1"} for length in lengths]
        config = load_config(None, {"model.name": model, "rollout.engine": "transformers", **(options or {})})
        return prepare(config, starts_here=False, dataset=(lambda: iter(rows)) if as_stream else rows, **given)

    return ready


def test_the_context_is_the_longest_prompt_and_its_completion(ready):
    found = ready([10, 3000], {"sampling.max_new_tokens": 100})
    assert found.config.longest_rollout == 3000 + FRAME + 100
    assert found.recorded.data.max_prompt_tokens is None


def test_a_limit_that_was_given_is_recorded_and_evaluation_may_pass_it(ready):
    found = ready([10], {"data.max_prompt_tokens": 50}, eval_dataset=[{"prompt": "y" * 700, "answer": "1"}])
    assert (found.recorded.data.max_prompt_tokens, found.config.longest_prompt) == (50, 700 + FRAME)


@pytest.mark.parametrize(("longest", "context"), [(10, 2 * (10 + FRAME) + 8192 + 512), (9000, CONTEXT)])
def test_a_stream_gets_headroom_within_the_models_context(ready, longest, context):
    assert ready([longest], as_stream=True).config.longest_rollout == context


def test_sft_plans_for_the_longest_row_or_the_cut(ready):
    assert ready([10, 3000], {"algo": "sft"}).config.longest_sequence == 3000 + FRAME + 2
    assert ready([10, 3000], {"algo": "sft", "data.max_tokens": 3005}).config.longest_sequence == 3005


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"sampling.max_new_tokens": 6000},
            r"2 of 3 rows.* no room for sampling\.max_new_tokens \(6,000\) in the 20,000",
        ),
        ({"eval.max_new_tokens": 6000}, r"no room for eval\.max_new_tokens"),
        ({"rollout.engine_kwargs.max_model_len": 900}, r"900 tokens that an engine with this rollout\.engine_kwargs"),
        ({"sampling.max_new_tokens": CONTEXT}, r"sampling\.max_new_tokens is 20,000, but"),
    ],
)
def test_prompts_that_leave_no_room_are_refused_with_the_option(ready, options, message):
    with pytest.raises(UserError, match=message):
        ready([10, 15_000, 15_000], options)


def test_headroom_stops_where_another_model_of_the_run_would_refuse_it(ready, tmp_path):
    critic = save_tiny_model(tmp_path / "critic", max_position_embeddings=2000)
    assert ready([10], {"algo": "ppo", "critic.name": critic}, as_stream=True).config.longest_rollout == 2000


class Game:
    def step(self, action):
        return "", 1.0, True


@pytest.mark.parametrize("longest", [10, 19_000])
@pytest.mark.parametrize("options", [{}, {"agent.max_turns": 1}, {"agent.max_tokens": 300}])
def test_an_episode_has_room_for_its_first_prompt_within_the_context(ready, longest, options):
    config = ready([longest], options, environment=Game).config
    assert longest + FRAME + 300 <= config.longest_rollout <= CONTEXT
    assert config.longest_prompt >= min(longest + 8192, CONTEXT - config.agent.max_tokens)
