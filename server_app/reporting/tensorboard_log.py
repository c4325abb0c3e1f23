"""TensorBoard's copy of metrics.jsonl."""

from pathlib import Path
from typing import Any

from fedshift.common.errors import UserError


def require_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError("tensorboard=true needs TensorBoard: pip install 'fedshift[tensorboard]'") from error
    return SummaryWriter


class TensorBoardLog:
    def __init__(self, folder: Path, done: int) -> None:
        """TensorBoard hides what an earlier attempt logged for the rounds after `done`."""
        self._writer = require_tensorboard()(folder, purge_step=done + 1)

    def add(self, row: dict[str, Any]) -> None:
        scalars = {f"loss/{stage['name']}": stage["loss"] for stage in row["stages"]}
        scalars |= {f"accuracy/{name}": value for name, value in row.get("per_domain", {}).items()}
        scalars |= {"pooled_accuracy": row.get("pooled_accuracy")}
        scalars |= {f"cost/{key}": row[key] for key in ("seconds", "bytes_up", "bytes_down")}
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, value, row["round"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
