"""The `optimizer` setting."""

import copy

import torch

from fedshift.common.method import Turn
from tests.support.helpers import configure, halves, same


def test_adamw_steps_as_pytorchs_does():
    _, client = halves("finetune", {"optimizer": "adamw", "weight-decay": 0.1, "clip-norm": 0})
    twin, batches = copy.deepcopy(client.model), list(client.batches())
    optimizer = torch.optim.AdamW(twin.parameters(), lr=1e-3, weight_decay=0.1)
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(batch.x), batch.y).backward()
        optimizer.step()
    client.fit(client.loss, batches=batches)
    assert same(twin.state_dict(), client.model.state_dict())


def test_adamw_has_a_rate_of_its_own_unless_the_user_chose_one():
    assert [configure(optimizer="adamw", **more).settings.lr for more in ({}, {"lr": 0.2})] == [1e-3, 0.2]
    assert configure(method="pl", optimizer="adamw").settings.target_lr == 1e-3


def test_the_targets_moments_outlast_a_round():
    state = {}
    for number in (1, 2):
        _, target = halves("pl", {"optimizer": "adamw"}, turn=Turn(0, number, "adapt"), labelled=False)
        target.state, target.received = state, {"source/plain": target.model.state_dict()}
        target.adapt()
    assert {int(step) for step in state["adamw/step"].values()} == {4}
