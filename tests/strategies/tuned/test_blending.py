import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fedshift.strategies.tuned.blending import (
    CANDIDATES,
    FROZEN_ONLY,
    blended,
    candidate_losses,
    clearly_best,
    image_weights,
    likeliest,
)

ALL = torch.ones(3, dtype=torch.bool)


def logits(seed, labels, lead):
    """Those of a calibrated head: the true class leads by this many standard deviations."""
    noise = torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(seed))
    return lead * (noise + lead * F.one_hot(labels, 3))


def test_known_classes_trade_probability_and_an_unknown_one_keeps_its_own():
    frozen = torch.tensor([[0.25, 0.25, 0.5]]).log()
    expert = torch.tensor([[math.log(9), 0, -1e4]])
    found = blended(frozen, expert, torch.tensor([1, 0.5]), torch.tensor([True, True, False]))
    torch.testing.assert_close(found.softmax(1), torch.tensor([[3 / 8, 1 / 8, 1 / 2]]))


@given(st.integers(0, 1000), st.lists(st.booleans(), min_size=3, max_size=3).filter(any))
def test_without_the_expert_the_logits_are_the_frozen_heads(seed, knows):
    frozen, expert = 5 * torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(blended(frozen, expert, FROZEN_ONLY, torch.tensor(knows)), frozen, atol=1e-5, rtol=0)


def test_the_candidates_losses_differ_as_the_blended_models_do():
    labels = torch.tensor([0, 1, 2, 1])
    frozen, expert, knows = logits(0, labels, 1), logits(1, labels, 2), torch.tensor([True, True, False])
    each = [F.cross_entropy(blended(frozen, expert, blend, knows), labels, reduction="none") for blend in CANDIDATES]
    expected = torch.stack(each, dim=1)
    torch.testing.assert_close(candidate_losses(frozen, expert, labels, knows), expected - expected.mean(1, True))


def chosen_for(expert_of, images=600):
    labels = torch.arange(images) % 3
    return likeliest(candidate_losses(logits(0, labels, 1), expert_of(labels), labels, ALL).sum(0).expand(2, -1))


def test_two_independent_calibrated_heads_both_count_in_full():
    assert chosen_for(lambda labels: logits(1, labels, 1)).tolist() == pytest.approx([1, 1], abs=0.25)


@pytest.mark.parametrize("seed", range(1, 6))
def test_an_expert_that_only_guesses_is_not_used(seed):
    guesses = torch.randint(3, (600,), generator=torch.Generator().manual_seed(seed))
    assert chosen_for(lambda labels: logits(seed, guesses, 2)).equal(FROZEN_ONLY)


def test_the_ratio_follows_the_weighted_losses_and_the_size_the_plain_ones():
    def best_at(blend):
        return 1e3 * (CANDIDATES.clamp(min=1e-3) / torch.tensor(blend)).log().square().sum(1).double()

    found = likeliest(torch.stack([best_at([0.25, 0.5]), best_at([1.0, 0.5])]))
    assert found.tolist() == pytest.approx([0.5, 1], abs=1e-3)


def test_without_held_out_images_the_expert_is_not_used():
    assert likeliest(torch.zeros(2, len(CANDIDATES), dtype=torch.float64)).equal(FROZEN_ONLY)


def test_under_noise_the_expert_needs_a_lead_that_noise_does_not_explain():
    losses = torch.zeros(2, len(CANDIDATES))
    losses[:, 20] = -10
    assert clearly_best(losses, noise=3).equal(CANDIDATES[20])
    assert clearly_best(losses, noise=4).equal(FROZEN_ONLY)


def test_balanced_weights_add_up_to_the_effective_number_of_images():
    counts = torch.tensor([90.0, 10.0, 0.0])
    weights, _ = image_weights(counts, balanced=True)
    assert (counts * weights).tolist() == pytest.approx([18, 18, 0])  # Kish's number: 2² / (1/90 + 1/10) = 36
    assert image_weights(counts, balanced=False).tolist() == [[1, 1, 1]] * 2
