"""FDAC: the target contrasts its latent features with the source models', and matches the sources' prototypes.

"Model-Contrastive Federated Domain Adaptation". See docs/explanation/fdac.md, which maps its equations to this code.
"""

from typing import Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    AdaptationClient,
    AdaptationMethod,
    Batch,
    CosineNet,
    MethodOptions,
    Setup,
    Trunk,
    UserError,
    to_device,
)
from fedshift.strategies.adaptation import fdac_losses as losses
from fedshift.strategies.adaptation.parts import mlp
from fedshift.strategies.adaptation.vote import Mix, knowledge_vote, vote_loss

_RELEASED_WEIGHTS = {"lambda1": 0.05, "lambda2": 0.001, "lambda-t": 0.1}


class Options(MethodOptions):
    variant: Literal["paper", "released"] = "paper"
    lambda1: float = Field(1.0, ge=0)
    lambda2: float = Field(1.0, ge=0)
    lambda_t: float = Field(1.0, ge=0)
    tau: float = Field(0.07, gt=0)
    gate: float = Field(0.85, ge=0, le=1)
    blocks: str = Field("late", pattern=r"^(early|late|random|all|\d+(, ?\d+)*)$")
    augmentation: Literal["domain", "mixup", "ssrt", "ssrt-original"] = "domain"

    @field_validator("blocks", mode="before")
    @classmethod
    def _numbers_as_text(cls, value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    @model_validator(mode="before")
    @classmethod
    def _weights_of_the_variant(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = {key.replace("_", "-"): value for key, value in values.items()}
        return _RELEASED_WEIGHTS | given if given.get("variant") == "released" else given

    @model_validator(mode="after")
    def _released_has_one_augmentation(self) -> Self:
        if self.variant == "released" and self.augmentation != "domain":
            raise ValueError(f"augmentation={self.augmentation} needs variant=paper")
        return self


def candidate_blocks(choice: str, trunk: Trunk) -> list[int]:
    """Places in `trunk.hidden`, where 1 is the first trainable block. Frozen blocks are alike in every model."""
    count = len(trunk.blocks)
    frozen = trunk.frozen_blocks
    if not count:
        raise UserError(
            "Domain augmentation needs a trainable block. Raise trainable-blocks or added-blocks, or set lambda1=0."
        )
    if choice[0].isdigit():
        places = sorted({int(number) - frozen for number in choice.split(",")})
        if not 1 <= places[0] <= places[-1] <= count:
            raise UserError(f"blocks={choice}, but the trainable blocks are {frozen + 1} to {frozen + count}.")
        if not trunk.has_one_width and places != [count]:
            raise UserError(
                f"blocks={choice}, but without a plain transformer only the last block ({frozen + count}) can be used."
            )
        return places
    if not trunk.has_one_width:
        if choice != "late":
            raise UserError(
                f"blocks={choice} needs a plain transformer. On other backbones, only the last block is used."
            )
        return [count]
    places = list(range(1, count + 1))
    middle = max(count // 2 - 1, 0)
    return {"early": places[: middle or 1], "late": places[middle:]}.get(choice, places)


class Network(CosineNet):
    def __init__(self, trunk: Trunk, classes: int) -> None:
        super().__init__(trunk, classes)
        self.projector = mlp(trunk.width, trunk.width, hidden=trunk.width)

    def project(self, vectors: Tensor) -> Tensor:
        return F.normalize(self.projector(vectors), dim=-1)

    def trace(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the hidden states behind them."""
        states = self.trunk.hidden(x)
        return self.classify(self.trunk.pool(states[-1])), states


class FDACClient(AdaptationClient[Options, Network]):
    def target_loss(self, batch: Batch) -> Tensor:
        """Eq. 7."""
        options = self.options
        released = self.options.variant == "released"
        source_logits, source_states = zip(*(t.trace(batch.x) for t in self.teachers.values()), strict=True)
        vote = knowledge_vote(self.debiased(torch.stack(source_logits)).softmax(2), options.gate)
        mix = Mix.draw(batch.x, 2.0, per_image=True) if released else None
        logits, states = self.model.trace(batch.x if mix is None else mix(batch.x))

        loss = options.lambda_t * vote_loss(logits, vote, mix)
        if options.lambda2:
            labels = vote.labels if mix is None else mix.dominant(vote.labels)
            loss = loss + options.lambda2 * self.semantic_matching(states[-1], labels)
        if not options.lambda1:
            return loss
        if options.augmentation == "mixup":
            mix = Mix.draw(batch.x, 0.2, per_image=False)
            return loss + options.lambda1 * losses.mixup_loss(self.model(mix(batch.x)), mix(logits.softmax(1)))
        if options.augmentation != "domain":
            return loss + options.lambda1 * self.ssrt(logits, states)
        if released:  # The authors' code mixes afresh for this loss.
            x = Mix.draw(batch.x, 2.0, per_image=True)(batch.x)
            states, *others = (model.trunk.hidden(x) for model in (self.model, *self.teachers.values()))
            source_states = tuple(others)
        return loss + options.lambda1 * self.domain_augmentation([states, *source_states])

    def domain_augmentation(self, states: list[list[Tensor]]) -> Tensor:
        """`states` are the target's and then each source's. The target's projector serves them all."""
        trunk = self.model.trunk
        released = self.options.variant == "released"
        places = candidate_blocks(self.options.blocks, trunk)
        if self.options.blocks == "random":
            places = [_one_of(places)]
        views = [
            self.model.project(torch.stack([trunk.patch_mean(each[place]) for each in states])) for place in places
        ]
        per_block = torch.stack([losses.domain_augmentation_loss(view, self.options.tau, released) for view in views])
        return per_block.sum() if released else per_block.mean()

    def semantic_matching(self, state: Tensor, labels: Tensor) -> Tensor:
        trunk, tau = self.model.trunk, self.options.tau
        z = self.model.project(trunk.patch_mean(trunk.norm(state)))
        prototypes = self.model.project(torch.cat([teacher.prototypes for teacher in self.teachers.values()]))
        classes = torch.arange(len(self.setup.classes), device=self.device).repeat(len(self.teachers))
        if self.options.variant == "released":
            return losses.supervised_contrast(torch.cat([z, prototypes]), torch.cat([labels, classes]), tau)
        return losses.semantic_matching_loss(z, labels, prototypes, classes, tau)

    def ssrt(self, logits: Tensor, states: list[Tensor]) -> Tensor:
        """Perturb the input of block 0, 4 or 8, counted from 0. If all are frozen, the first trainable one's."""
        trunk = self.model.trunk
        original = self.options.augmentation == "ssrt-original"
        places = [number - trunk.frozen_blocks for number in (0, 4, 8)]
        start = _one_of([place for place in places if 0 <= place < len(trunk.blocks)] or [0])
        partner = to_device(torch.randperm(len(logits)), self.device)
        moved = losses.offset_tokens(states[start], partner, -0.3 if original else 1.0)
        perturbed = self.model.classify(trunk.finish(moved, start))
        if not original:
            return losses.divergence_loss(logits, perturbed)
        reference, other = (logits, perturbed) if torch.rand(()) < 0.5 else (perturbed, logits)
        return losses.divergence_loss(reference, other, threshold=0.4)


def _one_of(places: list[int]) -> int:
    return places[int(torch.randint(len(places), ()))]


class FDAC(AdaptationMethod):
    """Knowledge vote, latent domain augmentation and prototype matching."""

    name = "fdac"
    mixed_precision = True
    options = Options
    presets = {f"{preset}/domainnet": {"lambda1": 0.2, "lambda2": 0.5} for preset in ("cpu", "paper")}
    client = FDACClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        if setup.options.lambda1 and setup.options.augmentation == "domain":
            trunk.require("blocks")
            candidate_blocks(setup.options.blocks, trunk)  # A bad choice is refused before any training.
        return Network(trunk, len(setup.classes))
