import pytest
import torch

from rayrl.actors.engines.categorical import WIDTH, draw


def seeded(seeds):
    return {row: torch.Generator().manual_seed(seed) for row, seed in enumerate(seeds)}


@pytest.mark.parametrize("vocabulary", [2 * WIDTH, 2 * WIDTH + 40])
def test_tokens_come_as_often_as_their_probabilities_say(vocabulary):
    torch.manual_seed(0)
    logits = torch.randn(vocabulary) / 2 + torch.linspace(0, 2, vocabulary)
    logits[::7] = -torch.inf
    counts = draw(logits.log_softmax(0).expand(20_000, -1), {}).bincount(minlength=vocabulary)
    expected, possible = logits.softmax(0) * 20_000, logits.isfinite()
    assert len(counts) == vocabulary and not counts[~possible].any()
    chi_square, freedom = ((counts - expected) ** 2 / expected)[possible].sum(), possible.sum() - 1
    assert abs(chi_square - freedom) < 4 * (2 * freedom) ** 0.5


def test_a_seed_gives_its_token_in_any_batch_and_through_rounding_errors():
    torch.manual_seed(0)
    logits = torch.randn(200, 20_000)
    tokens = draw(logits.log_softmax(1), seeded(range(200)))
    rounded = (logits + 1e-4 * torch.randn_like(logits)).log_softmax(1)
    assert torch.equal(draw(rounded[100:], seeded(range(100, 200))), tokens[100:])
    assert not torch.equal(draw(rounded[100:], seeded(range(100))), tokens[100:])
