"""KD3A: the target learns from a vote of the sources, which are then weighted by what they add to the vote.

Feng et al., "KD3A: Unsupervised Multi-Source Decentralized Domain Adaptation via Knowledge Distillation", ICML 2021.
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from fedshift.common.method import (
    OWN_WEIGHTS,
    AdaptationClient,
    AdaptationMethod,
    AdaptationServer,
    Batch,
    LinearNet,
    MethodOptions,
    Sent,
    Setup,
    Stage,
    Tensors,
    Trunk,
    Update,
    average,
    select,
)
from fedshift.strategies.adaptation.focus import consensus_focus
from fedshift.strategies.adaptation.vote import Mix, knowledge_vote, vote_loss


class Options(MethodOptions):
    gate_start: float = Field(0.9, ge=0, le=1)
    gate_end: float = Field(0.95, ge=0, le=1)
    mixup: bool = True
    exact_sources: int = Field(8, ge=0)


def domain_shares(focus: Tensor, agreement: Tensor) -> Tensor:
    """The weights of the sources, then the target's. `agreement` is the mean mask."""
    target = agreement / (len(focus) + 1)
    sources = focus / focus.sum() if focus.sum() > 0 else torch.full_like(focus, 1 / len(focus))
    return torch.cat([(1 - target) * sources, target[None]])


class KD3AClient(AdaptationClient[Options]):
    @property
    def gate(self) -> float:
        progress = (self.turn.round - 1) / max(self.settings.rounds - 1, 1)
        return self.options.gate_start + (self.options.gate_end - self.options.gate_start) * progress

    def train(self) -> Update:
        """The global model has the target's classifier. Each source keeps its own."""
        if "head" in self.state:
            self.model.head.load_state_dict(self.state["head"])
        self.fit(self.loss)
        self.state["head"] = self.model.head.state_dict()
        return self.update()

    def adapt(self) -> Update:
        self.seen: list[Tensor] = []
        super().adapt()
        probabilities = torch.cat(self.seen, dim=1)
        agreement = knowledge_vote(probabilities, self.gate).mask.float().mean()
        focus = consensus_focus(probabilities, self.gate, self.options.exact_sources)
        return self.update(consensus={"focus": focus, "agreement": agreement})

    def target_loss(self, batch: Batch) -> Tensor:
        self.seen.append(
            self.debiased(torch.stack([teacher(batch.x) for teacher in self.teachers.values()])).softmax(2)
        )
        mix = Mix.draw(batch.x, 2.0, per_image=False) if self.options.mixup else None
        logits = self.model(batch.x if mix is None else mix(batch.x))
        return vote_loss(logits, knowledge_vote(self.seen[-1], self.gate), mix)


def _like_consensus(server: AdaptationServer, client: str) -> Tensors:
    return {"focus": torch.empty(len(server.source_updates)), "agreement": torch.empty(())}


class KD3AServer(AdaptationServer):
    consensus = Sent("one Shapley value per source, and the share of images that passed the gate", like=_like_consensus)
    declared_stages = (
        Stage("train", "sources", returns=OWN_WEIGHTS),
        Stage("adapt", "target", returns=OWN_WEIGHTS | {"consensus": consensus}),
    )

    def merge(self, sources: list[Update], target: Update) -> Tensors:
        """BatchNorm statistics are averaged with the rest, which is all that the authors' BatchNorm MMD does."""
        updates = [*sources, target]
        consensus = target.records["consensus"]
        shares = self.state.setdefault("shares", {})
        for update, share in zip(updates, domain_shares(consensus["focus"], consensus["agreement"]), strict=True):
            shares[update.client] = 0.9 * shares[update.client] + 0.1 * share if update.client in shares else share
        trunks = [select(update.weights, "trunk.") for update in updates]
        return target.weights | average(trunks, [float(shares[update.client]) for update in updates])


class KD3A(AdaptationMethod):
    """Knowledge vote, with sources weighted by consensus focus."""

    name = "kd3a"
    mixed_precision = True
    options = Options
    presets = {f"{preset}/domainnet": {"gate-start": 0.8} for preset in ("cpu", "paper")}
    server = KD3AServer
    client = KD3AClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return LinearNet(trunk, len(setup.classes))
