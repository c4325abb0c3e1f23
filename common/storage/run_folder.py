"""A run's folder. docs/guides/runs.md describes its files."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import tomli_w
from filelock import FileLock, Timeout

from fedshift.common.config.request import CONFIG_FILE, LEFTOVERS, LOCK_FILE
from fedshift.common.errors import UserError
from fedshift.common.results.choice import NOT_DELIVERED
from fedshift.common.storage import formats
from fedshift.common.storage.files import flush, make_private, name_for_a_file, naming_a_full_disk, write_atomically

_ROOM_FOR_A_SITE = 255 - len("..safetensors.partial")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / CONFIG_FILE
        self.metrics = path / "metrics.jsonl"
        self.listing = path / "listing.jsonl"
        self.trained = path / "trained.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.model = path / "model.safetensors"
        self.frozen = path / "frozen.safetensors"
        self.summary = path / "summary.safetensors"
        self.start = path / "start.safetensors"
        self.not_delivered = path / NOT_DELIVERED
        self.counts = path / "scores.safetensors"
        self.shared_counts = path / "shared-scores.safetensors"
        self.head = path / "head.safetensors"  # of a folder that is one site's model
        self.heads = path / "heads"
        self.predictions = path / "predictions.csv"
        self.scored_predictions = path / "test-predictions.csv"
        self.contributions = path / "contributions"
        self.enrolment = path / "sites.json"
        self.sites = path / "sites"
        self.site_weights = path / "site-weights"

    def weights_of(self, site: str) -> Path:
        return self.site_weights / f"{name_for_a_file(site, _ROOM_FOR_A_SITE)}.safetensors"

    def sites_with_weights(self) -> list[str]:
        return sorted(unquote(path.stem) for path in self.site_weights.glob("*.safetensors"))

    def head_of(self, site: str) -> Path:
        return self.heads / self.weights_of(site).name

    def sites_with_heads(self) -> list[str]:
        return sorted(unquote(path.stem) for path in self.heads.glob("*.safetensors"))

    def own_sums(self, run: str, task: int) -> Path:
        """What a real site has put into a masked sum."""
        return self.contributions / f"{run}-{task + 1}.safetensors"

    def task_model(self, task: int) -> Path:
        return self.path / f"task-{task + 1}.safetensors"

    def require_unused(self) -> None:
        if self.config.exists():
            raise UserError(f"{self.path} already holds a run. Continue it with --resume, or choose another --out.")
        if self.path.is_file() or (self.path.is_dir() and any(p.name not in LEFTOVERS for p in self.path.iterdir())):
            raise UserError(f"{self.path} is not an empty folder. Choose another --out.")

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Create the folder, and keep other runs out of it."""
        lock = FileLock(self.path / LOCK_FILE)
        try:
            make_private(self.path)
            lock.acquire(timeout=3)  # A run that was just killed may need a moment to go.
        except Timeout:
            raise UserError(f"Another run is using {self.path}.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            if not resume:
                self.require_unused()
            yield
        finally:
            lock.release()

    @contextmanager
    def written_whole(self) -> Iterator[None]:
        """For a folder that cannot be resumed. If writing fails, it is left empty, so that one can try again."""
        with self.claimed(resume=False), naming_a_full_disk(self.path):
            try:
                yield
            except BaseException:
                for path in [path for path in self.path.iterdir() if path.name not in LEFTOVERS]:
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
                raise

    def write_config(self, table: Mapping[str, Any]) -> None:
        write_atomically(self.config, tomli_w.dumps(formats.RUN_CONFIG.stamped(table)).encode())

    def beside_the_delivered(self) -> "RunFolder":
        """A folder for the other model of an adaptation, with all else that it needs to be opened."""
        other = RunFolder(self.not_delivered)
        with naming_a_full_disk(other.path):
            make_private(other.path)
            for file in filter(Path.exists, (self.config, self.frozen, self.trained)):
                shutil.copyfile(file, other.path / file.name)
        return other

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with naming_a_full_disk(self.metrics):
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(formats.METRICS.stamped(row)) + "\n")
            flush(self.metrics)

    def read_metrics(self) -> list[dict[str, Any]]:
        """A line that is being written is left out."""
        rows = [json.loads(line) for line in self._metrics_lines() if line.endswith(b"\n")]
        return [formats.METRICS.migrated(row, self.metrics) for row in rows]

    def keep_metrics(self, rounds: int) -> None:
        """Drop the lines of rounds after the checkpoint, which will be run again."""
        write_atomically(self.metrics, b"".join(self._metrics_lines()[:rounds]))

    def _metrics_lines(self) -> list[bytes]:
        return self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []
