"""A shared model under one site's own head."""

from pathlib import Path

from torch import Tensor, nn

from fedshift.common.heads.site_head import SiteHead
from fedshift.common.method import Method
from fedshift.common.storage.tensor_files import load_tensors


class WithSiteHead(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, shared: nn.Module, method: type[Method], file: Path) -> None:
        super().__init__()
        head = SiteHead.from_record(load_tensors(file)[0])
        self.shared = shared
        self._method = method()
        self._lean = head.lean
        self.register_buffer("weight", head.own.weight.float())
        self.register_buffer("bias", head.own.bias.float())

    def forward(self, x: Tensor) -> Tensor:
        logits = self._method.features_of(self.shared, x).float() @ self.weight.T + self.bias
        return logits + self._lean * self.shared(x) if self._lean else logits
