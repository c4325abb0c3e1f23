"""The quick ways to copy a model and to check its weights give what the plain ways would."""

import math

import pytest
import torch
from torch import nn

from fedshift.common.method.weights import copy_of
from fedshift.common.protocol.records import all_finite
from tests.support.helpers import same


def test_a_copy_shares_nothing_with_its_model_and_keeps_its_hooks_and_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    twin = copy_of(model)
    x = torch.ones(1, 2)
    expected = model(x)
    assert same(model.state_dict(), twin.state_dict())
    assert torch.equal(twin(x), expected)
    assert twin[0].weight is twin[1].weight is not model[0].weight

    twin[1].register_forward_hook(lambda module, inputs, output: 0 * output)
    twin[1].register_buffer("extra", x)
    assert torch.equal(model(x), expected)
    assert "1.extra" not in model.state_dict()


@pytest.mark.parametrize(
    ("values", "is_finite"),
    [
        ([], True),
        ([3e38, 3e38], True),  # Their sum overflows.
        ([2**62, 2**62, 2**62], True),
        ([True], True),
        ([1.0, math.nan], False),
        ([1.0, -math.inf], False),
        ([math.inf, -math.inf], False),
    ],
)
def test_all_finite(values, is_finite):
    assert all_finite({"record": {"fine": torch.ones(2), "tested": torch.tensor(values)}}) == is_finite
