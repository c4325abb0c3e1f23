"""RefFiL with one more term in its loss."""

from pydantic import Field
from torch import Tensor

from fedshift.common.method import Batch
from fedshift.strategies import RefFiL
from fedshift.strategies.incremental.reffil import Options, RefFiLClient


class SmoothOptions(Options):
    smoothing: float = Field(0.1, ge=0)


class SmoothClient(RefFiLClient):
    options: SmoothOptions

    def loss(self, batch: Batch) -> Tensor:
        against_uniform = -self.model(batch.x).log_softmax(1).mean()
        return super().loss(batch) + self.options.smoothing * against_uniform


class SmoothRefFiL(RefFiL):
    """RefFiL with label smoothing."""

    name = "smooth-reffil"
    options = SmoothOptions
    client = SmoothClient
