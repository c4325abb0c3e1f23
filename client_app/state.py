"""What a client keeps between messages, on its own disk, in a form that a resumed run can roll back."""

from collections.abc import Sequence
from pathlib import Path

from fedshift.common.errors import RefusalError
from fedshift.common.protocol.records import Tensors
from fedshift.common.storage.files import flush, name_for_a_file, naming_a_full_disk
from fedshift.common.storage.tensor_files import load_groups, save_groups

Position = tuple[int, int]  # the round of the whole run, and the stage within it


class StateStore:
    """One file per step. The server's checkpoint is never more than a round behind, so few need to stay."""

    def __init__(self, root: Path, client: str) -> None:
        self.folder = root / name_for_a_file(client)

    def load(self, step: Position, at_least: Sequence[int] | None = None) -> dict[str, Tensors]:
        """The state as it was before `step`. Anything later is from an attempt that the server did not keep.

        `at_least` is the last step at which the server knows that this client stored its state.
        """
        files = self._files()
        if at_least and not any(tuple(at_least) <= saved < step for saved in files):
            raise RefusalError(f"{self._file(at_least)} is missing, and the run needs the state in it. Restore it.")
        for stale in [saved for saved in files if saved >= step]:
            files.pop(stale).unlink()
        return load_groups(files[max(files)])[0] if files else {}

    def save(self, step: Position, state: dict[str, Tensors]) -> bool:
        """False for a client that has never had any state."""
        files = self._files()
        if not (state or files):
            return False
        if not files:
            with naming_a_full_disk(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
                for folder in self.folder.parents[:2]:
                    flush(folder)
        save_groups(self._file(step), state)
        for superseded in sorted(saved for saved in files if saved[0] < step[0])[:-1]:
            files[superseded].unlink()
        return True

    def _file(self, step: Sequence[int]) -> Path:
        return self.folder / f"{step[0]}-{step[1]}.safetensors"

    def _files(self) -> dict[Position, Path]:
        named = {path: path.stem.split("-") for path in self.folder.glob("*-*.safetensors")}
        return {(int(parts[0]), int(parts[1])): path for path, parts in named.items()}
