"""RefFiL with other plausible readings of its paper, for reffil-readings.toml. docs/results.md has the outcome."""

from typing import Literal

import torch
from torch import Tensor, nn

from fedshift.common.method import Setup, Trunk
from fedshift.strategies.incremental import reffil


class Options(reffil.Options):
    negatives: Literal["all", "same-class"] = "all"  # of DPCL. Eq. 6's "all remaining prompts" can mean either.
    start: Literal["random", "zero"] = "random"  # of the generated prompts. DAP, which CDAP follows, starts at zero.


class Client(reffil.RefFiLClient):
    options: Options

    def contrast(self, u: Tensor, y: Tensor, prompts: Tensor, classes: Tensor) -> Tensor:
        if self.options.negatives == "all":
            return super().contrast(u, y, prompts, classes)
        total, known = u.new_zeros(()), torch.isin(y, classes)
        for label in y[known].unique():
            images, own = y == label, classes == label
            total = total + images.sum() * super().contrast(u[images], y[images], prompts[own], classes[own])
        return total / known.sum().clamp(min=1)


class Reading(reffil.RefFiL):
    """RefFiL, read otherwise."""

    name = "reffil-reading"
    options = Options
    client = Client

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        model = reffil.Network(trunk, setup)
        if setup.options.start == "zero" and (generator := model.generator):
            for parameter in (*generator.mlp[-1].parameters(), generator.ccda.bias, *generator.film.parameters()):
                nn.init.zeros_(parameter)
        return model
