"""FedTune's network: a head on frozen features, a backbone that learns, and an expert for each domain."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    ABSENT,
    Layout,
    Limit,
    MethodOptions,
    PairedTrunk,
    Setup,
    Trunk,
    UserError,
    frozen_copy,
    random_crop,
    to_device,
)
from fedshift.strategies.closed_form.network import LOGIT_SCALE, expanded, unit_rows
from fedshift.strategies.tuned.blending import FROZEN_ONLY, blended

_CELLS = 2  # to a side of the grid over which a ResNet10's stages are pooled


class Options(MethodOptions):
    expansion: Annotated[int, Limit(8192)] = Field(0, ge=0, le=8192)
    turns: bool = False
    blend: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"


class Learner(nn.Module):
    """The copy of the backbone that trains, domain after domain, under a classifier that serves only that."""

    class_axes = {"classifier.weight": 0, "classifier.bias": 0}

    def __init__(self, trunk: Trunk, layout: Layout, setup: Setup) -> None:
        super().__init__()
        self.trunk = trunk
        if trunk.is_transformer:  # Its patch embedding has tiny weights, which a few steps of AdamW would ruin.
            trunk.stem.requires_grad_(False)
        self.layout = layout
        self.mirror = setup.settings.mirror
        self.turns = setup.options.turns
        self.classifier = nn.Linear(trunk.width, len(setup.classes))
        nn.init.zeros_(self.classifier.weight)  # A random one would pull a pretrained backbone astray.
        nn.init.zeros_(self.classifier.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layout.copy_input(x)
        if self.training and self.layout.has_pixels:
            x = self._augmented(x)
        return self.classifier(self.trunk(x))

    def _augmented(self, x: Tensor) -> Tensor:
        """The site's cache holds each image as it is, so shifts, mirror images and quarter turns are made here."""
        x = random_crop(x.permute(0, 2, 3, 1), x.shape[-1], flip=self.mirror).permute(0, 3, 1, 2)
        if not self.turns:
            return x
        by_half, by_a_quarter = to_device(torch.rand(2, len(x), 1, 1, 1) < 0.5, x.device)
        x = torch.where(by_half, x.rot90(2, (2, 3)), x)
        return torch.where(by_a_quarter, x.rot90(1, (2, 3)), x)


class Reader:
    """The features that a head is solved on, from a trained copy of the backbone."""

    def __init__(self, trunk: Trunk, layout: Layout, setup: Setup) -> None:
        self._layout = layout
        self._mirror = setup.settings.mirror and layout.has_pixels
        self.by_stage = setup.settings.backbone == "resnet10"
        self.width = trunk.width
        if self.by_stage:
            self.width = self._read(frozen_copy(trunk), torch.zeros(1, *layout.copy_shape)).shape[1]

    def __call__(self, trunk: Trunk, x: Tensor) -> Tensor:
        x = self._layout.copy_input(x)
        views = [x, x.flip(3)] if self._mirror else [x]
        return unit_rows(torch.stack([self._read(trunk, view) for view in views]).mean(0))

    def _read(self, trunk: Trunk, x: Tensor) -> Tensor:
        """A small network's last stage alone says too little, so each of a ResNet10's stages counts equally."""
        if not self.by_stage:
            return trunk(x).float()
        pooled = [F.adaptive_avg_pool2d(state.float(), _CELLS).flatten(1) for state in trunk.hidden(x)[1:]]
        return torch.cat([F.normalize(stage.clamp(min=1e-12).sqrt(), dim=1) for stage in pooled], dim=1)


class Expert(nn.Module):
    """The learner as one domain left it, with a head of its own. Only `route` changes after that."""

    blend: Tensor
    knows: Tensor  # the classes that its domain had
    class_axes = {"head.weight": 0, "head.bias": 0, "knows": 0}

    def __init__(self, trunk: Trunk, reader: Reader, frozen_head: nn.Linear) -> None:
        super().__init__()
        self.trunk = frozen_copy(trunk)
        self.reader = reader
        self.head = nn.Linear(reader.width, frozen_head.out_features)
        self.route = nn.Linear(frozen_head.in_features, 1)  # the logit that an image is of this domain
        nn.init.zeros_(self.route.weight)
        nn.init.constant_(self.route.bias, ABSENT)
        self.register_buffer("blend", FROZEN_ONLY.clone())
        self.register_buffer("knows", torch.zeros(frozen_head.out_features, dtype=torch.bool))
        self.requires_grad_(False)
        self.is_used = False
        self.register_load_state_dict_post_hook(_note_if_used)

    def logits(self, x: Tensor) -> Tensor:
        return LOGIT_SCALE * self.head(self.reader(self.trunk, x).float())

    def forward(self, x: Tensor, frozen_logits: Tensor) -> Tensor:
        return blended(frozen_logits, self.logits(x), self.blend, self.knows) if self.is_used else frozen_logits


def _note_if_used(expert: Expert, incompatible: object) -> None:
    """An expert without weight is not computed. To ask its tensor each time would hold a GPU up."""
    expert.is_used = bool(expert.blend[1] > 0)


class TunedNet(nn.Module):
    """Its probabilities are the experts', weighed by how likely the image is to be of each one's domain."""

    ridge: Tensor
    class_axes = {"head.weight": 0, "head.bias": 0}

    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__()
        if not isinstance(trunk, PairedTrunk):
            raise UserError("fedtune trains a copy of the backbone, so copy-size cannot be 0.")
        self.layout = layout = trunk.layout
        expansion = setup.options.expansion
        self.projection = nn.Parameter(torch.randn(layout.frozen_width, expansion), requires_grad=False)
        self.head = nn.Linear(expansion or layout.frozen_width, len(setup.classes)).requires_grad_(False)
        self.register_buffer("ridge", torch.tensor(0.0))  # the λ behind the head, for the record
        self.learner = Learner(trunk.copy, layout, setup)
        self.reader = Reader(trunk.copy, layout, setup)
        self.experts = nn.ModuleList(Expert(trunk.copy, self.reader, self.head) for _ in setup.settings.domains)

    def expert(self, task: int) -> Expert:
        expert = self.experts[task]
        assert isinstance(expert, Expert)
        return expert

    def features(self, x: Tensor) -> Tensor:
        """The frozen ones: unit-length rows, in double precision."""
        return unit_rows(expanded(self.layout.frozen_features(x), self.projection))

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x).float()
        frozen_logits = LOGIT_SCALE * self.head(features)
        experts = [self.expert(task) for task in range(len(self.experts))]
        routes = torch.stack([expert.route(features) for expert in experts]).log_softmax(0)
        logits = torch.stack([expert(x, frozen_logits) for expert in experts])
        return (routes + logits).logsumexp(0)
